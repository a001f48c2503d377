//! Decides when calls are made, and tallies what became of them.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hdrhistogram::Histogram;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::support::{PATIENCE, millis};

/// An open loop that falls further behind than this skips calls, and so offers less than it was
/// asked to. Catching up at any price would keep it from reading the replies.
const LONGEST_BURST: Duration = millis(20);

/// The number of operations that a call carried, or the reason why it failed.
pub type Outcome = Result<usize, String>;

#[derive(Clone, Copy)]
pub enum Pace {
    /// A closed loop: this many callers each make a call when their last is answered.
    InFlight(usize),
    /// An open loop: calls are made whether or not the earlier ones were answered.
    PerSecond(f64),
}

/// The load runs without a break through both parts. Rates and latencies are of the second.
#[derive(Clone, Copy)]
pub struct Period {
    pub warm_up: Duration,
    pub measured: Duration,
}

impl Period {
    pub fn of(measured: Duration) -> Self {
        let warm_up = measured / 4;
        Self { warm_up, measured }
    }

    pub fn whole(self) -> Duration {
        self.warm_up + self.measured
    }
}

pub struct Tally {
    period: Period,
    /// Of the calls that began in the measured part, and succeeded.
    micros: Histogram<u64>,
    calls_begun: usize,
    operations_ended: usize,
    /// Every operation that succeeded, in the warm-up and after the end too.
    pub acknowledged: usize,
    /// Every call that failed, by its reason.
    pub failures: BTreeMap<String, usize>,
}

impl Tally {
    /// Operations that succeeded, a second.
    pub fn rate(&self) -> f64 {
        self.operations_ended as f64 / self.period.measured.as_secs_f64()
    }

    /// Calls that were made, a second.
    pub fn offered(&self) -> f64 {
        self.calls_begun as f64 / self.period.measured.as_secs_f64()
    }

    /// NaN if no call succeeded.
    pub fn latency_ms(&self, quantile: f64) -> f64 {
        match self.micros.len() {
            0 => f64::NAN,
            _ => self.micros.value_at_quantile(quantile) as f64 / 1e3,
        }
    }

    #[track_caller]
    pub fn assert_no_failure_but(&self, reasons: &[&str]) {
        let is_expected = |reason: &String| reasons.contains(&reason.as_str());
        assert!(self.failures.keys().all(is_expected), "{self}");
    }

    fn record(&mut self, began: Duration, ended: Duration, outcome: Outcome) {
        let measured = self.period.warm_up..self.period.whole();
        self.calls_begun += usize::from(measured.contains(&began));
        match outcome {
            Err(reason) => *self.failures.entry(reason).or_default() += 1,
            Ok(operations) => {
                self.acknowledged += operations;
                if measured.contains(&ended) {
                    self.operations_ended += operations;
                }
                if measured.contains(&began) {
                    let micros = (ended - began).as_micros() as u64;
                    self.micros.record(micros).unwrap();
                }
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} operations OK", self.acknowledged)?;
        let mut failures = self.failures.iter();
        failures.try_for_each(|(reason, count)| write!(formatter, ", {count} calls {reason}"))
    }
}

/// Makes calls for the period, and waits for the last. `call` is told which caller makes it.
pub async fn drive(pace: Pace, period: Period, call: impl AsyncFn(usize) -> Outcome) -> Tally {
    let tally = RefCell::new(Tally {
        period,
        micros: Histogram::new(3).unwrap(),
        calls_begun: 0,
        operations_ended: 0,
        acknowledged: 0,
        failures: BTreeMap::new(),
    });
    let start = Instant::now();
    let timed_call = async |caller| {
        let began = start.elapsed();
        let outcome = call(caller).await;
        tally.borrow_mut().record(began, start.elapsed(), outcome);
    };
    let load = async {
        match pace {
            Pace::InFlight(callers) => closed_loop(callers, period.whole(), timed_call).await,
            Pace::PerSecond(rate) => open_loop(rate, period.whole(), timed_call).await,
        }
    };
    let ended = timeout(period.whole() + PATIENCE, load).await;
    ended.expect("a call was never answered");
    tally.into_inner()
}

async fn closed_loop(callers: usize, time: Duration, call: impl AsyncFn(usize)) {
    let start = Instant::now();
    let keep_calling = async |caller| {
        while start.elapsed() < time {
            call(caller).await;
        }
    };
    let callers: FuturesUnordered<_> = (0..callers).map(keep_calling).collect();
    callers.count().await;
}

async fn open_loop(rate: f64, time: Duration, call: impl AsyncFn(usize)) {
    let (start, mut calls, mut made) = (Instant::now(), FuturesUnordered::new(), 0);
    let longest_burst = (rate * LONGEST_BURST.as_secs_f64()).ceil() as usize;
    let mut ticks = interval(millis(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while start.elapsed() < time {
        tokio::select! {
            // Replies come first, so that their latency is the server's and not this loop's.
            biased;
            Some(()) = calls.next() => {}
            _ = ticks.tick() => {
                let due = (rate * start.elapsed().as_secs_f64()) as usize;
                let burst = made.max(due.saturating_sub(longest_burst))..due;
                calls.extend(burst.map(|caller| call(caller)));
                made = due;
            }
        }
    }
    calls.count().await;
}
