//! When a command that is safe to repeat is worth repeating, and after what pause.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep};

use super::Caller;

/// A redirect can lead to another, but more than this many in a row means that nodes disagree.
const DETOURS_WITHOUT_PAUSE: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Setback {
    /// The command can succeed at once, elsewhere or in another form.
    Detour,
    /// It may succeed shortly.
    Delay,
    /// Its node is known to be down.
    Down,
}

#[derive(Default)]
pub struct Retries(Option<Box<Streak>>);

/// Rounds in a row that met a setback.
struct Streak {
    rounds: usize,
    give_up_at: Instant,
    backoff: ExponentialBackoff,
    pause: Duration,
}

impl Retries {
    pub fn reset(&mut self) {
        self.0 = None;
    }

    /// Notes a round's setbacks, and says which kinds are worth another round.
    pub fn after(
        &mut self,
        any_delay: bool,
        caller: Caller<'_>,
    ) -> impl Fn(Setback) -> bool + use<> {
        let now = Instant::now();
        let streak = self.0.get_or_insert_with(|| {
            let backoff = ExponentialBuilder::new()
                .with_min_delay(Duration::from_millis(1))
                .with_max_delay(Duration::from_millis(50))
                .with_jitter()
                .without_max_times();
            let limit = now + caller.backends.settings.redis.redis_timeout;
            let give_up_at = caller
                .deadline
                .map_or(limit, |deadline| deadline.min(limit));
            Box::new(Streak {
                rounds: 0,
                give_up_at,
                backoff: backoff.build(),
                pause: Duration::ZERO,
            })
        });
        streak.rounds += 1;

        let healthy = caller.backends.active().1.health().is_healthy();
        let must_pause = streak.rounds > DETOURS_WITHOUT_PAUSE || (healthy && any_delay);
        let pause = if must_pause {
            streak.backoff.next().unwrap_or_default()
        } else {
            Duration::ZERO
        };
        let in_time = now + pause < streak.give_up_at;
        streak.pause = if in_time { pause } else { Duration::ZERO };

        move |setback| match setback {
            Setback::Detour => in_time,
            Setback::Delay => in_time && healthy,
            Setback::Down => false,
        }
    }

    pub async fn pause(&mut self) {
        if let Some(streak) = self.0.as_mut().filter(|streak| !streak.pause.is_zero()) {
            // Boxed, to keep a timer out of every call's future.
            Box::pin(sleep(std::mem::take(&mut streak.pause))).await;
        }
    }
}
