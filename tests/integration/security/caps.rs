//! The caps on what the server holds at once. Each refuses by name, and frees what it counted.

use std::fmt::Debug;

use bytes::Bytes;
use tonic::{Code, Status};

use crate::support::{requests::*, *};

const KIB: usize = 1024;

async fn capped(flag: &str, value: &str) -> Deployment {
    Deployment::on_shared_redis(Tallybox::launch().flag(flag, value)).await
}

/// One connection may hold 512 KiB, and all together 1 MiB.
fn short_of_bytes() -> Launch {
    Tallybox::launch()
        .flag("--max-bytes-in-flight", "1MiB")
        .flag("--max-request-size", "256KiB")
        .flag("--max-reply-size", "256KiB")
        .flag("--max-value-size", "240KiB")
}

#[track_caller]
fn assert_overloaded<T: Debug>(outcome: Result<T, Status>, setting: &str) {
    if let Err(status) = &outcome {
        assert_eq!(error_info(status).metadata["setting"], setting);
    }
    assert_fails(outcome, Code::Unavailable, "OVERLOADED", setting);
}

#[tokio::test]
async fn calls_past_max_calls_are_refused_but_probes_are_not() {
    let deployment = capped("--max-calls", "2").await;
    let client = deployment.client();
    let streams = (
        Subscriber::new(&client, subscribe(&["news"], &[])).await,
        Pipeline::open(&deployment.client()).await,
    );

    for route in Route::ALL {
        assert_overloaded(
            client.clone().through(route).call(incr("k")).await,
            "max_calls",
        );
    }
    assert_eq!(
        check_health(&deployment.server.channel(), "")
            .await
            .unwrap(),
        ServingStatus::Serving
    );

    drop(streams);
    deployment
        .wait_for_gauge("tallybox_calls_in_flight", 0)
        .await;
    assert_eq!(client.ok(incr("k")).await.value, 1);
}

#[tokio::test]
async fn greedy_connections_leave_room_for_the_next() {
    let deployment = Deployment::holding_writes(Tallybox::launch().flag("--max-calls", "64")).await;
    let mut held = Vec::new();

    for taken in [32, 48, 56] {
        let peer = Peer::connect(deployment.server.address()).await;
        let mut calls: Vec<_> = (0..64)
            .map(|_| peer.send("Incr", &[], framed(&incr("k"))).unwrap())
            .collect();

        assert_overloaded(calls.pop().unwrap().outcome().await, "max_calls");
        deployment
            .wait_for_gauge("tallybox_calls_in_flight", taken)
            .await;
        held.push((peer, calls));
    }
}

#[tokio::test]
async fn health_calls_are_capped_apart_from_other_calls() {
    let deployment = capped("--max-calls", "1").await;
    let channel = deployment.server.channel();
    let _watch = HealthWatch::open(&channel, "").await;

    assert_overloaded(check_health(&channel, "").await, "max_calls");

    assert!(check_health(&deployment.server.channel(), "").await.is_ok());
    assert!(deployment.client().call(get("k")).await.is_ok());
}

