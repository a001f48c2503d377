//! Tallybox's benchmark. `make bench ARGS=--help` lists its suites and options.
//!
//! - [`work`] says what to ask for, and what a right answer is.
//! - [`servers`] starts Redis, Tallybox and the baselines, each as a process of its own.
//! - [`load`] sends the work, as cheaply as it can while it checks every reply.
//! - [`lab`] puts those together as trials, and takes medians of interleaved rounds.
//! - [`suites`] are tables of trials, which [`report`] prints as Markdown.

mod chart;
mod lab;
mod load;
mod options;
mod report;
mod sample;
mod servers;
mod store;
mod suites;
mod work;

use anyhow::Result;
use clap::Parser;
use tokio::{runtime, task::LocalSet};

use options::Options;

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(baseline) = options.serve {
        return baseline.serve();
    }
    // `cargo test --all-targets` runs this program too, but without the flag.
    if !options.bench {
        return Ok(());
    }
    // One thread, so that the load leaves the other cores to the servers.
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    LocalSet::new().block_on(&runtime, suites::run(&options))
}
