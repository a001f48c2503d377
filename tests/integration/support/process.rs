//! The real `tallybox` binary.

use std::{
    env,
    ffi::{OsStr, OsString},
    net::SocketAddr,
    process::{Command, ExitStatus},
};

use serde_json::Value;
use tallybox::pb;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::transport::{Channel, Endpoint};

use super::{
    Child, Client, Scratch, ServingStatus, Signal, check_health, eventually, eventually_some,
};

const BINARY: &str = env!("CARGO_BIN_EXE_tallybox");

/// How to start the binary. Of the tests' own environment it gets only `PATH`.
#[derive(Clone, Default)]
pub struct Launch {
    args: Vec<OsString>,
    flags: Vec<(String, OsString)>,
    env: Vec<(String, OsString)>,
    config: Option<String>,
    preamble: Option<String>,
    binary: Option<OsString>,
}

impl Launch {
    /// No flags at all, unlike [`Tallybox::launch`].
    pub fn bare() -> Self {
        Self::default()
    }

    /// Adds a subcommand, or a flag that takes no value.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().to_owned());
        self
    }

    /// Sets a flag such as `--listen`, in place of any earlier value.
    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut launch = self.without(name);
        launch
            .flags
            .push((name.to_owned(), value.as_ref().to_owned()));
        launch
    }

    /// Takes back a flag.
    pub fn without(mut self, name: &str) -> Self {
        self.flags.retain(|(flag, _)| flag != name);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Gives `--config` a file with this text.
    pub fn config(mut self, text: impl Into<String>) -> Self {
        self.config = Some(text.into());
        self
    }

    /// Starts another build.
    #[allow(dead_code, reason = "for the benchmark")]
    pub fn binary(mut self, path: impl AsRef<OsStr>) -> Self {
        self.binary = Some(path.as_ref().to_owned());
        self
    }

    /// Has a shell run `command`, such as `ulimit`, and then become the process.
    pub fn after_shell(mut self, command: &str) -> Self {
        self.preamble = Some(format!(r#"{command} && exec "$0" "$@""#));
        self
    }

    /// Starts the process without waiting for it.
    pub fn spawn(&self) -> Tallybox {
        let home = Scratch::new();
        let binary = self.binary.as_deref().unwrap_or(BINARY.as_ref());
        let mut command = Command::new(binary);
        if let Some(preamble) = &self.preamble {
            command = Command::new("sh");
            command.args(["-c", preamble]).arg(binary);
        }
        command
            .current_dir(home.path())
            .env_clear()
            .env("HOME", home.path());
        command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(self.env.iter().cloned()).args(&self.args);
        for (name, value) in &self.flags {
            command.arg(name).arg(value);
        }
        if let Some(text) = &self.config {
            command
                .arg("--config")
                .arg(home.write(Tallybox::CONFIG_FILE, text));
        }
        Tallybox {
            child: Child::spawn(command),
            home,
        }
    }

    /// Starts a server, and waits until it listens.
    pub async fn start(&self) -> Tallybox {
        let server = self.spawn();
        let is_ready = |log: &str| listener_in(log, "grpc").is_some();
        assert!(
            server.child.becomes_ready(is_ready).await,
            "Tallybox did not start"
        );
        server
    }

    /// Runs the process to its end, and returns what it printed as well.
    pub async fn run(&self) -> (ExitStatus, String) {
        let process = self.spawn();
        (process.wait().await, process.log())
    }

    /// Asserts that the start fails, and returns what the process printed.
    pub async fn fails_to_start(&self) -> String {
        let (status, output) = self.run().await;
        assert!(
            status.code().is_some_and(|code| code != 0),
            "{status}: {output}"
        );
        assert!(!output.contains("panicked"), "{output}");
        output
    }
}

/// One `[[clients]]` table of a configuration file.
pub fn client_table(name: &str, token: &str, namespaces: &[&str], access: &str) -> String {
    format!(
        "[[clients]]\nname = '{name}'\ntoken = '{token}'\n\
         namespaces = {namespaces:?}\naccess = '{access}'\n"
    )
}

/// A running process. Dropping it kills it, and shows its log if the test is failing.
pub struct Tallybox {
    pub child: Child,
    /// Its home and working folder.
    pub home: Scratch,
}

impl Tallybox {
    /// The name of the configuration file in [`Self::home`].
    pub const CONFIG_FILE: &str = "tallybox.toml";

    /// A server with gRPC and metrics on free ports, and JSON logs. It does not take a busy machine
    /// for an outage of Redis.
    pub fn launch() -> Launch {
        Launch::bare()
            .flag("--listen", "127.0.0.1:0")
            .flag("--metrics-listen", "127.0.0.1:0")
            .flag("--log-format", "json")
            .flag("--redis-timeout", "1m")
    }

    pub fn log(&self) -> String {
        self.child.output()
    }

    /// The JSON log lines so far whose message contains `message`.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        let matches = |event: &Value| {
            event["message"]
                .as_str()
                .is_some_and(|m| m.contains(message))
        };
        events_in(&self.log()).filter(matches).collect()
    }

    /// Waits for the first JSON log line whose message contains `message`.
    pub async fn wait_for_log(&self, message: &str) -> Value {
        eventually_some(message, async || self.logged(message).into_iter().next()).await
    }

    /// The address of the listener `grpc`, `health` or `metrics`.
    pub fn listener(&self, name: &str) -> SocketAddr {
        let address = listener_in(&self.log(), name);
        address
            .unwrap_or_else(|| panic!("no {name} listener"))
            .parse()
            .unwrap()
    }

    pub fn address(&self) -> SocketAddr {
        self.listener("grpc")
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// A new connection, made at its first call.
    pub fn channel(&self) -> Channel {
        Endpoint::from_shared(self.url()).unwrap().connect_lazy()
    }

    /// A client on a new connection, which names no namespace.
    pub fn client(&self) -> Client {
        Client::new(self.channel())
    }

    /// Whether the health service says that Redis answers.
    /// As AdminService.Status gives them.
    pub async fn backends(&self) -> Vec<pb::BackendStatus> {
        let mut admin = pb::admin_service_client::AdminServiceClient::new(self.channel());
        let response = admin.status(pb::StatusRequest {}).await;
        response.unwrap().into_inner().backends
    }

    pub async fn is_serving(&self) -> bool {
        check_health(&self.channel(), "").await.unwrap() == ServingStatus::Serving
    }

    pub async fn wait_until_serving(&self, is_serving: bool) {
        let is_so = async || self.is_serving().await == is_serving;
        eventually("the health changes", is_so).await;
    }

    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    pub async fn wait(&self) -> ExitStatus {
        self.child.wait().await
    }

    /// Sends SIGTERM, and waits for the exit.
    pub async fn stop(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait().await
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait().await;
    }

    /// The text of `/metrics`.
    pub async fn metrics(&self) -> String {
        let mut stream = TcpStream::connect(self.listener("metrics")).await.unwrap();
        stream
            .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
            .await
            .unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    /// The sum of the series called `name` that have all of `labels`. Zero if there is none.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let is_wanted = |series: &str| {
            series.split('{').next() == Some(name)
                && labels
                    .iter()
                    .all(|(label, value)| series.contains(&format!("{label}=\"{value}\"")))
        };
        let metrics = self.metrics().await;
        let samples = metrics.lines().filter_map(|line| line.rsplit_once(' '));
        let wanted = samples.filter(|(series, _)| is_wanted(series));
        wanted.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }
}

fn events_in(log: &str) -> impl Iterator<Item = Value> {
    log.lines()
        .filter_map(|line| serde_json::from_str(line).ok())
}

fn listener_in(log: &str, name: &str) -> Option<String> {
    let event = events_in(log)
        .find(|event| event["message"] == "listening" && event["listener"] == name)?;
    event["address"].as_str().map(str::to_owned)
}
