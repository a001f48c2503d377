//! A deployment's checks, and what they have found: a circuit breaker.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    connection::{Lane, Node},
    fault::{Fault, FaultKind},
    topology::{first_answer, greet},
};
use crate::{command::Command, config::Failover};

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
    pub last_error: Option<Fault>,
    pub has_served: bool,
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

    pub fn has_failed(&self, settings: &Failover) -> bool {
        self.failures >= settings.failure_threshold
    }

    pub fn has_recovered(&self, settings: &Failover) -> bool {
        self.streak.is_some_and(|(checks, since)| {
            checks >= settings.failback_checks && since.elapsed() >= settings.failback_grace
        })
    }

    /// One good check is believed at once. Bad ones are, once there are enough in a row.
    pub fn record(&mut self, check: Result<(), Fault>, backend: &str, settings: &Failover) {
        let found = match check {
            Ok(()) => {
                let (checks, since) = self.streak.unwrap_or((0, Instant::now()));
                (self.failures, self.streak) = (0, Some((checks + 1, since)));
                Condition::Healthy
            }
            Err(fault) => {
                (self.failures, self.streak) = (self.failures + 1, None);
                match self.last_error.insert(fault).kind {
                    FaultKind::ReadOnly => Condition::ReadOnly,
                    FaultKind::Transient | FaultKind::Permanent | FaultKind::Forbidden => {
                        Condition::Down
                    }
                }
            }
        };
        let is_believed = found > self.condition || self.has_failed(settings);
        if is_believed && found != self.condition {
            self.condition = found;
            self.announce(backend);
        }
        self.has_served |= self.is_healthy();
        self.checked = true;
    }

    fn announce(&self, backend: &str) {
        let error = self.last_error.as_ref().map(|fault| &*fault.text);
        match self.condition {
            Condition::Down => tracing::warn!(backend, error, "Redis is unhealthy"),
            Condition::ReadOnly => tracing::warn!(backend, error, "Redis takes no writes"),
            Condition::Healthy if self.checked => tracing::info!(backend, "Redis is healthy"),
            Condition::Healthy => {}
        }
    }
}

/// One primary that can serve is enough: a dead shard should fail only its own keys.
pub async fn check(primaries: Vec<Arc<Node>>, limit: Duration) -> Result<(), Fault> {
    first_answer(primaries, async |primary| {
        let silence = |_| Fault::transient(format!("no answer to a ping within {limit:?}"));
        timeout(limit, ping(&primary)).await.map_err(silence)??;
        try_write(&primary, limit).await
    })
    .await
}

async fn ping(node: &Node) -> Result<(), Fault> {
    let (greeting, address) = (greet(node).await?, node.address());
    node.ask::<()>(Command::keyless("PING")).await?;
    if greeting.is_replica {
        return Err(Fault::read_only(format!("{address} is a replica")));
    }
    let state = || node.ask::<String>(Command::keyless("CLUSTER").arg("INFO"));
    if greeting.clustered && !state().await?.contains("cluster_state:ok") {
        return Err(Fault::transient(format!(
            "{address} says that the cluster is down"
        )));
    }
    Ok(())
}

/// Only a write shows that Redis has too few replicas, or has its writes paused.
async fn try_write(node: &Node, limit: Duration) -> Result<(), Fault> {
    let Some(key) = node.endpoint.write_probe.lock().clone() else {
        return Ok(());
    };
    let write = node.ask_on::<()>(Lane::Confirming, [Command::write("UNLINK", key)]);
    match timeout(limit, write).await {
        Err(_) => Err(Fault::read_only(format!(
            "{} holds writes back",
            node.address()
        ))),
        Ok(Err(fault)) if fault.kind == FaultKind::ReadOnly => Err(fault),
        Ok(_) => {
            *node.endpoint.write_probe.lock() = None;
            Ok(())
        }
    }
}
