//! A caller's trace runs through a client span to the server and Redis.

use std::{
    sync::{LazyLock, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use opentelemetry::{
    Context, KeyValue, TraceFlags, TraceId,
    context::FutureExt,
    global,
    trace::{SpanContext, SpanKind, Status, TraceContextExt},
};
use opentelemetry_proto::tonic::trace::v1::span;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{Sampler, SdkTracerProvider, Span, SpanData, SpanProcessor},
};

use super::{PIPELINING, builder, connect};
use crate::support::{Collector, Deployment, Tallybox};

/// The client spans of this process. Only calls below a sampled parent have one.
static SPANS: LazyLock<Mutex<Vec<SpanData>>> = LazyLock::new(|| {
    let sampler = Sampler::ParentBased(Box::new(Sampler::AlwaysOff));
    let provider = SdkTracerProvider::builder().with_sampler(sampler);
    global::set_tracer_provider(provider.with_span_processor(Recorder).build());
    Mutex::default()
});

#[derive(Debug)]
struct Recorder;

impl SpanProcessor for Recorder {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        SPANS.lock().unwrap().push(span);
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

/// A span of the caller's, in a trace of its own.
fn new_trace(sampled: bool) -> Context {
    LazyLock::force(&SPANS);
    let (trace, flags) = (
        rand::random::<u128>().into(),
        TraceFlags::default().with_sampled(sampled),
    );
    let span = SpanContext::new(trace, 1.into(), flags, true, Default::default());
    Context::new().with_remote_span_context(span)
}

fn trace_id(context: &Context) -> TraceId {
    context.span().span_context().trace_id()
}

fn client_span(context: &Context) -> SpanData {
    let spans = SPANS.lock().unwrap().clone().into_iter();
    let in_trace: Vec<_> = spans
        .filter(|span| span.span_context.trace_id() == trace_id(context))
        .collect();
    let [span] = in_trace.try_into().expect("one client span");
    span
}

#[tokio::test]
async fn each_of_many_concurrent_traces_reaches_redis_through_its_own_client_span() {
    for pipelining in PIPELINING {
        let collector = Collector::grpc().await;
        let deployment =
            Deployment::on_shared_redis(collector.receive_from(Tallybox::launch())).await;
        let client = builder(&deployment)
            .pipelining(pipelining)
            .connect()
            .await
            .unwrap();
        let traces = [true, true, false, false, true].map(new_trace);

        let call = |trace: &Context| client.get("k").into_future().with_context(trace.clone());
        assert!(
            join_all(traces.iter().map(call))
                .await
                .iter()
                .all(Result::is_ok)
        );
        drop(client);
        deployment.server.stop().await;

        let exported = collector.spans();
        let child_of = |parent: &[u8]| exported.iter().find(|span| span.parent_span_id == parent);
        let sampled = [&traces[0], &traces[1], &traces[4]];
        for trace in sampled {
            let span = client_span(trace);
            assert_eq!(
                (&*span.name, span.span_kind),
                ("tallybox.v1.CacheService/Get", SpanKind::Client)
            );
            assert_eq!(span.parent_span_id, 1.into());
            let server = child_of(&span.span_context.span_id().to_bytes()).expect("a server span");
            let redis = child_of(&server.span_id).expect("a Redis span");
            assert_eq!(redis.trace_id, trace_id(trace).to_bytes());
        }
        let mut trips = exported
            .iter()
            .filter(|span| span.kind() == span::SpanKind::Client);
        let is_sampled = |id: &[u8]| sampled.iter().any(|trace| trace_id(trace).to_bytes() == id);
        assert!(trips.all(|trip| is_sampled(&trip.trace_id)), "{exported:?}");
    }
}

#[tokio::test]
async fn a_failed_call_marks_its_span_with_the_reason() {
    let deployment = Deployment::standalone().await;
    let (client, trace) = (connect(&deployment).await, new_trace(true));

    client
        .get("")
        .into_future()
        .with_context(trace.clone())
        .await
        .unwrap_err();

    let span = client_span(&trace);
    assert_eq!(span.status, Status::error("INVALID_FIELD"));
    assert!(span.attributes.contains(&KeyValue::new(
        "rpc.response.status_code",
        "INVALID_ARGUMENT"
    )));
}
