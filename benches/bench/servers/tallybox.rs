//! The Tallybox binary, with its default settings and metrics on.

use std::{env, net::SocketAddr, path, process::Command};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Process, Redis, collector::Collector, process::free_address};
use crate::options::Options;

pub const TOKEN: &str = "0123456789abcdef0123456789abcdef";
pub const ENVOY_LIMIT: u32 = 1_000_000_000;

/// The one way in which a server departs from the defaults.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Plain,
    EnvoyLimits,
    Tokens,
    Tracing { percent: u8 },
    TwoWorkers,
}

pub struct Tallybox {
    pub process: Process,
    metrics: SocketAddr,
    collector: Option<Collector>,
}

impl Tallybox {
    pub async fn start(options: &Options, redis: &Redis, setup: Setup) -> Result<Self> {
        let (address, metrics) = (free_address()?, free_address()?);
        let mut command = Command::new(path::absolute(&options.binary)?);
        // An exporter that the user's shell names would switch tracing on in every row.
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("OTEL_") {
                command.env_remove(name);
            }
        }
        command
            .arg(format!("--listen={address}"))
            .arg(format!("--metrics-listen={metrics}"))
            .arg(format!("--redis-url=redis://{}", redis.address()))
            .args(&options.server_arg);

        let mut collector = None;
        match setup {
            Setup::Plain => &mut command,
            Setup::EnvoyLimits => command.arg("--envoy-limits=limits.yaml"),
            Setup::Tokens => command.arg("--config=tokens.toml"),
            Setup::TwoWorkers => command.env("TALLYBOX_WORKERS", "2"),
            Setup::Tracing { percent } => {
                let address = collector.insert(Collector::start().await?).address;
                let ratio = f64::from(percent) / 100.0;
                command
                    .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{address}"))
                    .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
                    .env("OTEL_TRACES_SAMPLER_ARG", ratio.to_string())
            }
        };
        Ok(Self {
            process: Process::start(&mut command, address, &files()).await?,
            metrics,
            collector,
        })
    }

    /// Makes sure that a server that was told to trace did.
    pub async fn finish(mut self) -> Result<()> {
        if let Some(collector) = &self.collector {
            self.process.stop().await?;
            ensure!(collector.has_spans(), "no span was exported");
        }
        Ok(())
    }

    /// The value of a metric that has no labels.
    pub async fn gauge(&self, name: &str) -> Result<usize> {
        let mut stream = TcpStream::connect(self.metrics).await?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
        let mut page = String::new();
        stream.read_to_string(&mut page).await?;
        let mut values = page.lines().filter_map(|line| line.strip_prefix(name));
        let value = values.find_map(|value| value.trim().parse().ok());
        value.with_context(|| format!("no metric {name}"))
    }
}

fn files() -> [(&'static str, String); 2] {
    let limits = format!(
        "domain: bench
descriptors:
  - key: user
    rate_limit: {{ unit: hour, requests_per_unit: {ENVOY_LIMIT} }}"
    );
    let tokens = format!(
        "[[clients]]
name = 'bench'
token = '{TOKEN}'
namespaces = ['default']
access = 'write'"
    );
    [("limits.yaml", limits), ("tokens.toml", tokens)]
}
