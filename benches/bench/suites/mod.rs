//! The suites. Each starts a Redis of its own, and prints its tables when it is done.

mod dialogues;
mod limits;
mod rpcs;
mod scaling;
mod targets;

use anyhow::Result;
use clap::ValueEnum;

use crate::{options::Options, report};

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// The speed and memory targets, each against its baseline
    Targets,
    /// Every RPC, small and large, through every route
    Rpcs,
    /// The cost of an item at ten times the size, and how evenly load is shared
    Scaling,
    /// Huge reads, thousands of subscribers, and how soon waiters wake
    Limits,
}

pub async fn run(options: &Options) -> Result<()> {
    report::preamble(options)?;
    let suites = match &options.suites[..] {
        [] => Suite::value_variants(),
        chosen => chosen,
    };
    for suite in suites {
        match suite {
            Suite::Targets => targets::run(options).await?,
            Suite::Rpcs => rpcs::run(options).await?,
            Suite::Scaling => scaling::run(options).await?,
            Suite::Limits => limits::run(options).await?,
        }
    }
    Ok(())
}
