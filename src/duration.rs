//! The durations of requests, checked, and those of responses.

use std::time::Duration;

use crate::error::{Error, Result};

/// The bound that `google.protobuf.Duration` sets: 10,000 years.
const MOST_SECONDS: i64 = 315_576_000_000;

pub fn non_negative(field: &'static str, duration: prost_types::Duration) -> Result<Duration> {
    let prost_types::Duration { seconds, nanos } = duration;
    if seconds < 0 || nanos < 0 {
        Err(Error::invalid(field, "must not be negative"))
    } else if seconds > MOST_SECONDS || nanos > 999_999_999 {
        Err(Error::invalid(field, "is not a valid duration"))
    } else {
        Ok(Duration::new(seconds as u64, nanos as u32))
    }
}

/// A positive duration, if one is given.
pub fn optional(
    field: &'static str,
    duration: Option<prost_types::Duration>,
) -> Result<Option<Duration>> {
    match duration
        .map(|duration| non_negative(field, duration))
        .transpose()?
    {
        Some(Duration::ZERO) => Err(Error::invalid(field, "must be positive")),
        duration => Ok(duration),
    }
}

pub fn required(field: &'static str, duration: Option<prost_types::Duration>) -> Result<Duration> {
    optional(field, duration)?.ok_or_else(|| Error::invalid(field, "must be given"))
}

/// A window or a period. Rounding one would change the rate that the caller asked for.
pub fn whole_millis(
    field: &'static str,
    duration: Option<prost_types::Duration>,
    most_days: u64,
) -> Result<Duration> {
    let duration = required(field, duration)?;
    if duration.subsec_nanos() % 1_000_000 != 0 {
        return Err(Error::invalid(
            field,
            "must be a whole number of milliseconds",
        ));
    }
    at_most_days(field, duration, most_days)
}

pub fn at_most_days(field: &'static str, duration: Duration, days: u64) -> Result<Duration> {
    if duration > Duration::from_secs(days * 86_400) {
        return Err(Error::invalid(
            field,
            format!("must be at most {} hours", days * 24),
        ));
    }
    Ok(duration)
}

/// Durations from Redis and from the settings are far within protobuf's range.
pub fn to_proto(duration: Duration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: duration.as_secs() as i64,
        nanos: duration.subsec_nanos() as i32,
    }
}