#[tokio::test]
async fn small_requests_that_take_much_memory_count_toward_max_bytes_in_flight() {
    let deployment = Deployment::on_shared_redis(short_of_bytes()).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let names: Vec<_> = (0..5_000).map(|number| number.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();

    let read = peer.call("MGet", &[], &mget(&names[..1_000])).await;
    let subscribed = peer.call("Subscribe", &[], &subscribe(&names, &[])).await;

    assert_overloaded(read, "max_bytes_in_flight");
    assert_overloaded(subscribed, "max_bytes_in_flight");
}

#[tokio::test]
async fn streams_past_max_subscribers_are_refused() {
    let deployment = capped("--max-subscribers", "1").await;
    let client = deployment.client();
    let first = Subscriber::new(&client, subscribe(&["news"], &[])).await;

    let peer = Peer::connect(deployment.server.address()).await;
    assert_overloaded(
        peer.call("Subscribe", &[], &subscribe(&["news"], &[]))
            .await,
        "max_subscribers",
    );

    drop(first);
    deployment.wait_for_gauge("tallybox_subscribers", 0).await;
    Subscriber::new(&client, subscribe(&["news"], &[])).await;
}

#[tokio::test]
async fn callers_past_max_waiters_are_refused() {
    let deployment = capped("--max-waiters", "1").await;
    let client = deployment.client();
    client.ok(patient_lease("k")).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let first = peer
        .send("GetOrLease", &[], framed(&patient_lease("k")))
        .unwrap();
    deployment.wait_for_gauge("tallybox_waiters", 1).await;

    assert_overloaded(client.call(patient_lease("k")).await, "max_waiters");

    drop(first);
    deployment.wait_for_gauge("tallybox_waiters", 0).await;
}

#[tokio::test]
async fn large_requests_past_max_bytes_in_flight_are_refused() {
    let deployment = Deployment::holding_writes(short_of_bytes()).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let large = framed(&set("k", &"v".repeat(200 * KIB)));

    let answers =
        [(); 3].map(|()| Box::pin(peer.send("Set", &[], large.clone()).unwrap().outcome()));
    let (first, _, held) = in_time("a refusal", futures_util::future::select_all(answers)).await;

    assert_overloaded(first, "max_bytes_in_flight");
    deployment.release_writes().await;
    futures_util::future::try_join_all(held).await.unwrap();
    deployment
        .wait_for_gauge("tallybox_bytes_in_flight", 0)
        .await;
}

#[tokio::test]
async fn a_peer_that_reads_nothing_holds_half_the_bytes_at_most() {
    let deployment = Deployment::on_shared_redis(short_of_bytes()).await;
    let (client, server) = (deployment.client(), &deployment.server);
    client.ok(set("large", &"v".repeat(200 * KIB))).await;
    let hoarder = Peer::connect(server.address()).await;

    let unread: Vec<_> = (0..50)
        .map(|_| hoarder.send("Get", &[], framed(&get("large"))).unwrap())
        .collect();

    let refused = async || {
        server
            .metric("tallybox_errors_total", &[("reason", "OVERLOADED")])
            .await
    };
    eventually("the rest are refused", async || refused().await >= 45.0).await;
    assert!(server.metric("tallybox_bytes_in_flight", &[]).await <= (512 * KIB) as f64);
    assert!(client.ok(get("large")).await.found);

    drop((unread, hoarder));
    deployment
        .wait_for_gauge("tallybox_bytes_in_flight", 0)
        .await;
}

#[tokio::test]
async fn a_request_past_max_request_size_is_refused_before_it_is_read() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;

    for rpc in ["Set", "Pipeline", "grpc.health.v1.Health/Check"] {
        let (answer, mut body) = peer.open(rpc, &[]).unwrap();
        body.send_data(Bytes::from_static(&[0, 0xFF, 0xFF, 0xFF, 0xFF]), false)
            .unwrap();

        let status = in_time(rpc, answer.outcome()).await.unwrap_err();
        assert_eq!(status.code(), Code::OutOfRange, "{rpc}: {status:?}");
    }
    let whole = peer
        .call("Set", &[], &set("k", &"v".repeat(9 * KIB * KIB)))
        .await;
    assert_fails(
        whole,
        Code::OutOfRange,
        "REQUEST_TOO_LARGE",
        "max_request_size",
    );
}

#[tokio::test]
async fn max_streams_is_announced_to_each_connection() {
    let deployment = capped("--max-streams", "7").await;
    let peer = Peer::connect(deployment.server.address()).await;

    peer.call("Get", &[], &get("k")).await.unwrap();

    assert_eq!(peer.max_streams(), 7);
}

#[tokio::test]
async fn connections_past_max_connections_are_closed_but_probes_are_not() {
    let launch = Tallybox::launch()
        .flag("--max-connections", "1")
        .flag("--health-listen", "127.0.0.1:0");
    let deployment = Deployment::on_shared_redis(launch).await;
    let (first, server) = (deployment.client(), &deployment.server);
    first.ok(get("k")).await;

    assert!(deployment.client().call(get("k")).await.is_err());

    assert!(
        server
            .metric("tallybox_refused_connections_total", &[])
            .await
            >= 1.0
    );
    eventually("the log names the cap", async || {
        server.log().contains("max_connections")
    })
    .await;
    let probe = Peer::connect(server.listener("health")).await;
    probe
        .call("grpc.health.v1.Health/Check", &[], &())
        .await
        .unwrap();

    drop((first, probe));
    eventually("there is room again", async || {
        deployment.client().call(get("k")).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn answers_that_wait_for_a_slow_pipeline_reader_are_counted() {
    let deployment = Deployment::standalone().await;
    deployment
        .client()
        .ok(set("large", &"v".repeat(64 * KIB)))
        .await;
    let peer = Peer::connect(deployment.server.address()).await;
    let read = framed(&tallybox::pb::PipelineRequest {
        operations: operations![get("large")],
        ..Default::default()
    });

    let _unread = peer.send("Pipeline", &[], read.repeat(600).into()).unwrap();

    let held = async || {
        deployment
            .server
            .metric("tallybox_bytes_in_flight", &[])
            .await
    };
    eventually("several rounds of answers are counted", async || {
        held().await > (6 * KIB * KIB) as f64
    })
    .await;
}
