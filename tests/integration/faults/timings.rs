//! Measured times. They are shown and never asserted, since they depend on the machine.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

#[derive(Default)]
pub struct Timings(BTreeMap<&'static str, Vec<Duration>>);

impl Timings {
    pub fn record(&mut self, what: &'static str, from: Instant, to: Instant) {
        self.0
            .entry(what)
            .or_default()
            .push(to.saturating_duration_since(from));
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, samples) in &self.0 {
            let mut samples = samples.clone();
            samples.sort();
            let count = samples.len();
            let (median, worst) = (samples[count / 2], samples[count - 1]);
            write!(
                formatter,
                "\n  {what}: median {median:.1?}, worst {worst:.1?} of {count}"
            )?;
        }
        Ok(())
    }
}
