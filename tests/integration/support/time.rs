//! Durations, and waiting for a condition.

use std::time::{Duration, Instant};

/// How long a test waits for something that must happen. Only a failing test spends it all.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const HOUR: Duration = secs(3_600);
pub const DAY: Duration = secs(86_400);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A duration as a request's field.
pub fn proto(duration: Duration) -> Option<prost_types::Duration> {
    Some(duration.try_into().unwrap())
}

/// A response's field as a duration. Unset is zero, and negative fails the test.
#[track_caller]
pub fn duration(field: Option<prost_types::Duration>) -> Duration {
    field.unwrap_or_default().try_into().unwrap()
}

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || condition().await.then_some(())).await;
}

/// Waits until `probe` finds something.
pub async fn eventually_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = in_time(what, probe()).await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "never happened: {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Fails the test where `future` would hang it.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(PATIENCE, future).await;
    outcome.unwrap_or_else(|_| panic!("never finished: {what}"))
}
