//! Webdis, an HTTP front for Redis, with the two threads that Debian gives it.

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::{Process, Redis, process::free_address};

pub async fn start_webdis(redis: &Redis) -> Result<Process> {
    let address = free_address()?;
    let config = json!({
        "redis_host": redis.address().ip(),
        "redis_port": redis.address().port(),
        "http_host": address.ip(),
        "http_port": address.port(),
        "threads": 2,
        "daemonize": false,
        "verbosity": 0,
    });
    let files = [("webdis.json", config.to_string())];
    Process::start(Command::new("webdis").arg("webdis.json"), address, &files).await
}
