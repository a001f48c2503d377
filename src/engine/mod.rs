//! Runs operations for callers: permission, admission, deadlines, spans and metrics, and the work
//! that takes more than one exchange with Redis, such as scans, lease waits and subscriptions.

mod call;
mod observation;
mod page_token;
mod pipeline;
mod remove_prefix;
mod scan;
mod subscriptions;
mod waiting;

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::{
    call::{Call, Headers},
    observation::{Observation, Rpc},
    pipeline::Chunk,
};
use self::{subscriptions::Subscriptions, waiting::WaitingRooms};
use crate::{
    auth::Clients,
    backend::Backends,
    capacity::{Account, Capacity},
    config::Config,
    envoy,
    telemetry::{logs::Throttle, metrics::Metrics, traces::Traces},
};

/// What all calls share.
pub struct Engine {
    pub config: Config,
    pub backends: Backends,
    pub metrics: Arc<Metrics>,
    pub traces: Option<Traces>,
    pub envoy_limits: ArcSwap<envoy::Limits>,
    /// Cancelled when the server begins to shut down.
    pub stopping: CancellationToken,
    clients: ArcSwap<Clients>,
    clients_changed: watch::Sender<()>,
    capacity: Arc<Capacity>,
    waiting: WaitingRooms,
    subscriptions: Subscriptions,
    warnings: Throttle,
}

/// One connection's way into the engine.
pub struct Session {
    pub engine: Arc<Engine>,
    pub account: Arc<Account>,
    /// Cancelled when the connection is asked to close, for its age or at shutdown.
    pub closing: CancellationToken,
    worker: usize,
    certificate_names: Vec<String>,
}

impl Engine {
    pub fn new(
        config: Config,
        backends: Backends,
        clients: Clients,
        envoy_limits: envoy::Limits,
        metrics: Arc<Metrics>,
        traces: Option<Traces>,
    ) -> Self {
        let limits = &config.settings.limits;
        Self {
            capacity: Arc::new(Capacity::new(limits)),
            waiting: WaitingRooms::new(limits),
            subscriptions: Subscriptions::new(limits),
            config,
            backends,
            metrics,
            traces,
            envoy_limits: ArcSwap::from_pointee(envoy_limits),
            stopping: CancellationToken::new(),
            clients: ArcSwap::from_pointee(clients),
            clients_changed: watch::Sender::new(()),
            warnings: Throttle::default(),
        }
    }

    /// Keeps Redis's connections and the subscriptions going. Never returns.
    pub async fn supervise(&self) {
        tokio::join!(
            self.backends.supervise(),
            self.subscriptions.supervise(&self.backends)
        );
    }

    pub fn session(
        self: &Arc<Self>,
        worker: usize,
        certificate_names: Vec<String>,
    ) -> Arc<Session> {
        let account = Account::open(self.capacity.clone());
        Arc::new(Session {
            engine: self.clone(),
            account,
            closing: self.stopping.child_token(),
            worker,
            certificate_names,
        })
    }

    /// Open streams check their credentials again, and end if those no longer hold.
    pub fn replace_clients(&self, clients: Clients) {
        self.clients.store(Arc::new(clients));
        self.clients_changed.send_replace(());
    }

    /// Brings the gauges up to date, for a scrape.
    pub fn measure(&self) {
        let metrics = &self.metrics;
        metrics.calls_in_flight.set(self.capacity.calls() as i64);
        metrics.bytes_in_flight.set(self.capacity.bytes() as i64);
        metrics.waiters.set(self.waiting.count() as i64);
        metrics.subscribers.set(self.subscriptions.count() as i64);
    }
}
