//! The figures of one measurement.

use std::{array, ops::Index, time::Duration};

use anyhow::Result;

use crate::{
    load::{Load, Tally},
    servers::Pid,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    Rate,
    P50,
    P99,
    P999,
    ServerCpu,
    RedisCpu,
    PeakMemory,
    IdleMemory,
}

impl Figure {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rate => "Operations/s",
            Self::P50 => "p50 µs",
            Self::P99 => "p99 µs",
            Self::P999 => "p99.9 µs",
            Self::ServerCpu => "Server µs/op",
            Self::RedisCpu => "Redis µs/op",
            Self::PeakMemory => "Peak MiB",
            Self::IdleMemory => "Idle MiB",
        }
    }
}

/// A number for each [`Figure`], in that order. What is not known is NaN.
#[derive(Clone, Copy)]
pub struct Sample([f64; 8]);

impl Sample {
    /// Each figure's own median.
    pub fn median(samples: &[Self]) -> Self {
        Self(array::from_fn(|figure| {
            median(samples.iter().map(|sample| sample.0[figure]))
        }))
    }
}

impl Index<Figure> for Sample {
    type Output = f64;

    fn index(&self, figure: Figure) -> &f64 {
        &self.0[figure as usize]
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Watches the processes that serve a load.
pub struct Meter {
    server: Option<Pid>,
    redis: Vec<Pid>,
    idle_mib: f64,
}

impl Meter {
    /// Must come before the connections, which are not part of being idle.
    pub fn new(server: Option<Pid>, redis: Vec<Pid>) -> Result<Self> {
        Ok(Self {
            server,
            redis,
            idle_mib: server.map_or(Ok(f64::NAN), Pid::reset_peak)?,
        })
    }

    /// Warms up and measures. Also returns the number of operations, the warm-up's included.
    pub async fn run(&self, load: impl Load, duration: Duration) -> Result<(Sample, usize)> {
        let warm_up = load.run(duration / 5).await?;
        let (sample, operations) = self.watch(load.run(duration)).await?;
        Ok((sample, warm_up.operations + operations))
    }

    pub async fn watch(
        &self,
        work: impl Future<Output = Result<Tally>>,
    ) -> Result<(Sample, usize)> {
        let before = self.cpu_seconds()?;
        let tally = work.await?;
        let after = self.cpu_seconds()?;

        let operations = tally.operations as f64;
        let rate = operations / tally.elapsed.as_secs_f64();
        let [p50, p99, p999] = tally.latency;
        let [server, redis] = array::from_fn(|i| (after[i] - before[i]) * 1e6 / operations);
        let peak = self.server.map_or(Ok(f64::NAN), Pid::peak_mib)?;
        let figures = [rate, p50, p99, p999, server, redis, peak, self.idle_mib];
        Ok((Sample(figures), tally.operations))
    }

    /// Of the server, and of Redis.
    fn cpu_seconds(&self) -> Result<[f64; 2]> {
        let seconds = |pid: Pid| anyhow::Ok(pid.cpu_time()?.as_secs_f64());
        Ok([
            self.server.map_or(Ok(f64::NAN), seconds)?,
            self.redis.iter().copied().map(seconds).sum::<Result<_>>()?,
        ])
    }
}
