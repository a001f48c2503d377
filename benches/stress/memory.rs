//! The server's resident memory, in MiB.

use std::fs;

use crate::support::{Tallybox, millis};

pub const CAP: u64 = 1024;

pub fn resident(server: &Tallybox) -> u64 {
    status_field(server, "VmRSS:")
}

/// The kernel's own high-water mark, so no spike between two looks is missed.
pub fn peak(server: &Tallybox) -> u64 {
    status_field(server, "VmHWM:")
}

pub async fn passes_the_cap(server: &Tallybox) {
    while peak(server) < CAP {
        tokio::time::sleep(millis(50)).await;
    }
}

fn status_field(server: &Tallybox, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.child.pid())).unwrap();
    let field = status
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .expect("the server runs");
    field.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
}
