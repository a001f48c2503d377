//! One real Redis server.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use redis::{
    AsyncConnectionConfig, FromRedisValue, RedisResult, ToRedisArgs, aio::MultiplexedConnection,
};
use tokio::net::TcpSocket;

use super::{Child, PATIENCE, Scratch, Signal};

const CONFIG_FILE: &str = "redis.conf";
const START_ATTEMPTS: usize = 10;

/// A port that nothing listens on and that no other test of this run was given.
///
/// It lies below the ephemeral range, so no outgoing connection takes it during a restart.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| u32::from(rand::random::<u16>()).into());
    loop {
        let port = 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16;
        // It must not listen: a process that another test is starting would keep it open for a moment.
        let probe = TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        if probe.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok() {
            return port;
        }
    }
}

/// The cluster slot of a stored key.
pub fn slot_of(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        Some(&rest[..rest.iter().position(|&byte| byte == b'}')?])
    });
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % 16_384
}

/// A server on a free port, in a folder of its own. Dropping it kills it.
pub struct Redis {
    child: Child,
    port: u16,
    bus_port: u16,
    args: Vec<String>,
    folder: Scratch,
}

impl Redis {
    pub fn binary() -> PathBuf {
        let on_path = |name| {
            let path = env::var_os("PATH")?;
            env::split_paths(&path)
                .map(|folder| folder.join(name))
                .find(|file| file.is_file())
        };
        let chosen = env::var_os("TALLYBOX_TEST_REDIS").filter(|path| !path.is_empty());
        (chosen.map(PathBuf::from))
            .or_else(|| on_path("valkey-server"))
            .or_else(|| on_path("redis-server"))
            .expect("install valkey-server or redis-server, or set TALLYBOX_TEST_REDIS")
    }

    /// Starts a server that keeps nothing on disk, unless `args` say so.
    pub async fn start(args: &[&str]) -> Self {
        let defaults = ["--save", "", "--repl-diskless-sync-delay", "0"];
        Self::start_configured("", &[&defaults, args].concat()).await
    }

    /// Starts a server with a configuration file, which a Sentinel needs.
    pub async fn start_configured(config: &str, args: &[&str]) -> Self {
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        for _ in 0..START_ATTEMPTS {
            let (port, bus_port, folder) = (free_port(), free_port(), Scratch::new());
            folder.write(CONFIG_FILE, config);
            let child = spawn(folder.path(), port, bus_port, &args);
            if child.becomes_ready(is_listening).await {
                return Self {
                    child,
                    port,
                    bus_port,
                    args,
                    folder,
                };
            }
            // Another program may have taken a port since it was found free.
            child.wait().await;
            assert!(
                child.output().contains("already in use"),
                "Redis did not start"
            );
        }
        panic!("Redis found no free port");
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where the other nodes of a cluster reach this one.
    pub fn bus_port(&self) -> u16 {
        self.bus_port
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port).into()
    }

    /// The URL, with the password if the server was started with `--requirepass`.
    pub fn url(&self) -> String {
        match self
            .args
            .iter()
            .skip_while(|arg| *arg != "--requirepass")
            .nth(1)
        {
            Some(password) => format!("redis://:{password}@{}", self.address()),
            None => format!("redis://{}", self.address()),
        }
    }

    /// The server's working folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn is_running(&self) -> bool {
        self.child.exit_status().is_none()
    }

    /// Shuts the server down in good order.
    pub async fn stop(&self) {
        self.child.signal(Signal::TERM);
        self.child.wait().await;
    }

    pub async fn kill(&self) {
        self.child.signal(Signal::KILL);
        self.child.wait().await;
    }

    /// Kills the server if it runs, and starts it on the same port with the same files.
    pub async fn restart(&mut self) {
        self.kill().await;
        self.child = spawn(self.folder(), self.port, self.bus_port, &self.args);
        assert!(
            self.child.becomes_ready(is_listening).await,
            "Redis did not restart"
        );
    }

    /// As [`Self::restart`], with `args` added, which override earlier ones.
    pub async fn restart_with(&mut self, args: &[&str]) {
        self.args.extend(args.iter().map(ToString::to_string));
        self.restart().await;
    }

    /// Freezes the process. Its connections stay open.
    pub fn pause(&self) {
        self.child.signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.child.signal(Signal::CONT);
    }

    pub async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        connect_patiently(&redis::Client::open(self.url())?).await
    }

    /// Runs one command, given as a slice or a tuple of words, on a new connection.
    pub async fn try_run<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> RedisResult<T> {
        redis::Cmd::new()
            .arg(command)
            .query_async(&mut self.connect().await?)
            .await
    }

    /// As [`Self::try_run`], for a command that must succeed.
    pub async fn run<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> T {
        self.try_run(command).await.unwrap()
    }

    /// One field of `INFO`.
    pub async fn info(&self, field: &str) -> Option<String> {
        let info: String = self.try_run(("INFO", "everything")).await.ok()?;
        let value = info
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.map(str::to_owned)
    }

    /// How often the server has run a command, named in lower case.
    pub async fn calls_of(&self, command: &str) -> usize {
        let stats = self.info(&format!("cmdstat_{command}")).await;
        let calls = stats.and_then(|stats| stats.split(['=', ',']).nth(1)?.parse().ok());
        calls.unwrap_or(0)
    }
}

/// The library's own timeouts are too short for a busy machine.
pub async fn connect_patiently(client: &redis::Client) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(PATIENCE))
        .set_response_timeout(Some(PATIENCE));
    client
        .get_multiplexed_async_connection_with_config(&config)
        .await
}

fn spawn(folder: &Path, port: u16, bus_port: u16, args: &[String]) -> Child {
    let mut command = Command::new(Redis::binary());
    command.current_dir(folder).arg(folder.join(CONFIG_FILE));
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
    command
        .args(["--cluster-port", &bus_port.to_string()])
        .args(args);
    Child::spawn(command)
}

/// Reads the log, because a PING could be answered by whoever won the port.
fn is_listening(log: &str) -> bool {
    log.contains("Ready to accept connections") || log.contains("Sentinel ID is")
}
