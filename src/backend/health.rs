//! What a deployment's checks have found: a circuit breaker.

use tokio::time::Instant;

use super::connector::{Cause, Trouble};
use crate::config::Failover;

/// From worst to best.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    #[default]
    Down,
    ReadOnly,
    Healthy,
}

#[derive(Clone, Default)]
pub struct Health {
    pub condition: Condition,
    pub last_error: Option<Cause>,
    checked: bool,
    failures: usize,
    /// How many checks in a row have passed, and when the first of them did.
    streak: Option<(usize, Instant)>,
}

impl Health {
    pub fn is_healthy(&self) -> bool {
        self.condition == Condition::Healthy
    }

    pub fn takes_calls(&self) -> bool {
        self.condition != Condition::Down
    }

    pub fn has_recovered(&self, settings: &Failover) -> bool {
        self.streak.is_some_and(|(checks, since)| {
            checks >= settings.failback_checks && since.elapsed() >= settings.failback_grace
        })
    }

    /// One good check is believed at once. Bad ones are, once there are enough in a row.
    pub fn record(&mut self, check: Result<(), Cause>, backend: &str, settings: &Failover) {
        let found = match check {
            Ok(()) => {
                let (checks, since) = self.streak.unwrap_or((0, Instant::now()));
                (self.failures, self.streak) = (0, Some((checks + 1, since)));
                Condition::Healthy
            }
            Err(cause) => {
                (self.failures, self.streak) = (self.failures + 1, None);
                match self.last_error.insert(cause).trouble {
                    Trouble::ReadOnly => Condition::ReadOnly,
                    Trouble::Passing | Trouble::Lasting => Condition::Down,
                }
            }
        };
        let is_believed = found > self.condition || self.failures >= settings.failure_threshold;
        if is_believed && found != self.condition {
            self.condition = found;
            self.announce(backend);
        }
        self.checked = true;
    }

    fn announce(&self, backend: &str) {
        let error = self.last_error.as_ref().map(|cause| &*cause.text);
        match self.condition {
            Condition::Down => tracing::warn!(backend, error, "Redis is unhealthy"),
            Condition::ReadOnly => tracing::warn!(backend, error, "Redis takes no writes"),
            Condition::Healthy if self.checked => tracing::info!(backend, "Redis is healthy"),
            Condition::Healthy => {}
        }
    }
}
