//! Log lines on standard error, as text or JSON.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::config::{LogFormat, Serving};

pub fn init(settings: &Serving) {
    // Libraries stay at warnings: at lower levels they would log headers, tokens among them.
    let filter = Targets::new()
        .with_default(settings.log_level.min(Level::WARN))
        .with_target(env!("CARGO_CRATE_NAME"), settings.log_level);
    let lines = fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
}

/// Lets a repeating warning through once a second, so that an outage cannot flood the log.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub fn allows(&self) -> bool {
        let mut last = self.0.lock();
        let due = last.is_none_or(|last| last.elapsed() >= Duration::from_secs(1));
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
