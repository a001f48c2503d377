//! Markdown for the docs.

use std::{fs, path::Path, process::Command, thread};

use crate::{
    row::{Pair, Row, Target},
    support::Redis,
};

/// The hardware and the versions.
pub fn preamble(binary: &Path, baseline: Option<&Path>) {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = cpus.lines().find(|line| line.starts_with("model name"));
    let model = model.and_then(|line| line.split(": ").nth(1));
    println!(
        "{} cores of {}, shared by the load, the server and Redis.",
        thread::available_parallelism().unwrap(),
        model.unwrap_or(std::env::consts::ARCH),
    );
    println!("{} on {}.", version(binary), version(&Redis::binary()));
    if let Some(baseline) = baseline {
        println!("The baseline is {}.", version(baseline));
    }
    if cfg!(debug_assertions) {
        println!("**This is a debug build: its figures mean nothing.**");
    }
}

fn version(program: &Path) -> String {
    let output = Command::new(program).arg("--version").output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    let text = String::from_utf8_lossy(&output.stdout);
    Vec::from_iter(text.split_whitespace().take(3)).join(" ")
}

pub fn table(pairs: &[Pair]) {
    if pairs.is_empty() {
        return println!("No rows: this server does not support them.");
    }
    println!("| Row | Figure | Against | Result | Target | | Baseline | Notes |");
    println!("|{}", "---|".repeat(8));
    for (row, baseline) in pairs {
        let against = row.against.as_ref();
        let against = against.map(|(name, value)| format!("{name}: {}", number(*value)));
        let target = row.target.map(|target| match target {
            Target::AtLeast(bound) => format!("≥ {bound}"),
            Target::AtMost(bound) => format!("≤ {bound}"),
        });
        let verdict = row
            .is_met()
            .map(|is_met| if is_met { "met" } else { "**short**" });
        let cells = [
            row.name.clone(),
            format!("{} {}", number(row.figure), row.unit),
            against.unwrap_or_default(),
            number(row.result()),
            target.unwrap_or_default(),
            verdict.unwrap_or_default().to_owned(),
            baseline.map(in_brief).unwrap_or_default(),
            row.notes.join("; "),
        ];
        println!("| {} |", cells.join(" | "));
    }
}

/// The figure, and the ratio if there is one.
fn in_brief(row: &Row) -> String {
    match row.against {
        Some(_) if row.result().is_finite() => {
            format!("{} ({})", number(row.figure), number(row.result()))
        }
        _ => number(row.figure),
    }
}

/// Three significant digits, and commas between thousands.
pub fn number(value: f64) -> String {
    match value {
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..f64::INFINITY => {
            let unit = 10_f64.powi(value.log10() as i32 - 2);
            let mut digits = format!("{:.0}", (value / unit).round() * unit);
            for position in (1..digits.len()).rev().skip(2).step_by(3) {
                digits.insert(position, ',');
            }
            digits
        }
        _ => "–".to_owned(),
    }
}
