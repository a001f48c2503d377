//! The limits on keys, values, lists and replies.

use std::fmt::Debug;

use bytes::Bytes;
use tallybox::pb::{self, Algorithm, operation_result::Response};
use tonic::{Code, Status};

use crate::support::{requests::*, *};

through_every_route!(
    a_key_may_have_8_kib,
    a_field_member_subkey_or_id_may_have_8_kib,
    a_read_past_the_reply_limit_is_refused,
);
on_every_topology!(reads_that_do_not_fit_fail_one_by_one_and_writes_keep_their_results);

const KIB: usize = 1024;
const MAX_VALUE: usize = 4080 * KIB;

fn filler(size: usize) -> Bytes {
    vec![b'x'; size].into()
}

#[track_caller]
fn assert_too_large<T: Debug>(result: Result<T, Status>) {
    assert_fails(
        result,
        Code::ResourceExhausted,
        "REPLY_TOO_LARGE",
        "max_reply_size",
    );
}

async fn with_64_kib_replies(deployment: &Deployment) -> Deployment {
    let small = |launch: Launch| {
        launch
            .flag("--max-reply-size", "64KiB")
            .flag("--max-value-size", "48KiB")
    };
    deployment.replica_with(small).await
}

async fn a_key_may_have_8_kib(deployment: Deployment) {
    let client = deployment.client();
    let (longest, too_long) = ("k".repeat(8 * KIB), "k".repeat(8 * KIB + 1));

    for operation in catalog::all(&longest) {
        client.run(operation).await.unwrap();
    }
    for operation in catalog::all(&too_long) {
        assert_past_limit(client.run(operation).await, "max_key_size");
    }
    assert_past_limit(client.grpc().scan(scan(&too_long)).await, "max_key_size");
    assert_past_limit(
        client.grpc().remove_prefix(remove_prefix(&too_long)).await,
        "max_key_size",
    );
    assert_past_limit(
        client.grpc().subscribe(subscribe(&[&too_long], &[])).await,
        "max_key_size",
    );
    assert_past_limit(
        client.grpc().subscribe(subscribe(&[], &[&too_long])).await,
        "max_key_size",
    );
}

async fn a_field_member_subkey_or_id_may_have_8_kib(deployment: Deployment) {
    let client = deployment.client();
    let naming = |name: &str| {
        let hourly = rule(Algorithm::FixedWindow, 5, HOUR);
        operations![
            hset("h", &[(name, "v")]),
            hget("h", name),
            hdel("h", &[name]),
            get_or_lease("h").with_field(name),
            fill("h", "lapsed", "v").with_field(name),
            release_lease("h", "lapsed").with_field(name),
            zadd("z", &[(name, 1.0)]),
            zincr("z", name),
            zrank("z", name),
            zrem("z", &[name]),
            rate_limit("k", &[&hourly.clone().with_subkey(name)]),
            reset_rate_limit("k").with_subkey(name),
            incr("a").with_id(name),
            incr_window("b", HOUR).with_id(name),
            zincr("c", "m").with_id(name),
            rate_limit("d", &[&hourly]).with_id(name),
        ]
    };

    for operation in naming(&"n".repeat(8 * KIB)) {
        client.run(operation).await.unwrap();
    }
    // The limit counts bytes, and this has fewer characters.
    for operation in naming(&"é".repeat(4 * KIB + 1)) {
        assert_past_limit(client.run(operation).await, "max_key_size");
    }
}

#[tokio::test]
async fn a_default_client_reads_back_the_largest_value() {
    let deployment = Deployment::standalone().await;
    let (key, value) = ("k".repeat(8 * KIB), filler(MAX_VALUE));
    let mut subscriber = Subscriber::new(&deployment.client(), subscribe(&[&key], &[])).await;

    for route in Route::ALL {
        let client = deployment.client().through(route);
        client.ok(set(&key, "").with_value(value.clone())).await;
        assert!(client.ok(get(&key)).await.found);
        assert!(client.ok(mget(&[&key])).await.results[0].found);
        assert!(client.ok(get_ex(&key, HOUR)).await.value == value);
        assert!(client.ok(get_or_lease(&key)).await.value == value);
        assert!(client.ok(get_del(&key)).await.value == value);

        let fields = [(key.clone(), value.clone())].into();
        client
            .ok(pb::HSetRequest {
                fields,
                ..hset("h", &[])
            })
            .await;
        assert!(client.ok(hget("h", &key)).await.value == value);
        assert!(client.ok(hget_all("h")).await.fields[&key] == value);
        client.ok(del(&["h"])).await;
    }
    deployment
        .client()
        .ok(publish(&key, "").with_value(value.clone()))
        .await;
    assert!(subscriber.next().await == message(&key, str::from_utf8(&value).unwrap()));
}

