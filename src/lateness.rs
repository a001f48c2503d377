//! Tells a burst, which may queue, from an overload, which is refused.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A client's work may be late for this long before more of it is refused.
const BURST: Duration = Duration::from_secs(1);
/// After this long with nothing late, the next burst is a new one.
const CALM: Duration = Duration::from_millis(500);

/// When one client's work was first and last found waiting too long, for a worker or for Redis.
#[derive(Default)]
pub struct Lateness(Mutex<Option<(Instant, Instant)>>);

impl Lateness {
    /// Notes that work is late, and tells whether that has gone on for longer than a burst may,
    /// or than a call with this deadline can afford.
    pub fn persists(&self, now: Instant, deadline: Option<Instant>) -> bool {
        let mut spell = self.0.lock();
        let going_on = spell.filter(|(_, last)| now < *last + CALM);
        let since = going_on.map_or(now, |(since, _)| since);
        *spell = Some((since, now));
        let affordable = deadline.map_or(BURST, |deadline| (deadline - now) / 2);
        now > since + affordable.min(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of these moments, in ms, at which work is late, is one of overload.
    fn verdicts<const N: usize>(moments: [u64; N], timeout: Option<Duration>) -> [bool; N] {
        let (lateness, start) = (Lateness::default(), Instant::now());
        moments.map(|moment| {
            let now = start + Duration::from_millis(moment);
            lateness.persists(now, timeout.map(|timeout| now + timeout))
        })
    }

    #[test]
    fn a_burst_is_let_through_and_so_is_the_next_after_a_calm() {
        let found = verdicts([0, 400, 800, 1200, 1800], None);

        assert_eq!(found, [false, false, false, true, false]);
    }

    #[test]
    fn a_short_deadline_shortens_the_burst() {
        let found = verdicts([0, 100, 200], Some(Duration::from_millis(250)));

        assert_eq!(found, [false, false, true]);
    }
}
