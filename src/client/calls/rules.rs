//! The rules of rate limits.

use std::time::Duration;

use crate::{
    client::convert::{signed, to_wire},
    pb::{self, Algorithm, CalendarUnit},
};

/// One limit on a subject. Its period must be a whole number of milliseconds.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rule(pub(super) pb::Rule);

impl Rule {
    /// At most `limit` in a window that opens at its first charge.
    pub fn fixed_window(limit: u64, period: Duration) -> Self {
        Self::new(Algorithm::FixedWindow, limit, period)
    }

    /// At most `limit` in any span of one `period`.
    pub fn sliding_window(limit: u64, period: Duration) -> Self {
        Self::new(Algorithm::SlidingWindow, limit, period)
    }

    /// A bucket that refills evenly, by `limit` in each `period`.
    pub fn token_bucket(limit: u64, period: Duration) -> Self {
        Self::new(Algorithm::TokenBucket, limit, period)
    }

    /// At most `limit` in each day, week, month or year of a calendar.
    pub fn calendar(limit: u64, calendar: Calendar) -> Self {
        Self(pb::Rule {
            limit: signed(limit),
            calendar: Some(calendar.0),
            ..Default::default()
        })
    }

    /// Keeps its usage under a name, whatever its period, and lets it have a cost of its own.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.0.name = name.into();
        self
    }

    /// The size of a token bucket, instead of its `limit`.
    pub fn burst(mut self, tokens: u64) -> Self {
        self.0.burst = Some(signed(tokens));
        self
    }

    /// Counts separately within the key: one user of the tenant that the key names.
    pub fn subkey(mut self, subkey: impl Into<String>) -> Self {
        self.0.subkey = subkey.into();
        self
    }

    fn new(algorithm: Algorithm, limit: u64, period: Duration) -> Self {
        Self(pb::Rule {
            limit: signed(limit),
            period: to_wire(period),
            algorithm: algorithm.into(),
            ..Default::default()
        })
    }
}

/// Windows that follow the calendar, in UTC unless given a `time_zone`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Calendar(pb::Calendar);

impl Calendar {
    /// From midnight to midnight.
    pub fn day() -> Self {
        Self::new(CalendarUnit::Day)
    }

    /// From Monday, unless given a `first_day`.
    pub fn week() -> Self {
        Self::new(CalendarUnit::Week)
    }

    /// From the 1st, unless given a `first_day`.
    pub fn month() -> Self {
        Self::new(CalendarUnit::Month)
    }

    /// From 1 January.
    pub fn year() -> Self {
        Self::new(CalendarUnit::Year)
    }

    /// An IANA name, such as `Europe/Berlin`.
    pub fn time_zone(mut self, name: impl Into<String>) -> Self {
        self.0.time_zone = name.into();
        self
    }

    /// The day that starts a week (1 is Monday) or a month (a shorter month uses its last).
    pub fn first_day(mut self, day: u8) -> Self {
        self.0.first_day = day.into();
        self
    }

    fn new(unit: CalendarUnit) -> Self {
        Self(pb::Calendar {
            unit: unit.into(),
            ..Default::default()
        })
    }
}
