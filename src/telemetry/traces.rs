//! Spans: one per call, and below it one per round trip to Redis. None carries a key or a value.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use opentelemetry::{
    Context, KeyValue, TraceId,
    propagation::{Extractor, TextMapPropagator},
    trace::{
        Span as _, SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt, TracerProvider,
    },
};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{self as sdk, Sampler, SamplingDecision, SdkTracer, SdkTracerProvider, ShouldSample},
};
use tonic::Code;

use super::{metrics::code_name, otlp};
use crate::error::Error;

/// The SDK's 2,048 spans are a few milliseconds of this server's work.
const QUEUED_SPANS: usize = 16_384;

/// The W3C trace context that a caller sent.
#[derive(Clone, Copy, Default)]
pub struct Parent<'a> {
    pub traceparent: Option<&'a str>,
    pub tracestate: Option<&'a str>,
    /// A span of this server's that stands in when there is no `traceparent`.
    pub enclosing: Option<&'a SpanContext>,
}

impl Parent<'_> {
    fn context(&self) -> Context {
        TraceContextPropagator::new().extract_with_context(&Context::new(), self)
    }

    pub fn trace_id(&self) -> Option<TraceId> {
        let id = TraceId::from_hex(self.traceparent?.split('-').nth(1)?).ok()?;
        (id != TraceId::INVALID).then_some(id)
    }
}

impl Extractor for Parent<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        match name {
            "traceparent" => self.traceparent,
            "tracestate" => self.tracestate,
            _ => None,
        }
    }

    fn keys(&self) -> Vec<&str> {
        vec!["traceparent", "tracestate"]
    }
}

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    /// Asked before a span is built, because even a span that the SDK drops has a cost.
    sampler: Box<dyn ShouldSample>,
    follows_callers: bool,
}

impl Traces {
    /// `None` unless the `OTEL_*` variables ask for tracing.
    pub fn from_env() -> Result<Option<Self>> {
        let Some(exporter) = otlp::exporter()? else {
            return Ok(None);
        };
        let propagators = otlp::choices("OTEL_PROPAGATORS", &["tracecontext", "baggage", "none"]);
        let follows_callers = propagators.is_empty() || propagators.contains(&"tracecontext");

        let mut batches = sdk::BatchConfigBuilder::default();
        if otlp::variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
            batches = batches.with_max_queue_size(QUEUED_SPANS);
        }
        let provider = SdkTracerProvider::builder()
            .with_span_processor(
                sdk::BatchSpanProcessor::builder(exporter)
                    .with_batch_config(batches.build())
                    .build(),
            )
            .with_sampler(Sampler::AlwaysOn)
            .with_resource(resource())
            .build();
        let tracer = provider.tracer(env!("CARGO_PKG_NAME"));
        Ok(Some(Self {
            provider,
            tracer,
            sampler: sdk::Config::default().sampler,
            follows_callers,
        }))
    }

    /// Starts the span of a call to `method` (`package.Service/Method`), if it is sampled.
    pub fn call(&self, method: &'static str, parent: Parent<'_>) -> Option<CallSpan> {
        let context = match parent.enclosing {
            _ if self.follows_callers && parent.traceparent.is_some() => parent.context(),
            Some(enclosing) => Context::new().with_remote_span_context(enclosing.clone()),
            None => Context::new(),
        };
        let trace_id = match context.span().span_context().trace_id() {
            TraceId::INVALID => TraceId::from(rand::random::<u128>()),
            inherited => inherited,
        };
        let sampling = self.sampler.should_sample(
            Some(&context),
            trace_id,
            method,
            &SpanKind::Server,
            &[],
            &[],
        );
        if sampling.decision != SamplingDecision::RecordAndSample {
            return None;
        }
        let mut attributes = Vec::with_capacity(4);
        attributes.extend([
            KeyValue::new("rpc.system.name", "grpc"),
            KeyValue::new("rpc.method", method),
        ]);
        let mut builder = SpanBuilder::from_name(method).with_kind(SpanKind::Server);
        builder.attributes = Some(attributes);
        Some(CallSpan(Box::new(
            builder.start_with_context(&self.tracer, &context),
        )))
    }

    /// Records a finished round trip to Redis below a call's span.
    pub fn redis(&self, parent: &SpanContext, trip: RedisSpan<'_>) {
        let mut attributes = Vec::with_capacity(6);
        attributes.extend([
            KeyValue::new("db.system.name", "redis"),
            KeyValue::new("db.operation.name", trip.operation),
        ]);
        attributes.extend_from_slice(trip.server);
        if trip.commands > 1 {
            attributes.push(KeyValue::new(
                "db.operation.batch.size",
                trip.commands as i64,
            ));
        }
        let mut builder = SpanBuilder::from_name(trip.operation)
            .with_kind(SpanKind::Client)
            .with_start_time(trip.started);
        builder.attributes = Some(attributes);
        let parent = Context::new().with_remote_span_context(parent.clone());
        let mut span = builder.start_with_context(&self.tracer, &parent);
        if let Some(failure) = trip.failure {
            span.set_attribute(KeyValue::new("error.type", failure.to_owned()));
            span.set_status(Status::error(""));
        }
    }

    /// Exports what is queued. This blocks, and the gRPC exporter's runtime must keep running.
    pub fn flush(&self) {
        if let Err(error) = self.provider.shutdown_with_timeout(Duration::from_secs(5)) {
            tracing::warn!(%error, "could not export the last spans");
        }
    }
}

pub struct RedisSpan<'a> {
    pub operation: &'static str,
    pub commands: usize,
    /// `server.address` and `server.port`.
    pub server: &'a [KeyValue],
    pub started: SystemTime,
    pub failure: Option<&'a str>,
}

/// Ends when dropped.
pub struct CallSpan(Box<sdk::Span>);

impl CallSpan {
    pub fn context(&self) -> &SpanContext {
        self.0.span_context()
    }

    pub fn finish(mut self, error: Option<&Error>) {
        let code = error.map_or(Code::Ok, Error::code);
        self.0
            .set_attribute(KeyValue::new("rpc.response.status_code", code_name(code)));
        // By OpenTelemetry's conventions, a caller's mistake is no error of the server's span.
        if let (Some(error), Code::Unknown | Code::DeadlineExceeded | Code::Unavailable) =
            (error, code)
        {
            self.0
                .set_attribute(KeyValue::new("error.type", code_name(code)));
            self.0.set_status(Status::error(error.reason()));
        }
    }
}

fn resource() -> Resource {
    let named = otlp::variable("OTEL_SERVICE_NAME").is_some()
        || otlp::variable("OTEL_RESOURCE_ATTRIBUTES")
            .is_some_and(|list| list.contains("service.name="));
    let builder = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if named {
        builder
    } else {
        builder.with_service_name(env!("CARGO_PKG_NAME"))
    }
    .build()
}
