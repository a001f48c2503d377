//! Logs, metrics and traces.

pub mod envoy;
pub mod logs;
pub mod metrics;
mod otlp;
#[cfg(target_os = "linux")]
mod process;
pub mod top;
pub mod traces;
