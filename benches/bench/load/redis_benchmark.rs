//! Redis's own benchmark, on the same keys and values, with a shape's streams as its pipeline.

use std::{
    cell::Cell,
    io::Write,
    net::SocketAddr,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use super::{Load, Shape, Tally};
use crate::{
    servers::{NAMESPACE, installed},
    work::Workload,
};

pub fn program() -> Option<PathBuf> {
    installed(&["redis-benchmark", "valkey-benchmark"])
}

pub struct RedisBenchmark {
    address: SocketAddr,
    workload: Workload,
    shape: Shape,
    /// It takes a count and not a time, so each run is sized by the rate of the one before.
    rate: Cell<f64>,
}

impl RedisBenchmark {
    pub fn new(address: SocketAddr, workload: Workload, shape: Shape) -> Self {
        Self {
            address,
            workload,
            shape,
            rate: Cell::new(1e9 / (workload.size + 1000) as f64),
        }
    }

    /// Returns its CSV. It stops at the first error that Redis answers.
    fn send(&self, requests: usize) -> Result<String> {
        let Self {
            workload, shape, ..
        } = self;
        let (verb, value): (&[&str], _) = match workload.work.name {
            "Get" => (&["GET"], None),
            "Set" => (&["-x", "SET"], Some(workload.input(0).value())),
            other => bail!("redis-benchmark cannot run {other}"),
        };
        let (host, port) = (self.address.ip(), self.address.port());
        let flags = format!(
            "--csv -h {host} -p {port} -c {} -P {} -r {} -n {requests}",
            shape.connections, shape.streams, workload.keys,
        );
        let mut child = Command::new(program().context("no redis-benchmark on PATH")?)
            .args(flags.split(' '))
            .args(verb)
            .arg(format!("{NAMESPACE}{}__rand_int__", workload.prefix()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let stdin = child.stdin.take();
        stdin
            .context("no pipe")?
            .write_all(&value.unwrap_or_default())?;
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "redis-benchmark failed");
        Ok(String::from_utf8(output.stdout)?)
    }
}

impl Load for RedisBenchmark {
    async fn run(&self, duration: Duration) -> Result<Tally> {
        let wanted = (self.rate.get() * duration.as_secs_f64()) as usize;
        let operations = wanted.max(1).next_multiple_of(self.shape.lanes());
        let csv = self.send(operations)?;
        let cells = csv.lines().last().unwrap_or_default().split(',').skip(1);
        let figures = cells.filter_map(|cell| cell.trim_matches('"').parse().ok());
        let [rate, _, _, p50_ms, _, p99_ms, _] = figures.collect::<Vec<f64>>()[..] else {
            bail!("redis-benchmark printed {csv}");
        };
        // A run of less than a millisecond has the rate "inf".
        self.rate.set(rate.min(operations as f64 * 1e3));
        Ok(Tally {
            operations,
            elapsed: Duration::from_secs_f64(operations as f64 / self.rate.get()),
            latency: [p50_ms * 1e3, p99_ms * 1e3, f64::NAN],
        })
    }
}
