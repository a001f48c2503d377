//! Tallybox's benchmark. `make bench ARGS=--help` lists its groups and options.
//!
//! Each module uses only those above it here.
//!
//! - [`harness`] starts servers and loads them. The stress suite shares it.
//! - [`row`] is one figure, with what it is compared to and its target.
//! - [`report`] prints rows as Markdown, and [`chart`] draws them.
//! - [`lab`] measures one server binary.
//! - [`rivals`] measures the other ways to reach Redis.
//! - [`groups`] say what to measure.

mod chart;
mod groups;
#[path = "../harness/mod.rs"]
mod harness;
mod lab;
mod report;
mod rivals;
mod row;
// The integration tests use the rest of it.
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../tests/integration/support/mod.rs"]
mod support;

use std::{fs, panic, path::PathBuf, process::ExitCode, time::Instant};

use clap::{Parser, ValueEnum, value_parser};

use self::{
    groups::Group,
    harness::{site::OWN_BINARY, usage::raise_descriptor_limit},
    lab::{Lab, Settings},
    row::{Round, Row},
    support::PATIENCE,
};

/// Measures Tallybox against its targets, and prints Markdown. Needs Linux, for /proc.
#[derive(Parser)]
#[command(bin_name = "make bench ARGS=")]
struct Options {
    /// What to measure; everything unless given
    groups: Vec<Group>,
    /// The server to measure; this source tree's unless given
    #[arg(long, value_name = "FILE", default_value = OWN_BINARY, hide_default_value = true)]
    binary: PathBuf,
    /// An earlier server, to measure in turn with it
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Each row shows the median of this many rounds
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    #[command(flatten)]
    settings: Settings,
    /// Draw the group `rivals` into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// `cargo bench` passes this, and `cargo test --all-targets` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if !options.bench {
        return ExitCode::SUCCESS;
    }
    raise_descriptor_limit();
    report::preamble(&options.binary, options.baseline.as_deref());
    let chosen = match &options.groups[..] {
        [] => Group::value_variants(),
        named => named,
    };
    let mut exit = ExitCode::SUCCESS;
    for &group in chosen {
        let rounds = (0..options.rounds).map(|_| options.round(group));
        let rounds: Vec<_> = rounds.map_while(|round| round).collect();
        let about = group.to_possible_value().unwrap();
        println!("\n### {}\n", about.get_help().unwrap());
        if rounds.len() < options.rounds.into() {
            println!("**The group `{}` failed.**\n", about.get_name());
            exit = ExitCode::FAILURE;
        }
        let medians = row::medians(&rounds);
        report::table(&medians);
        if let (Group::Rivals, Some(path)) = (group, &options.chart) {
            fs::write(path, chart::draw(&medians)).unwrap();
        }
    }
    exit
}

impl Options {
    /// `None` if the server failed. A baseline that fails only leaves its column empty.
    fn round(&self, group: Group) -> Option<Round> {
        let measure = |binary: &PathBuf| {
            let (lab, start) = (Lab::new(binary, &self.settings), Instant::now());
            let rows = panic::catch_unwind(|| run(group, &lab)).ok();
            eprintln!("{group:?} of {}: {:.0?}", binary.display(), start.elapsed());
            rows
        };
        let rows = measure(&self.binary)?;
        let baseline = self.baseline.as_ref().and_then(measure);
        Some(Round::new(rows, baseline.unwrap_or_default()))
    }
}

/// One thread, so that the load leaves the other cores to the servers.
#[tokio::main(flavor = "current_thread")]
async fn run(group: Group, lab: &Lab) -> Vec<Row> {
    let limit = 2 * PATIENCE + 100 * lab.settings.time;
    let rows = tokio::time::timeout(limit, group.run(lab)).await;
    rows.expect("the group ran out of time")
}
