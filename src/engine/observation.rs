//! What is recorded of each call, however it ends: its metrics, its span and its log line.

use std::sync::Arc;

use opentelemetry::{TraceId, trace::SpanContext};
use tokio::time::Instant;
use tonic::Code;
use tracing::Level;

use super::{Engine, tenants::Tenant};
use crate::{
    error::Error,
    telemetry::traces::{CallSpan, Parent},
};

#[derive(Clone, Copy)]
pub struct Rpc {
    /// As in `tallybox.v1.CacheService/Get`.
    pub method: &'static str,
    /// As in `Get`.
    pub name: &'static str,
    /// Counts from zero.
    pub number: usize,
}

impl Rpc {
    pub fn new(method: &'static str, number: usize) -> Self {
        let name = method.rsplit_once('/').map_or(method, |(_, name)| name);
        Self {
            method,
            name,
            number,
        }
    }
}

/// Dropping it unfinished records a call that its caller gave up.
pub struct Observation<'a> {
    engine: &'a Engine,
    pub rpc: Rpc,
    pub started: Instant,
    /// Absent until the caller is known.
    tenant: Option<Arc<Tenant>>,
    deadline: Option<Instant>,
    span: Option<CallSpan>,
    trace_id: Option<TraceId>,
    is_recorded: bool,
}

impl<'a> Observation<'a> {
    pub fn start(engine: &'a Engine, rpc: Rpc, parent: Parent<'_>, started: Instant) -> Self {
        let traces = engine.traces.as_ref();
        let span = traces.and_then(|traces| traces.call(rpc.method, parent));
        let trace_id = span.as_ref().map(|span| span.context().trace_id());
        Self {
            engine,
            rpc,
            started,
            tenant: None,
            deadline: None,
            trace_id: trace_id.or_else(|| parent.trace_id()),
            span,
            is_recorded: false,
        }
    }

    /// Says whose call it is.
    pub(super) fn attribute(&mut self, tenant: Arc<Tenant>, deadline: Option<Instant>) {
        tenant.rpc(self.rpc, self.engine).metrics.calls.inc();
        (self.tenant, self.deadline) = (Some(tenant), deadline);
    }

    pub fn span(&self) -> Option<&SpanContext> {
        self.span.as_ref().map(CallSpan::context)
    }

    pub fn finish(mut self, error: Option<&Error>) {
        self.record(error);
    }

    fn record(&mut self, error: Option<&Error>) {
        self.is_recorded = true;
        let (engine, rpc, elapsed) = (self.engine, self.rpc, self.started.elapsed());
        let tenant = self.tenant.as_ref().unwrap_or(&engine.tenants.unknown);
        let metrics = &tenant.rpc(rpc, engine).metrics;
        if self.tenant.is_none() {
            metrics.calls.inc();
        }
        metrics.duration.observe(elapsed.as_secs_f64());

        match error {
            Some(error) => engine.note_failure(tenant, rpc.name, error, self.trace_id),
            None => tracing::debug!(
                rpc = rpc.name,
                ?elapsed,
                trace_id = self.trace_id.map(display),
                "call answered"
            ),
        }
        if let Some(span) = self.span.take() {
            span.finish(error);
        }
    }
}

impl Drop for Observation<'_> {
    fn drop(&mut self) {
        if self.is_recorded {
            return;
        }
        // A caller's timer started before the server's, and so runs out a little sooner.
        let is_late =
            |deadline: Instant| self.started.elapsed() * 10 >= (deadline - self.started) * 9;
        self.record(Some(match self.deadline.is_some_and(is_late) {
            true => &Error::DeadlineExceeded,
            false => &Error::Cancelled,
        }));
    }
}

impl Engine {
    /// Counts and logs a call or an operation that failed.
    pub(super) fn note_failure(
        &self,
        tenant: &Tenant,
        rpc: &'static str,
        error: &Error,
        trace_id: Option<TraceId>,
    ) {
        self.metrics.count_error(&tenant.metrics, rpc, error);
        // A caller's mistakes are the caller's to log; the rest is the operator's business.
        let concerns_operator = matches!(error.code(), Code::Unavailable | Code::Unknown)
            || matches!(error, Error::RedisOutOfMemory | Error::RedisRefused(_));
        let (client, reason, trace_id) = (
            tenant.metrics.client,
            error.reason(),
            trace_id.map(tracing::field::display),
        );
        if concerns_operator && *error != Error::ShuttingDown && self.warnings.allows() {
            tracing::warn!(
                rpc,
                client,
                reason,
                error = error.to_string(),
                trace_id,
                "call failed"
            );
        } else if tracing::enabled!(Level::DEBUG) {
            tracing::debug!(
                rpc,
                client,
                reason,
                error = error.to_string(),
                trace_id,
                "call failed"
            );
        }
    }
}
