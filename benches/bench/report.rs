//! Markdown for the docs.

use std::{ffi::OsStr, fmt, fs, process::Command, thread};

use anyhow::Result;

use crate::{
    options::Options,
    sample::{Figure, Sample},
    servers::Redis,
};

/// Prints nothing if there are no rows, as when a filter has left none.
pub fn table(title: &str, columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let rows: Vec<_> = rows.into_iter().map(|row| row.join(" | ")).collect();
    if rows.is_empty() {
        return;
    }
    println!("\n### {title}\n\n| {} |", columns.join(" | "));
    println!("|{}", "---|".repeat(columns.len()));
    rows.iter().for_each(|row| println!("| {row} |"));
}

pub fn samples(title: &str, samples: &[(String, Sample)]) {
    use Figure::*;
    let figures = [Rate, P50, P99, P999, ServerCpu, RedisCpu, PeakMemory];
    let columns = [&["Measurement"], &figures.map(Figure::name)[..]].concat();
    let row = |(name, sample): &(String, Sample)| {
        let cells = figures.map(|figure| number(sample[figure]));
        [name.clone()].into_iter().chain(cells).collect()
    };
    table(title, &columns, samples.iter().map(row));
}

/// Three significant digits, and commas between thousands.
pub fn number(value: f64) -> String {
    match value {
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

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub fn is_met(self, value: f64) -> bool {
        match self {
            Self::AtLeast(bound) => value >= bound,
            Self::AtMost(bound) => value <= bound,
        }
    }

    /// The last three cells of a row: the value, the target and the verdict.
    pub fn judge(self, value: f64) -> [String; 3] {
        [number(value), self.to_string(), verdict(self.is_met(value))]
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
        }
    }
}

pub fn verdict(is_met: bool) -> String {
    if is_met { "met" } else { "**short**" }.to_owned()
}

/// The hardware, the versions and the settings.
pub fn preamble(options: &Options) -> Result<()> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find(|line| line.starts_with("model name"));
    let model = model.and_then(|line| line.split(": ").nth(1));
    println!(
        "{} cores of {}, shared by the load, the server and Redis. Linux {}.",
        thread::available_parallelism()?,
        model.unwrap_or(std::env::consts::ARCH),
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    );
    println!(
        "{}; {}; {}.",
        version(&options.binary, 2)?,
        version(Redis::program()?, 3)?,
        version("rustc", 2).unwrap_or_else(|_| "rustc unknown".into()),
    );
    println!(
        "Unless a row says otherwise: 4 connections of 64 streams (4×64), 100-byte values, {} keys.",
        number(options.keys as f64),
    );
    if !options.server_arg.is_empty() {
        println!("Server arguments: `{}`.", options.server_arg.join(" "));
    }
    if cfg!(debug_assertions) {
        println!("**This is a debug build: its figures mean nothing.**");
    }
    Ok(())
}

/// The first `words` that a program says of its version.
fn version(program: impl AsRef<OsStr>, words: usize) -> Result<String> {
    let output = String::from_utf8(Command::new(program).arg("--version").output()?.stdout)?;
    Ok(Vec::from_iter(output.split_whitespace().take(words)).join(" "))
}
