//! Who shares the server. Metrics go by client and namespace; the caps and turns go by client.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{Engine, Rpc};
use crate::{
    auth::Client,
    capacity::{Resource, Usage},
    lateness::Lateness,
    namespace::Namespace,
    telemetry::metrics::{CallerMetrics, Metrics, RpcMetrics},
};

/// Besides those that the settings name, this many namespaces get metrics and a share of their own.
const UNNAMED_NAMESPACES: usize = 100;
/// No namespace or client can have these names.
const OTHER_NAMESPACES: &str = "(other)";
const UNKNOWN: &str = "";

const MOST_RPCS: usize = 64;

/// While clients compete for a worker, it takes this many bytes of one's requests at a time.
pub const TURN_BYTES: usize = 8 << 10;

/// After a call is refused for its client's backlog, like ones are refused unread for this long.
const REFUSAL: Duration = Duration::from_millis(5);

/// A call is late if it waits this long for its worker, and its client has this many in flight.
const LONGEST_WAIT: Duration = Duration::from_millis(5);
const MANY_CALLS: usize = 1024;

pub struct Tenants {
    known: Mutex<Known>,
    workers: usize,
    /// For calls whose credential or headers were refused.
    pub unknown: Arc<Tenant>,
}

#[derive(Default)]
struct Known {
    tenants: HashMap<(String, String), Arc<Tenant>>,
    shares: HashMap<String, Arc<Share>>,
    unnamed: HashSet<Namespace>,
}

/// One client in one namespace.
pub struct Tenant {
    pub share: Arc<Share>,
    pub metrics: CallerMetrics,
    rpcs: [OnceLock<TenantRpc>; MOST_RPCS],
}

/// What is shared fairly goes by this: a client, or with no clients configured, a namespace.
pub struct Share {
    pub usage: Arc<Usage>,
    pub lateness: Lateness,
    /// For each worker, [`TURN_BYTES`] permits.
    pub turns: Vec<Arc<Semaphore>>,
}

pub struct TenantRpc {
    pub metrics: RpcMetrics,
    refused_until: Mutex<Option<Instant>>,
}

impl Tenants {
    pub fn new(workers: usize, metrics: &Metrics) -> Self {
        Self {
            known: Mutex::default(),
            workers,
            unknown: Tenant::new(UNKNOWN, UNKNOWN, Share::new(workers), metrics),
        }
    }

    pub fn find(&self, client: &Client, namespace: &Namespace, engine: &Engine) -> Arc<Tenant> {
        let known = &mut *self.known.lock();
        let is_named = client.names(namespace) || engine.config.names(namespace);
        if !is_named && known.unnamed.len() < UNNAMED_NAMESPACES {
            known.unnamed.insert(namespace.clone());
        }
        let label = match is_named || known.unnamed.contains(namespace) {
            true => namespace.name(),
            false => OTHER_NAMESPACES,
        };
        let tenant = known.tenants.entry((client.name.to_string(), label.into()));
        let tenant = tenant.or_insert_with(|| {
            let unit = if client.is_anonymous() {
                label
            } else {
                &client.name
            };
            let share = known.shares.entry(unit.into());
            let share = share.or_insert_with(|| Share::new(self.workers));
            Tenant::new(&client.name, label, share.clone(), &engine.metrics)
        });
        tenant.clone()
    }
}

impl Share {
    fn new(workers: usize) -> Arc<Self> {
        Arc::new(Self {
            usage: Arc::default(),
            lateness: Lateness::default(),
            turns: (0..workers)
                .map(|_| Semaphore::new(TURN_BYTES).into())
                .collect(),
        })
    }

    /// Whether to refuse a call for how long it has waited for its worker since it `arrived`.
    pub fn overloads_worker(&self, arrived: Instant, deadline: Option<Instant>) -> bool {
        let idle = self.usage.of(Resource::Waiters) + self.usage.of(Resource::Subscribers);
        self.usage.of(Resource::Calls) > idle + MANY_CALLS && {
            let now = Instant::now();
            now > arrived + LONGEST_WAIT && self.lateness.persists(now, deadline)
        }
    }
}

impl Tenant {
    fn new(client: &str, namespace: &str, share: Arc<Share>, metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {
            share,
            metrics: metrics.caller(client, namespace),
            rpcs: [const { OnceLock::new() }; MOST_RPCS],
        })
    }

    pub fn rpc(&self, rpc: Rpc, engine: &Engine) -> &TenantRpc {
        self.rpcs[rpc.number].get_or_init(|| TenantRpc {
            metrics: engine.metrics.rpc(&self.metrics, rpc.name),
            refused_until: Mutex::default(),
        })
    }
}

impl TenantRpc {
    pub fn is_refused(&self, now: Instant) -> bool {
        self.refused_until.lock().is_some_and(|until| now < until)
    }

    pub fn refuse_for_now(&self) {
        *self.refused_until.lock() = Some(Instant::now() + REFUSAL);
    }
}
