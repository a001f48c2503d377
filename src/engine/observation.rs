//! What is recorded of each call: its metrics, its span and its log line.

use opentelemetry::{TraceId, trace::SpanContext};
use tokio::time::Instant;
use tonic::Code;
use tracing::Level;

use super::Engine;
use crate::{
    error::Error,
    telemetry::{
        metrics::{Metrics, RpcMetrics},
        traces::{CallSpan, Parent},
    },
};

pub struct Rpc {
    /// As in `tallybox.v1.CacheService/Get`.
    pub method: &'static str,
    /// As in `Get`.
    pub name: &'static str,
    metrics: RpcMetrics,
}

impl Rpc {
    pub fn new(method: &'static str, metrics: &Metrics) -> Self {
        let name = method.rsplit_once('/').map_or(method, |(_, name)| name);
        Self {
            method,
            name,
            metrics: metrics.rpc(name),
        }
    }
}

pub struct Observation {
    pub started: Instant,
    span: Option<CallSpan>,
}

impl Observation {
    pub fn start(engine: &Engine, rpc: &Rpc, parent: Parent<'_>) -> Self {
        rpc.metrics.calls.inc();
        let span = engine
            .traces
            .as_ref()
            .and_then(|traces| traces.call(rpc.method, parent));
        Self {
            started: Instant::now(),
            span,
        }
    }

    pub fn span(&self) -> Option<&SpanContext> {
        self.span.as_ref().map(CallSpan::context)
    }

    pub fn finish(self, engine: &Engine, rpc: &Rpc, parent: Parent<'_>, error: Option<&Error>) {
        let elapsed = self.started.elapsed();
        rpc.metrics.duration.observe(elapsed.as_secs_f64());

        let trace_id = || {
            self.span()
                .map(SpanContext::trace_id)
                .or_else(|| parent.trace_id())
        };
        match error {
            Some(error) => engine.note_failure(rpc.name, error, trace_id),
            None => tracing::debug!(
                rpc = rpc.name,
                ?elapsed,
                trace_id = trace_id().map(display),
                "call answered"
            ),
        }
        if let Some(span) = self.span {
            span.finish(error);
        }
    }
}

impl Engine {
    /// Counts and logs a call or an operation that failed.
    pub(super) fn note_failure(
        &self,
        rpc: &'static str,
        error: &Error,
        trace_id: impl FnOnce() -> Option<TraceId>,
    ) {
        self.metrics.count_error(rpc, error);
        // A caller's mistakes are the caller's to log; the rest is the operator's business.
        let concerns_operator = matches!(error.code(), Code::Unavailable | Code::Unknown)
            || matches!(error, Error::RedisOutOfMemory | Error::RedisRefused(_));
        let reason = error.reason();
        if concerns_operator && *error != Error::ShuttingDown && self.warnings.allows() {
            tracing::warn!(
                rpc,
                reason,
                error = error.to_string(),
                trace_id = trace_id().map(display),
                "call failed"
            );
        } else if tracing::enabled!(Level::DEBUG) {
            tracing::debug!(
                rpc,
                reason,
                error = error.to_string(),
                trace_id = trace_id().map(display),
                "call failed"
            );
        }
    }
}
