//! The command line.

use std::{net::SocketAddr, path::PathBuf, str::FromStr, time::Duration};

use anyhow::{Context, Error, Result};
use clap::{Parser, builder::RangedU64ValueParser};

use crate::{servers::Baseline, suites::Suite};

/// Measures Tallybox against its baselines, and prints Markdown. Needs Linux, for /proc.
#[derive(Parser)]
#[command(name = "bench")]
pub struct Options {
    /// The suites to run [default: all]
    pub suites: Vec<Suite>,

    /// Run only the rows whose name contains this, in any letter case; may be repeated
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,

    /// Each figure is the median of this many rounds [default: 5, or 1 for `rpcs`]
    #[arg(long, value_parser = positive())]
    pub rounds: Option<usize>,

    /// The length of a measurement, after its warm-up; the rows for each RPC take half of it
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    pub duration: Duration,

    /// How many keys small requests draw from
    #[arg(long, default_value_t = 100_000, value_parser = positive())]
    pub keys: usize,

    /// The Tallybox to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_tallybox"), hide_default_value = true)]
    pub binary: PathBuf,

    /// An argument to add to Tallybox's, such as --workers=1; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub server_arg: Vec<String>,

    /// Another server of Envoy's rate limit protocol; may be repeated
    ///
    /// In the domain "bench", it must allow each value of the entry "user" 1,000,000,000 hits an
    /// hour. Put "memory" in the name of one that counts without Redis. With its process id, its
    /// CPU and memory are measured too. The benchmark waits a minute for it to listen.
    #[arg(long = "peer", value_name = "NAME=ADDRESS[,PID]")]
    pub peers: Vec<Peer>,

    /// Start the Redis of `targets` on this port, so that peers can share it
    #[arg(long, value_name = "PORT")]
    pub redis_port: Option<u16>,

    /// Draw the headline rows of `targets` into this SVG file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,

    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    pub bench: bool,

    /// Makes this process a baseline server.
    #[arg(long, hide = true)]
    pub serve: Option<Baseline>,
}

impl Options {
    pub fn selects(&self, row: &str) -> bool {
        let row = row.to_lowercase();
        let matches = |text: &String| row.contains(&text.to_lowercase());
        self.filter.is_empty() || self.filter.iter().any(matches)
    }

    pub fn rounds(&self) -> usize {
        self.rounds.unwrap_or(5)
    }
}

#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub address: SocketAddr,
    pub pid: Option<u32>,
}

impl FromStr for Peer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, rest) = text.split_once('=').context("expected NAME=ADDRESS")?;
        let (address, pid) = match rest.split_once(',') {
            Some((address, pid)) => (address, Some(pid.parse()?)),
            None => (rest, None),
        };
        Ok(Self {
            name: name.to_owned(),
            address: address.parse()?,
            pid,
        })
    }
}

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