#[tokio::test]
async fn a_larger_value_is_refused() {
    let deployment = Deployment::standalone().await;
    let value = filler(MAX_VALUE + 1);

    for route in Route::ALL {
        for write in operations![
            set("k", str::from_utf8(&value).unwrap()),
            set_nx("k", "").with_value(value.clone()),
            set_xx("k", "").with_value(value.clone()),
            fill("k", "lease", "").with_value(value.clone()),
            publish("k", "").with_value(value.clone()),
            pb::HSetRequest {
                fields: [("f".into(), value.clone())].into(),
                ..hset("k", &[])
            },
        ] {
            assert_past_limit(
                deployment.client().through(route).run(write).await,
                "max_value_size",
            );
        }
    }
    assert!(!deployment.holds("k").await);
}

#[tokio::test]
async fn a_request_past_the_message_size_is_out_of_range() {
    let deployment = Deployment::standalone().await;

    for route in Route::ALL {
        let huge = set("k", "").with_value(filler(8 * KIB * KIB));
        let result = deployment.client().through(route).call(huge).await;
        assert_fails(
            result,
            Code::OutOfRange,
            "REQUEST_TOO_LARGE",
            "max_request_size",
        );
    }
}

#[tokio::test]
async fn a_list_may_have_max_items() {
    let deployment = Deployment::standalone().await;
    let deployment = deployment
        .replica_with(|launch| launch.flag("--max-items", "3"))
        .await;
    let listing = |names: &[&str]| {
        operations![
            mget(names),
            del(names),
            zadd("z", &Vec::from_iter(names.iter().map(|&name| (name, 1.0)))),
            zrem("z", names),
            hset("h", &Vec::from_iter(names.iter().map(|&name| (name, "v")))),
            hdel("h", names),
        ]
    };

    for route in Route::ALL {
        let client = deployment.client().through(route);
        for operation in listing(&["a", "b", "c"]) {
            client.run(operation).await.unwrap();
        }
        for operation in listing(&["a", "b", "c", "d"]) {
            assert_past_limit(client.run(operation).await, "max_items");
        }
    }
    let mut grpc = deployment.client().grpc();
    assert_past_limit(
        grpc.subscribe(subscribe(&["a", "b", "c", "d"], &[])).await,
        "max_items",
    );
    assert_past_limit(
        grpc.scan(pb::ScanRequest {
            page_size: 4,
            ..scan("")
        })
        .await,
        "max_items",
    );
}

#[tokio::test]
async fn a_batch_may_name_four_times_max_items_keys() {
    let deployment = Deployment::standalone().await;
    let strict = deployment
        .replica_with(|launch| launch.flag("--max-items", "5"))
        .await;
    let client = strict.client().through(Route::Batch);
    let reads = |times| vec![mget(&["k"; 5]).operation(); times];

    assert_eq!(client.run_all(reads(4)).await.unwrap().len(), 4);
    assert_past_limit(client.run_all(reads(5)).await, "max_items");
}

async fn a_read_past_the_reply_limit_is_refused(deployment: Deployment) {
    let (roomy, small) = (deployment.client(), with_64_kib_replies(&deployment).await);
    let large = "x".repeat(65 * KIB);
    let names = Vec::from_iter((0..70).map(|number| format!("{number:01000}")));
    roomy.ok(set("large", &large)).await;
    roomy.ok(set("half", &large[..40 * KIB])).await;
    roomy.ok(hset("h", &[("f", &large)])).await;
    roomy
        .ok(zadd(
            "z",
            &Vec::from_iter(names.iter().map(|name| (&**name, 1.0))),
        ))
        .await;
    let client = small.client();

    for read in operations![
        get("large"),
        get_ex("large", HOUR),
        get_del("large"),
        get_or_lease("large"),
        mget(&["half", "half"]),
        hget("h", "f"),
        hget_all("h"),
        zrange("z", 0, None),
        zrange_by_score("z", "", ""),
    ] {
        assert_too_large(client.run(read).await);
    }

    assert_eq!(
        deployment.ttl_at("large").await,
        None,
        "neither removed nor renewed"
    );
    assert_eq!(client.ok(zrange("z", 0, Some(49))).await.members.len(), 50);
}

