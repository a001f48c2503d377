//! Prometheus metrics. Every label's values come from the code or the settings, never from a call.

use std::sync::Arc;

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use tonic::Code;

use crate::{config::Policy, error::Error};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Named = [(&'static str, String); 1];

/// A rule of a policy, and what it said.
type RuleLabels = [(&'static str, String); 4];

pub struct Metrics {
    registry: Registry,
    calls: Family<Labels<1>, Counter>,
    call_duration: Family<Labels<1>, Histogram>,
    errors: Family<Labels<3>, Counter>,
    hits: Counter,
    misses: Counter,
    allowed: Counter,
    denied: Counter,
    policy_decisions: Family<RuleLabels, Counter>,
    pub redis_duration: Histogram,
    pub redis_connections: Gauge,
    pub redis_retries: Counter,
    backend_healthy: Family<Named, Gauge>,
    backend_active: Family<Named, Gauge>,
    pub backend_switches: Counter,
    connections: Family<Named, Gauge>,
    pub refused_connections: Counter,
    pub calls_in_flight: Gauge,
    pub bytes_in_flight: Gauge,
    pub subscribers: Gauge,
    pub waiters: Gauge,
    pub tasks: Gauge,
    pub reload_failures: Counter,
}

/// One RPC's series, looked up once rather than on each call.
pub struct RpcMetrics {
    pub calls: Counter,
    pub duration: Histogram,
}

/// The outcomes of one call's operations, added to the shared counters in one step.
#[derive(Default)]
pub struct Tally {
    hits: u64,
    misses: u64,
    allowed: u64,
    denied: u64,
    /// A policy, and a bit for each of its rules that denied the cost.
    policies: Vec<(Arc<Policy>, u32)>,
}

impl Tally {
    pub fn lookup(&mut self, found: bool) {
        *(if found {
            &mut self.hits
        } else {
            &mut self.misses
        }) += 1;
    }

    /// What each rule of a policy said, in order.
    pub fn policy(&mut self, policy: Arc<Policy>, allowed: impl Iterator<Item = bool>) {
        let bits = allowed
            .zip(0..)
            .map(|(allowed, rule)| u32::from(!allowed) << rule);
        self.policies.push((policy, bits.sum()));
    }

    pub fn decision(&mut self, allowed: bool) {
        *(if allowed {
            &mut self.allowed
        } else {
            &mut self.denied
        }) += 1;
    }
}

/// From 50 µs to 13 s.
fn latency() -> Histogram {
    Histogram::new(exponential_buckets(0.000_05, 2.0, 19))
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn new<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    add(registry, name, help, M::default())
}

impl Default for Metrics {
    fn default() -> Self {
        let mut owned = Registry::with_prefix("tallybox");
        let registry = &mut owned;
        let lookups: Family<Labels<1>, Counter> =
            new(registry, "lookups", "Reads of a value, by result");
        let decisions: Family<Labels<1>, Counter> = new(
            registry,
            "rate_limit_decisions",
            "Rate limit checks, by result",
        );
        Self {
            calls: new(
                registry,
                "calls",
                "Calls received; each Pipeline message counts as one",
            ),
            call_duration: add(
                registry,
                "call_duration_seconds",
                "Time to answer a call",
                Family::new_with_constructor(latency),
            ),
            errors: new(
                registry,
                "errors",
                "Failed calls, and failed operations inside calls",
            ),
            hits: lookups.get_or_create_owned(&[("result", "hit")]),
            misses: lookups.get_or_create_owned(&[("result", "miss")]),
            allowed: decisions.get_or_create_owned(&[("result", "allowed")]),
            denied: decisions.get_or_create_owned(&[("result", "denied")]),
            policy_decisions: new(
                registry,
                "policy_decisions",
                "Rate limit checks by policy, by what each of its rules said",
            ),
            redis_duration: add(
                registry,
                "redis_duration_seconds",
                "Time for one trip to Redis",
                latency(),
            ),
            redis_connections: new(registry, "redis_connections", "Open connections to Redis"),
            redis_retries: new(
                registry,
                "redis_retries",
                "Commands sent again after a redirect or a fault",
            ),
            backend_healthy: new(
                registry,
                "backend_healthy",
                "Whether a backend passes its checks",
            ),
            backend_active: new(registry, "backend_active", "Whether calls go to a backend"),
            backend_switches: new(
                registry,
                "backend_switches",
                "Changes of the active backend",
            ),
            connections: new(registry, "connections", "Open gRPC connections"),
            refused_connections: new(
                registry,
                "refused_connections",
                "Connections closed for being past max_connections",
            ),
            calls_in_flight: new(
                registry,
                "calls_in_flight",
                "Calls and streams that count toward max_calls",
            ),
            bytes_in_flight: new(
                registry,
                "bytes_in_flight",
                "Bytes that count toward max_bytes_in_flight",
            ),
            subscribers: new(registry, "subscribers", "Open Subscribe streams"),
            waiters: new(
                registry,
                "waiters",
                "Calls waiting for a Fill or for a lock",
            ),
            tasks: new(registry, "tasks", "Live asynchronous tasks"),
            reload_failures: new(
                registry,
                "reload_failures",
                "Changed files that could not be loaded",
            ),
            registry: owned,
        }
    }
}

impl Metrics {
    pub fn rpc(&self, rpc: &'static str) -> RpcMetrics {
        RpcMetrics {
            calls: self.calls.get_or_create_owned(&[("rpc", rpc)]),
            duration: self.call_duration.get_or_create_owned(&[("rpc", rpc)]),
        }
    }

    pub fn count_error(&self, rpc: &'static str, error: &Error) {
        let labels = [
            ("rpc", rpc),
            ("code", code_name(error.code())),
            ("reason", error.reason()),
        ];
        self.errors.get_or_create(&labels).inc();
    }

    pub fn count(&self, tally: Tally) {
        let Tally {
            hits,
            misses,
            allowed,
            denied,
            policies,
        } = tally;
        for (policy, denials) in policies {
            for (index, rule) in policy.rules.iter().enumerate() {
                let result = ["allowed", "denied"][(denials >> index & 1) as usize];
                let labels = [
                    ("namespace", policy.namespace.to_string()),
                    ("policy", policy.name.clone()),
                    ("rule", rule.name.clone()),
                    ("result", result.into()),
                ];
                self.policy_decisions.get_or_create(&labels).inc();
            }
        }
        for (counter, more) in [
            (&self.hits, hits),
            (&self.misses, misses),
            (&self.allowed, allowed),
            (&self.denied, denied),
        ] {
            if more > 0 {
                counter.inc_by(more);
            }
        }
    }

    pub fn set_backend(&self, name: &str, healthy: bool, active: bool) {
        let labels = [("backend", escape(name))];
        self.backend_healthy
            .get_or_create(&labels)
            .set(healthy.into());
        self.backend_active
            .get_or_create(&labels)
            .set(active.into());
    }

    pub fn connections(&self, worker: usize) -> Gauge {
        self.connections
            .get_or_create_owned(&[("worker", worker.to_string())])
    }

    /// The OpenMetrics text.
    pub fn render(&self) -> String {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).expect("writing to a String cannot fail");
        page
    }
}

/// The encoder writes label values as they are.
fn escape(label: &str) -> String {
    label
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n")
}

/// A status code as gRPC's specification spells it.
pub fn code_name(code: Code) -> &'static str {
    const NAMES: [&str; 17] = [
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    ];
    NAMES[code as usize]
}
