//! The standard metrics of a process, on Linux.

use std::fmt;

use procfs::process::{LimitValue, Process};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{counter::ConstCounter, gauge::ConstGauge},
};

#[derive(Debug)]
pub struct ProcessMetrics;

impl Collector for ProcessMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let Ok((process, stat)) = Process::myself().and_then(|it| it.stat().map(|stat| (it, stat)))
        else {
            return Ok(());
        };
        let mut add = |name, help, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
        let cpu = ConstCounter::new(seconds(stat.utime + stat.stime));
        add("process_cpu_seconds", "CPU time used", &cpu)?;

        let started = procfs::boot_time_secs().map(|boot| boot as f64 + seconds(stat.starttime));
        let most_files = process
            .limits()
            .ok()
            .and_then(|it| match it.max_open_files.soft_limit {
                LimitValue::Value(limit) => Some(limit as f64),
                LimitValue::Unlimited => None,
            });
        let resident = (stat.rss * procfs::page_size()) as f64;
        let open_files = process.fd_count().ok().map(|count| count as f64);
        for (name, help, value) in [
            (
                "process_resident_memory_bytes",
                "Memory in use",
                Some(resident),
            ),
            ("process_open_fds", "Open files and sockets", open_files),
            ("process_max_fds", "The limit on those", most_files),
            (
                "process_start_time_seconds",
                "When it started",
                started.ok(),
            ),
        ] {
            value.map_or(Ok(()), |value| add(name, help, &ConstGauge::new(value)))?;
        }
        Ok(())
    }
}
