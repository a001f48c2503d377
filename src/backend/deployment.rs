//! One Redis deployment: its current topology and its health, both kept up to date.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwapOption, Guard};
use parking_lot::Mutex;
use redis::cmd;
use tokio::{
    select,
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{
    connector::{Cause, Connector, Trouble},
    discovery::{Discovery, first_answer, greet},
    health::Health,
    node::Node,
    topology::Topology,
};
use crate::config::{BackendConfig, Failover};

/// However many calls ask for a fresh topology or check, neither comes more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Deployment {
    pub name: String,
    pub weight: u32,
    pub discovery: Discovery,
    /// Empty until the deployment has answered once.
    topology: ArcSwapOption<Topology>,
    health: Mutex<Health>,
    /// A copy of `health.takes_calls()`, which every call reads.
    takes_calls: AtomicBool,
    /// A call was refused, so the next check should not wait its turn.
    missed: Notify,
    doubted: Notify,
    /// Counts the starts and ends of discoveries, so it is even between them.
    discoveries: watch::Sender<u64>,
    moved: Notify,
}

impl Deployment {
    pub fn new(config: &BackendConfig, connector: Connector) -> Self {
        Self {
            name: config.name.clone(),
            weight: config.weight,
            discovery: Discovery::new(&config.url, connector),
            topology: ArcSwapOption::empty(),
            health: Mutex::default(),
            takes_calls: AtomicBool::new(false),
            missed: Notify::new(),
            doubted: Notify::new(),
            discoveries: watch::Sender::new(0),
            moved: Notify::new(),
        }
    }

    pub fn topology(&self) -> Guard<Option<Arc<Topology>>> {
        self.topology.load()
    }

    /// Empty while the deployment is down, so that calls fail at once and unsent. A link
    /// alone cannot see to that: an idle one does not know that its node has stalled.
    pub fn topology_for_calls(&self) -> Guard<Option<Arc<Topology>>> {
        if self.takes_calls.load(Relaxed) {
            return self.topology();
        }
        self.missed.notify_one();
        Guard::default()
    }

    /// For work that goes on across several trips.
    pub fn current_topology(&self) -> Result<Arc<Topology>, Cause> {
        self.topology_for_calls()
            .clone()
            .ok_or_else(|| self.unreached())
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    /// Why there is no topology for calls.
    pub fn unreached(&self) -> Cause {
        self.health()
            .last_error
            .unwrap_or_else(|| Cause::passing("it has not answered yet"))
    }

    /// Asks for the topology to be fetched again soon.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    /// Waits for a discovery that begins after this call.
    pub async fn rediscover(&self) {
        let mut discoveries = self.discoveries.subscribe();
        let awaited = discoveries.borrow().next_multiple_of(2) + 2;
        self.doubt();
        _ = discoveries.wait_for(|count| *count >= awaited).await;
    }

    /// Makes first contact. Fails only on what waiting cannot mend.
    pub async fn start(&self, settings: &Failover) -> Result<(), Cause> {
        self.discover().await;
        self.check(settings).await;
        self.health()
            .last_error
            .filter(|cause| cause.trouble == Trouble::Lasting)
            .map_or(Ok(()), Err)
    }

    /// Apart from the checks, so that a primary that hangs cannot delay the news of its successor.
    pub async fn keep_discovering(&self, health_interval: Duration) {
        let interval = self.discovery.interval(health_interval);
        loop {
            rest(interval, &self.doubted).await;
            self.discover().await;
        }
    }

    pub async fn keep_checking(&self, settings: &Failover, after_check: impl Fn()) {
        let mut pause = settings.health_interval;
        loop {
            let check = async {
                rest(pause, &self.missed).await;
                self.check(settings).await;
            };
            pause = select! {
                () = check => settings.health_interval,
                () = self.moved.notified() => Duration::ZERO,
            };
            after_check();
        }
    }

    async fn discover(&self) {
        self.discoveries.send_modify(|count| *count += 1);
        match self.discovery.topology().await {
            Ok(found) if self.topology().as_deref() == Some(&found) => {}
            Ok(found) => {
                let primaries: Vec<_> = found
                    .primaries()
                    .iter()
                    .map(|primary| primary.address.to_string())
                    .collect();
                let before = self.topology.swap(Some(Arc::new(found)));
                // A reshard changes the slot map hundreds of times, and the primaries hardly ever.
                let earlier = before.iter().flat_map(|topology| topology.primaries());
                if !earlier
                    .map(|primary| primary.address.to_string())
                    .eq(primaries.iter().cloned())
                {
                    tracing::info!(
                        backend = self.name,
                        primaries = primaries.join(","),
                        "found Redis"
                    );
                    self.moved.notify_waiters();
                }
            }
            // The last topology may well still serve. The checks will tell.
            Err(cause) => self.health.lock().last_error = Some(cause),
        }
        self.discoveries.send_modify(|count| *count += 1);
    }

    async fn check(&self, settings: &Failover) {
        let limit = CHECK_TIMEOUT.max(self.discovery.connector.timeout / 2);
        let outcome = timeout(limit, self.ping()).await;
        let outcome = outcome.unwrap_or_else(|_| {
            Err(Cause::passing(format!(
                "no answer to a ping within {limit:?}"
            )))
        });

        let mut health = self.health.lock();
        health.record(outcome, &self.name, settings);
        self.takes_calls.store(health.takes_calls(), Relaxed);
    }

    /// One primary that can serve is enough: a dead shard should fail only its own keys.
    async fn ping(&self) -> Result<(), Cause> {
        let topology = self.topology.load_full().ok_or_else(|| self.unreached())?;
        let primaries = topology.primaries().to_vec();
        first_answer(primaries, ping).await
    }
}

/// Waits for `interval`, or less if `hurry` is notified.
async fn rest(interval: Duration, hurry: &Notify) {
    sleep(interval.min(LEAST_PAUSE)).await;
    _ = timeout(interval.saturating_sub(LEAST_PAUSE), hurry.notified()).await;
}

async fn ping(node: Arc<Node>) -> Result<(), Cause> {
    let greeting = greet(&node).await?;
    node.ask::<()>(&cmd("PING")).await?;
    if greeting.is_replica {
        return Err(Cause::read_only(format!("{} is a replica", node.address)));
    }
    if greeting.clustered
        && !node
            .ask::<String>(cmd("CLUSTER").arg("INFO"))
            .await?
            .contains("cluster_state:ok")
    {
        return Err(Cause::passing(format!(
            "{} says that the cluster is down",
            node.address
        )));
    }
    Ok(())
}
