//! The servers under test. Each is a process on a free loopback port, and ends when dropped.

mod baselines;
mod collector;
mod process;
mod redis;
mod tallybox;
mod webdis;

pub use baselines::Baseline;
pub use process::{Pid, Process, installed, wait_until, wait_until_listening};
pub use redis::Redis;
pub use tallybox::{ENVOY_LIMIT, Setup, TOKEN, Tallybox};
pub use webdis::start_webdis;

/// What Tallybox puts before a key. The baselines do the same, so that all share one set of keys.
pub const NAMESPACE: &str = "default:";
