//! The client span of a call, and the W3C trace context that carries it to the server.

use std::fmt;

use opentelemetry::{
    KeyValue, SpanId, TraceId,
    global::{self, BoxedSpan},
    trace::{Span, SpanBuilder, SpanContext, SpanKind, Status},
};
use tonic::Code;

use super::{Error, error::code_name};

/// One call, its retries included. It ends when dropped, so a cancelled call has a span too.
pub struct CallSpan(BoxedSpan);

impl CallSpan {
    pub fn start(path: &'static str) -> Self {
        let method = path.trim_start_matches('/');
        // Looked up each time, since a program may install its provider after making the client.
        let tracer = global::tracer("tallybox");
        let mut span = SpanBuilder::from_name(method)
            .with_kind(SpanKind::Client)
            .start(&tracer);
        if span.is_recording() {
            span.set_attribute(KeyValue::new("rpc.system.name", "grpc"));
            span.set_attribute(KeyValue::new("rpc.method", method));
        }
        Self(span)
    }

    pub fn context(&self) -> &SpanContext {
        self.0.span_context()
    }

    pub fn finish(mut self, error: Option<&Error>) {
        if !self.0.is_recording() {
            return;
        }
        let code = code_name(error.map_or(Code::Ok, Error::code));
        self.0
            .set_attribute(KeyValue::new("rpc.response.status_code", code));
        if let Some(error) = error {
            // The name alone, because a message may quote a key.
            self.0
                .set_attribute(KeyValue::new("error.type", error.name()));
            self.0.set_status(Status::error(error.name()));
        }
    }
}

/// What a `traceparent` header says.
#[derive(Clone, Copy, PartialEq)]
pub struct TraceParent {
    trace: TraceId,
    span: SpanId,
    sampled: bool,
}

impl TraceParent {
    pub fn of(context: &SpanContext) -> Option<Self> {
        context.is_valid().then(|| Self {
            trace: context.trace_id(),
            span: context.span_id(),
            sampled: context.is_sampled(),
        })
    }

    /// Whether one parent can stand for both calls. Of an unsampled one, only that decision counts.
    pub fn interchangeable(one: Option<Self>, other: Option<Self>) -> bool {
        match (one, other) {
            (Some(one), Some(other)) if !one.sampled => !other.sampled,
            _ => one == other,
        }
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "00-{}-{}-{:02x}",
            self.trace,
            self.span,
            u8::from(self.sampled)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parent(span: u64, sampled: bool) -> Option<TraceParent> {
        Some(TraceParent {
            trace: 0xab.into(),
            span: span.into(),
            sampled,
        })
    }

    #[test]
    fn a_parent_is_written_as_w3c_prescribes() {
        assert_eq!(
            parent(0xcd, true).unwrap().to_string(),
            "00-000000000000000000000000000000ab-00000000000000cd-01"
        );
    }

    #[test]
    fn a_sampled_call_shares_its_parent_with_no_other() {
        for other in [None, parent(2, true), parent(2, false)] {
            assert!(!TraceParent::interchangeable(parent(1, true), other));
            assert!(!TraceParent::interchangeable(other, parent(1, true)));
        }
        assert!(TraceParent::interchangeable(
            parent(1, false),
            parent(2, false)
        ));
        assert!(TraceParent::interchangeable(None, None));
    }
}
