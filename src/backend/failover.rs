//! The configured deployments, and the choice of the one that calls go to.

use std::{
    cmp::Reverse,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, anyhow};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::watch;

use super::{connector::Connector, deployment::Deployment};
use crate::{
    config::{BackendConfig, Settings},
    pb,
    telemetry::metrics::Metrics,
};

pub struct Backends {
    /// By falling weight.
    deployments: Vec<Deployment>,
    active: AtomicUsize,
    /// Whether the active deployment takes calls. Marked as changed after every check.
    serving: watch::Sender<bool>,
    pub(super) settings: Settings,
    pub(super) metrics: Arc<Metrics>,
}

impl Backends {
    /// Reads the passwords and certificates, and connects to nothing yet.
    pub async fn new(
        configs: &[BackendConfig],
        settings: &Settings,
        workers: usize,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let mut deployments = Vec::new();
        for config in configs {
            let connector = Connector::new(
                config,
                settings.redis.redis_timeout,
                workers,
                metrics.clone(),
            )
            .await;
            deployments.push(Deployment::new(
                config,
                connector.with_context(|| format!("cannot use Redis at {}", config.url))?,
            ));
        }
        deployments.sort_by_key(|deployment| Reverse(deployment.weight));
        Ok(Self {
            deployments,
            active: AtomicUsize::new(0),
            serving: watch::Sender::new(false),
            settings: settings.clone(),
            metrics,
        })
    }

    /// Checks each deployment once. An unreachable one is no error, but a misconfigured one is.
    pub async fn start(&self) -> Result<()> {
        let starts = self
            .deployments
            .iter()
            .map(|deployment| deployment.start(&self.settings.failover));
        try_join_all(starts)
            .await
            .map_err(|cause| anyhow!("cannot use Redis: {}", cause.text))?;
        for deployment in self
            .deployments
            .iter()
            .filter(|deployment| !deployment.health().takes_calls())
        {
            tracing::warn!(
                backend = deployment.name,
                error = &*deployment.unreached().text,
                "Redis is out of reach; still trying"
            );
        }
        self.choose();
        Ok(())
    }

    /// Keeps every deployment's topology, health and password up to date, idle ones too.
    pub async fn supervise(&self) {
        let Settings {
            failover, redis, ..
        } = &self.settings;
        join_all(self.deployments.iter().map(async |deployment| {
            let password = deployment.discovery.connector.password().cloned();
            tokio::join!(
                deployment.keep_discovering(failover.health_interval),
                deployment.keep_checking(failover, || self.choose()),
                join_all(
                    password.map(|password| password.keep_fresh(redis.redis_password_refresh))
                ),
            )
        }))
        .await;
    }

    /// The active deployment, and a number that tells it from the others.
    pub(super) fn active(&self) -> (usize, &Deployment) {
        let index = self.active.load(Relaxed);
        (index, &self.deployments[index])
    }

    pub(super) fn deployment(&self, index: usize) -> &Deployment {
        &self.deployments[index]
    }

    pub fn serving(&self) -> watch::Receiver<bool> {
        self.serving.subscribe()
    }

    pub fn status(&self) -> Vec<pb::BackendStatus> {
        let active = self.active().0;
        let describe = |(index, deployment): (usize, &Deployment)| {
            let health = deployment.health();
            pb::BackendStatus {
                name: deployment.name.clone(),
                active: index == active,
                healthy: health.is_healthy(),
                last_error: health
                    .last_error
                    .map(|cause| cause.text.to_string())
                    .unwrap_or_default(),
            }
        };
        self.deployments.iter().enumerate().map(describe).collect()
    }

    fn choose(&self) {
        let failover = &self.settings.failover;
        let (index, current) = self.active();
        let condition = current.health().condition;
        let takes_over = |candidate: &Deployment| {
            let health = candidate.health();
            let fails_back = failover.failback && candidate.weight > current.weight;
            health.condition > condition || (fails_back && health.has_recovered(failover))
        };
        let next = (self.deployments.iter().enumerate())
            .filter(|(next, candidate)| *next != index && takes_over(candidate))
            .min_by_key(|(_, candidate)| Reverse(candidate.health().condition));
        if let Some((next, _)) = next {
            self.active.store(next, Relaxed);
            self.metrics.backend_switches.inc();
            tracing::warn!(
                from = current.name,
                to = self.deployments[next].name,
                "switched backend"
            );
        }
        for status in self.status() {
            self.metrics
                .set_backend(&status.name, status.healthy, status.active);
        }
        self.serving
            .send_replace(self.active().1.health().takes_calls());
    }
}
