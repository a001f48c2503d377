//! What a process costs, as Linux's `/proc` tells it.

use std::fs;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::support::{Redis, Tallybox};

/// The most memory that overload may take, in MiB: the default `max_bytes_in_flight`, plus 128.
pub const OVERLOAD_MIB: f64 = 256.0 + 128.0;

#[derive(Clone, Copy)]
pub struct Usage {
    pid: u32,
}

impl Usage {
    pub fn own() -> Self {
        let pid = std::process::id();
        Self { pid }
    }

    pub fn of_server(server: &Tallybox) -> Self {
        let pid = server.child.pid().as_raw_pid().unsigned_abs();
        Self { pid }
    }

    pub async fn of_redis(redis: &Redis) -> Self {
        let pid = redis.info("process_id").await.unwrap().parse().unwrap();
        Self { pid }
    }

    /// Of the threads that live now. `schedstat` counts nanoseconds where `stat` counts ticks.
    pub fn cpu_seconds(self) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
        let nanoseconds = threads.filter_map(|thread| {
            let figures = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            figures.split(' ').next()?.parse::<f64>().ok()
        });
        nanoseconds.sum::<f64>() / 1e9
    }

    pub fn resident_mib(self) -> f64 {
        self.status_mib("VmRSS:")
    }

    /// The kernel's own high-water mark, so no spike between two looks is missed.
    pub fn peak_mib(self) -> f64 {
        self.status_mib("VmHWM:")
    }

    fn status_mib(self, name: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let field = status.lines().find_map(|line| line.strip_prefix(name));
        let kib = field.expect("the process runs").trim_end_matches("kB");
        kib.trim().parse::<f64>().unwrap() / 1024.0
    }
}

/// Lets this process open thousands of connections.
pub fn raise_descriptor_limit() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
}
