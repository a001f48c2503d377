//! Spans, as an OTLP receiver gets them. Most tests stop the server, which flushes them.

use opentelemetry_proto::tonic::{
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use tallybox::pb;

use crate::support::{requests::*, *};

/// A span of the caller's. All the bytes of its ids are the one given.
#[derive(Clone, Copy)]
struct Parent(u8);

impl Parent {
    fn header(self, sampled: bool) -> String {
        let byte = format!("{:02x}", self.0);
        format!(
            "00-{}-{}-0{}",
            byte.repeat(16),
            byte.repeat(8),
            u8::from(sampled)
        )
    }

    fn calling(self, deployment: &Deployment, sampled: bool) -> Client {
        deployment
            .client()
            .with_header("traceparent", &self.header(sampled))
    }

    /// The one server span below this parent, and the spans below that.
    #[track_caller]
    fn descendants(self, spans: &[Span]) -> (Span, Vec<Span>) {
        let below = |parent: &[u8]| -> Vec<Span> {
            let in_trace = spans.iter().filter(|span| span.trace_id == [self.0; 16]);
            in_trace
                .filter(|span| span.parent_span_id == parent)
                .cloned()
                .collect()
        };
        let [server] = below(&[self.0; 8])
            .try_into()
            .unwrap_or_else(|_| panic!("not one child in {spans:?}"));
        let trips = below(&server.span_id);
        (server, trips)
    }
}

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    let attribute = attributes.iter().find(|attribute| attribute.key == key)?;
    match attribute.value.as_ref()?.value.as_ref()? {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}

async fn traced(collector: &Collector, variables: &[(&str, &str)]) -> Deployment {
    let launch = collector.receive_from(Tallybox::launch());
    let launch = variables
        .iter()
        .fold(launch, |launch, (name, value)| launch.env(name, value));
    Deployment::on_shared_redis(launch).await
}

async fn flushed(deployment: &Deployment, collector: &Collector) -> Vec<Span> {
    assert!(deployment.server.stop().await.success());
    collector.spans()
}

#[tokio::test]
async fn a_trace_runs_from_the_caller_through_the_server_to_redis() {
    for collector in [Collector::grpc().await, Collector::http().await] {
        // Nothing is exported on schedule, so the spans also prove the flush at shutdown.
        let deployment = traced(&collector, &[("OTEL_BSP_SCHEDULE_DELAY", "3600000")]).await;

        Parent(1).calling(&deployment, true).ok(zcard("k")).await;

        let (server, trips) = Parent(1).descendants(&flushed(&deployment, &collector).await);
        assert_eq!(
            (&*server.name, server.kind()),
            ("tallybox.v1.CacheService/ZCard", SpanKind::Server)
        );
        assert_eq!(text(&server.attributes, "rpc.system.name"), Some("grpc"));
        assert_eq!(
            text(&server.attributes, "rpc.method"),
            Some("tallybox.v1.CacheService/ZCard")
        );
        assert_eq!(
            text(&server.attributes, "rpc.response.status_code"),
            Some("OK")
        );
        let [trip] = trips.try_into().unwrap();
        assert_eq!(trip.kind(), SpanKind::Client);
        assert_eq!(text(&trip.attributes, "db.system.name"), Some("redis"));
        assert_eq!(text(&trip.attributes, "db.operation.name"), Some("ZCARD"));
        assert_eq!(text(&trip.attributes, "server.address"), Some("127.0.0.1"));
    }
}

#[tokio::test]
async fn spans_are_exported_while_the_server_runs_under_its_service_name() {
    for (variables, name) in [
        (vec![], "tallybox"),
        (vec![("OTEL_SERVICE_NAME", "cache")], "cache"),
    ] {
        let collector = Collector::http().await;
        let deployment = traced(
            &collector,
            &[variables, vec![("OTEL_BSP_SCHEDULE_DELAY", "10")]].concat(),
        )
        .await;

        deployment.client().ok(get("k")).await;

        let export = eventually_some("spans arrive", async || collector.received().pop()).await;
        assert_eq!(
            text(&export.resource.unwrap().attributes, "service.name"),
            Some(name)
        );
    }
}

#[tokio::test]
async fn every_route_has_its_trips_to_redis_below_it() {
    let collector = Collector::grpc().await;
    let deployment = traced(&collector, &[]).await;

    for (id, route) in (1..).zip([Route::Unary, Route::Batch, Route::Transaction]) {
        Parent(id)
            .calling(&deployment, true)
            .through(route)
            .ok(get("k"))
            .await;
    }
    let scan = pb::ScanRequest::default();
    Parent(4)
        .calling(&deployment, true)
        .grpc()
        .scan(scan)
        .await
        .unwrap();

    let spans = flushed(&deployment, &collector).await;
    for (id, rpc) in (1..).zip(["/Get", "/Batch", "/Transaction", "/Scan"]) {
        let (server, trips) = Parent(id).descendants(&spans);
        assert!(
            server.name.ends_with(rpc) && !trips.is_empty(),
            "{server:?} {trips:?}"
        );
    }
}

#[tokio::test]
async fn each_pipeline_message_continues_its_own_trace() {
    let collector = Collector::grpc().await;
    let deployment = traced(&collector, &[]).await;
    let messages = [1, 2].map(|id| pb::PipelineRequest {
        id: id.into(),
        operations: operations![incr("k")],
        traceparent: Parent(id).header(true),
    });

    let mut grpc = deployment.client().grpc();
    let mut answers = grpc
        .pipeline(tokio_stream::iter(messages))
        .await
        .unwrap()
        .into_inner();
    while answers.message().await.unwrap().is_some() {}

    let spans = flushed(&deployment, &collector).await;
    for id in [1, 2] {
        let (server, trips) = Parent(id).descendants(&spans);
        assert!(
            server.name.ends_with("/Pipeline") && !trips.is_empty(),
            "{server:?} {trips:?}"
        );
    }
}

#[tokio::test]
async fn no_span_holds_a_key_a_value_or_a_password() {
    let collector = Collector::http().await;
    let backend = Backend::standalone(&["--requirepass", "private"]).await;
    let deployment = Deployment::start(backend, collector.receive_from(Tallybox::launch())).await;

    for route in Route::ALL {
        let client = deployment.client().through(route);
        client.ok(set("private", "private")).await;
        client.ok(get("private")).await;
        client.call(incr("private")).await.unwrap_err();
    }

    assert!(flushed(&deployment, &collector).await.len() >= 24);
    let exported = format!("{:?}", collector.received());
    assert!(!exported.contains("private"), "{exported}");
}

#[tokio::test]
async fn only_a_failure_of_the_server_marks_its_span_as_an_error() {
    let collector = Collector::grpc().await;
    let launch = collector.receive_from(Tallybox::launch().flag("--redis-timeout", "100ms"));
    let deployment = Deployment::start(Backend::standalone(&[]).await, launch).await;

    Parent(1)
        .calling(&deployment, true)
        .call(get(""))
        .await
        .unwrap_err();
    deployment.backend.nodes[0].kill().await;
    Parent(2)
        .calling(&deployment, true)
        .call(get("k"))
        .await
        .unwrap_err();

    let spans = flushed(&deployment, &collector).await;
    for (id, code, status) in [
        (1, "INVALID_ARGUMENT", StatusCode::Unset),
        (2, "UNAVAILABLE", StatusCode::Error),
    ] {
        let (server, _) = Parent(id).descendants(&spans);
        assert_eq!(
            text(&server.attributes, "rpc.response.status_code"),
            Some(code)
        );
        assert_eq!(server.status.unwrap_or_default().code(), status);
    }
}

#[tokio::test]
async fn the_standard_variables_decide_which_calls_are_traced() {
    const SAMPLER: &str = "OTEL_TRACES_SAMPLER";
    // For a sampled parent, an unsampled one, and none.
    let cases: [(&[_], _); 6] = [
        (&[], [true, false, true]),
        (&[(SAMPLER, "always_on")], [true, true, true]),
        (&[(SAMPLER, "always_off")], [false, false, false]),
        (
            &[
                (SAMPLER, "parentbased_traceidratio"),
                ("OTEL_TRACES_SAMPLER_ARG", "0"),
            ],
            [true, false, false],
        ),
        (&[("OTEL_SDK_DISABLED", "true")], [false, false, false]),
        (&[("OTEL_TRACES_EXPORTER", "none")], [false, false, false]),
    ];
    for (variables, expected) in cases {
        let collector = Collector::http().await;
        let deployment = traced(&collector, variables).await;

        Parent(1).calling(&deployment, true).ok(get("k")).await;
        Parent(2)
            .calling(&deployment, false)
            .ok(set("k", "v"))
            .await;
        deployment.client().ok(incr("n")).await;

        let spans = flushed(&deployment, &collector).await;
        let seen =
            ["/Get", "/Set", "/Incr"].map(|rpc| spans.iter().any(|span| span.name.ends_with(rpc)));
        assert_eq!(seen, expected, "{variables:?}");
        assert_eq!(
            spans.len(),
            2 * expected.iter().filter(|traced| **traced).count(),
            "{spans:?}"
        );
    }
}

#[tokio::test]
async fn a_malformed_traceparent_starts_a_new_trace() {
    let collector = Collector::http().await;
    let deployment = traced(&collector, &[]).await;

    deployment
        .client()
        .with_header("traceparent", "00-nonsense")
        .ok(get("k"))
        .await;

    let spans = flushed(&deployment, &collector).await;
    let server = spans
        .iter()
        .find(|span| span.kind() == SpanKind::Server)
        .unwrap();
    assert!(server.parent_span_id.is_empty());
}

#[tokio::test]
async fn a_collector_that_never_answers_harms_neither_calls_nor_the_exit() {
    let deaf = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let launch = Tallybox::launch()
        .env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://{}", deaf.local_addr().unwrap()),
        )
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "200");
    let deployment = Deployment::on_shared_redis(launch).await;

    assert_eq!(deployment.client().ok(incr("k")).await.value, 1);

    assert_eq!(deployment.server.stop().await.code(), Some(0));
}

#[tokio::test]
async fn a_value_that_is_not_understood_is_reported_and_ignored_by_check_and_start_alike() {
    let collector = Collector::http().await;
    let unknown = [
        "OTEL_PROPAGATORS",
        "OTEL_TRACES_EXPORTER",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL",
        "OTEL_EXPORTER_OTLP_TIMEOUT",
    ];
    let launch = (unknown.iter()).fold(
        collector.receive_from(Tallybox::launch()),
        |launch, name| launch.env(name, "b3"),
    );

    let (exit, checked) = launch.clone().arg("check").run().await;
    let deployment = Deployment::on_shared_redis(launch).await;
    deployment.client().ok(get("k")).await;
    deployment.server.stop().await;

    assert!(exit.success() && !collector.spans().is_empty(), "{checked}");
    for name in unknown {
        assert!(
            checked.contains(name) && deployment.server.log().contains(name),
            "{name}"
        );
    }
}