async fn reads_that_do_not_fit_fail_one_by_one_and_writes_keep_their_results(
    deployment: Deployment,
) {
    let small = with_64_kib_replies(&deployment).await;
    let keys = ["{t}a", "{t}b", "{t}c", "{t}d", "{t}e"];

    for route in [Route::Batch, Route::Pipeline, Route::Transaction] {
        let deployment = small.neighbour();
        let client = deployment.client().through(route);
        for key in keys {
            client.ok(set(key, "").with_value(filler(25 * KIB))).await;
        }

        let steps = keys
            .map(|key| operations![get_del(key), incr("{t}count")])
            .concat();
        let results = client.outcomes(steps).await;

        let mut returned = 0;
        for ((key, pair), count) in keys.into_iter().zip(results.chunks(2)).zip(1..) {
            assert_eq!(
                deployment.holds(key).await,
                pair[0].is_err(),
                "removed only if returned"
            );
            match &pair[0] {
                Ok(_) => returned += 1,
                failure => assert_too_large(failure.clone()),
            }
            assert_eq!(
                *pair[1].as_ref().unwrap(),
                Response::Incr(pb::IncrResponse {
                    value: count,
                    ..Default::default()
                })
            );
        }
        assert_eq!(returned, 2, "{route:?}");
    }
}

#[tokio::test]
async fn a_page_of_long_keys_fits_the_reply() {
    let deployment = with_64_kib_replies(&Deployment::standalone().await).await;
    let client = deployment.client();
    let keys = Vec::from_iter((0..40).map(|number| format!("{number:08000}")));
    client
        .run_all(keys.iter().map(|key| set(key, "v").operation()).collect())
        .await
        .unwrap();

    let mut strict = client.grpc().max_decoding_message_size(64 * KIB);
    strict.scan(scan("")).await.unwrap();

    assert!(client.list("").await == keys);
}

#[tokio::test]
async fn many_reads_of_a_large_value_do_not_make_redis_build_their_reply() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client();
    client.ok(set("k", "").with_value(filler(KIB * KIB))).await;

    assert_too_large(client.call(mget(&["k"; 1_000])).await);
    for route in [Route::Batch, Route::Pipeline] {
        let results = client
            .clone()
            .through(route)
            .outcomes(vec![get("k").operation(); 1_000])
            .await;
        assert_eq!(results.iter().flatten().count(), 3);
    }

    let peak = deployment.backend.nodes[0]
        .info("used_memory_peak")
        .await
        .unwrap();
    assert!(peak.parse::<usize>().unwrap() < 128 * KIB * KIB, "{peak}");
}

#[tokio::test]
async fn many_collections_that_are_too_large_cost_redis_little_more_than_one() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let redis = &deployment.backend.nodes[0];
    let fill = "for i = 1, 4200 do redis.call('HSET', KEYS[1], i, string.rep('x', 1024)) end";
    redis
        .run::<()>(("EVAL", fill, 1, deployment.stored("large")))
        .await;
    let reads_for = async |route, reads| {
        let before = redis.calls_of("hgetall").await;
        let reads = (0..reads).flat_map(|_| operations![hget_all("large")]);
        let outcomes = deployment
            .client()
            .through(route)
            .outcomes(reads.collect())
            .await;
        outcomes.into_iter().for_each(assert_too_large);
        redis.calls_of("hgetall").await - before
    };

    for route in [Route::Batch, Route::Transaction] {
        let (one, many) = (reads_for(route, 1).await, reads_for(route, 40).await);
        assert!(many < 4 * one, "{route:?}: {many} against {one}");
    }
}

#[tokio::test]
async fn a_batch_with_far_too_many_items_inside_its_operations_is_refused_whole() {
    let deployment = Deployment::standalone().await;
    let mut crowd = rate_limit("k", &[]);
    crowd.rules.resize(400_000, pb::Rule::default());

    let outcome = deployment
        .client()
        .through(Route::Batch)
        .run_all(operations![crowd])
        .await;

    assert_past_limit(outcome, "max_items");
}
