//! How many round trips to Redis a call takes, by the spans that it leaves.

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use tallybox::pb;

use crate::support::{requests::*, *};

const KIB: usize = 1024;

struct Traced {
    deployment: Deployment,
    collector: Collector,
}

impl Traced {
    async fn start(topology: Topology) -> Self {
        let collector = Collector::grpc().await;
        let launch = (collector.receive_from(Tallybox::launch()))
            .env("OTEL_TRACES_SAMPLER", "parentbased_always_off");
        let deployment = Deployment::start(Backend::shared(topology).await, launch).await;
        Self {
            deployment,
            collector,
        }
    }

    fn client(&self) -> Client {
        self.deployment.client().through(Route::Batch)
    }

    /// Runs a batch, all of which must succeed.
    async fn round_trips(&self, operations: Vec<pb::Operation>) -> usize {
        let trace: u128 = rand::random();
        let parent = format!("00-{trace:032x}-0000000000000001-01");
        let client = self.client().with_header("traceparent", &parent);
        for outcome in client.outcomes(operations).await {
            outcome.unwrap();
        }

        let count = |kind| {
            let spans = self.collector.spans().into_iter();
            (spans.filter(|it| it.trace_id == trace.to_be_bytes() && it.kind() == kind)).count()
        };
        eventually("the call's span comes", async || {
            count(SpanKind::Server) == 1
        })
        .await;
        count(SpanKind::Client)
    }
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

fn reads(keys: &[String]) -> Vec<pb::Operation> {
    operations![mget(&Vec::from_iter(keys.iter().map(String::as_str)))]
}

#[tokio::test]
async fn hits_and_misses_take_one_whatever_was_read_before() {
    let traced = Traced::start(Topology::Standalone).await;
    let (client, keys) = (traced.client(), numbered(1000));
    let writes = keys.iter().step_by(2).map(|key| set(key, "v").operation());
    client.run_all(writes.collect()).await.unwrap();
    client.ok(set("large", &"v".repeat(3 * KIB * KIB))).await;

    assert_eq!(traced.round_trips(operations![get("large")]).await, 1);
    assert_eq!(traced.round_trips(reads(&keys)).await, 1);
}

#[tokio::test]
async fn a_large_or_empty_value_among_small_ones_takes_one_more() {
    let traced = Traced::start(Topology::Standalone).await;
    let (client, keys) = (traced.client(), numbered(1000));
    client.ok(set("7", &"v".repeat(KIB * KIB))).await;
    client.ok(set("8", "")).await;

    assert_eq!(traced.round_trips(reads(&keys)).await, 2);
    let read = client.ok(mget(&["4", "5", "6", "7", "8", "9"])).await;
    let found = read.results.iter().map(|result| result.found);
    assert!(found.eq([false, false, false, true, true, false]));
}

#[tokio::test]
async fn many_operations_on_one_key_take_a_few() {
    for topology in [Topology::Standalone, Topology::Cluster] {
        let traced = Traced::start(topology).await;
        let pairs = numbered(100).into_iter();
        let pairs = pairs.flat_map(|value| operations![get("k"), set("k", &value)]);
        let leases = numbered(200).into_iter();
        let leases = leases.map(|field| get_or_lease("h").with_field(&field).operation());

        // One may go to loading a script.
        assert!(traced.round_trips(pairs.collect()).await <= 2);
        assert!(traced.round_trips(leases.collect()).await <= 2);
        let renewals = vec![get_ex("k", HOUR).operation(); 10_000];
        assert!(traced.round_trips(renewals).await <= 7);
    }
}

#[tokio::test]
async fn reads_between_writes_see_each_value_whatever_its_size() {
    let deployment = Deployment::standalone().await;
    let values = [1, 900 * KIB, 0, 200 * KIB, 5].map(|size| "v".repeat(size));

    for route in [Route::Batch, Route::Pipeline] {
        let steps = values
            .iter()
            .flat_map(|it| operations![set("k", it), get("k")]);
        let outcomes = deployment
            .client()
            .through(route)
            .outcomes(steps.collect())
            .await;

        let sizes = outcomes
            .into_iter()
            .filter_map(|outcome| match outcome.unwrap() {
                pb::operation_result::Response::Get(read) => match read.data {
                    Some(pb::get_response::Data::Value(value)) => Some(value.len()),
                    Some(pb::get_response::Data::Text(text)) => Some(text.len()),
                    None => None,
                },
                _ => None,
            });
        assert!(sizes.eq(values.iter().map(String::len)), "{route:?}");
    }
}

#[tokio::test]
async fn a_pipeline_sends_later_messages_before_the_first_is_answered() {
    let redis = Redis::start(&[]).await;
    let proxy = Proxy::to(redis.address()).await;
    let launch = Tallybox::launch().flag("--health-interval", "1h");
    let url = format!("redis://{}", proxy.address());
    let server = launch.flag("--redis-url", url).start().await;
    let mut pipeline = Pipeline::open(&server.client()).await;
    pipeline.send(operations![zcard("first")]);
    pipeline.next().await.unwrap();

    proxy.hold_replies();
    for sent in 2..=4 {
        pipeline.send(operations![zcard("k")]);
        eventually("Redis gets it", async || {
            redis.calls_of("zcard").await == sent
        })
        .await;
    }
    proxy.release_replies();

    for _ in 2..=4 {
        pipeline.next().await.unwrap();
    }
}

#[tokio::test]
async fn a_prefix_that_matches_little_is_looked_for_in_long_steps() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let redis = &deployment.backend.nodes[0];
    let fill = "for i = 1, 100000 do redis.call('SET', ARGV[1] .. i, '') end";
    redis
        .run::<()>(("EVAL", fill, 0, deployment.stored("other:")))
        .await;
    deployment.client().ok(set("wanted", "v")).await;

    let removed = deployment
        .client()
        .grpc()
        .remove_prefix(remove_prefix("want"))
        .await;

    assert_eq!(removed.unwrap().into_inner().deleted, 1);
    assert!(redis.calls_of("scan").await <= 30);
}
