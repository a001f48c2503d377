//! Calls whose callers leave.

use tallybox::pb;
use tonic::Code;

use crate::support::{requests::*, *};

const KIB: usize = 1024;

fn short_of_bytes() -> Launch {
    Tallybox::launch().flag("--max-bytes-in-flight", "16MiB")
}

#[tokio::test]
async fn writes_that_redis_holds_stay_counted_after_their_deadlines() {
    let deployment = Deployment::holding_writes(short_of_bytes()).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let large = set("k", &"v".repeat(3 * KIB * KIB));

    eventually("the cap is reached, with no call in flight", async || {
        let outcome = peer.call("Set", &[("grpc-timeout", "300m")], &large).await;
        outcome.unwrap_err().code() == Code::Unavailable
    })
    .await;

    deployment.release_writes().await;
    // After a pause, Valkey 9 leaves a large command unread until more bytes come.
    let hang_up = ("CLIENT", "KILL", "TYPE", "normal");
    deployment.backend.nodes[0].run::<usize>(hang_up).await;
    deployment
        .wait_for_gauge("tallybox_bytes_in_flight", 0)
        .await;
}

#[tokio::test]
async fn subscriptions_that_redis_has_not_confirmed_stay_counted() {
    let launch = short_of_bytes().flag("--redis-timeout", "1h");
    let deployment = Deployment::start(Backend::standalone(&[]).await, launch).await;
    let _listening = Subscriber::new(&deployment.client(), subscribe(&["news"], &[])).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let names: Vec<_> = (0..100).map(|number| format!("{number:08000}")).collect();
    let request = subscribe(&Vec::from_iter(names.iter().map(String::as_str)), &[]);

    deployment.backend.nodes[0].pause();

    eventually("the cap is reached, with no call in flight", async || {
        let outcome = peer
            .call("Subscribe", &[("grpc-timeout", "100m")], &request)
            .await;
        error_info(&outcome.unwrap_err()).reason == "OVERLOADED"
    })
    .await;
    deployment.backend.nodes[0].resume();
    deployment.wait_for_gauge("tallybox_subscribers", 1).await;
}

#[tokio::test]
async fn a_write_whose_caller_has_gone_is_not_sent() {
    let deployment = Deployment::holding_writes(Tallybox::launch()).await;
    let peer = Peer::connect(deployment.server.address()).await;

    for _ in 0..100 {
        let outcome = peer
            .call("Incr", &[("grpc-timeout", "5m")], &incr("k"))
            .await;
        assert_eq!(outcome.unwrap_err().code(), Code::DeadlineExceeded);
    }
    deployment.release_writes().await;

    // Only those that the connection had room for were sent.
    assert!(deployment.client().ok(incr("k")).await.value <= 65);
}

#[tokio::test]
async fn every_call_is_recorded_however_it_ends() {
    let collector = Collector::grpc().await;
    let deployment = Deployment::holding_writes(collector.receive_from(Tallybox::launch())).await;
    let (peer, server) = (
        Peer::connect(deployment.server.address()).await,
        &deployment.server,
    );
    let send = |headers| peer.send("Incr", headers, framed(&incr("k"))).unwrap();

    let cancelled: Vec<_> = (0..50).map(|_| send(&[])).collect();
    deployment
        .wait_for_gauge("tallybox_calls_in_flight", 50)
        .await;
    drop(cancelled);
    let _late: Vec<_> = (0..50).map(|_| send(&[("grpc-timeout", "20m")])).collect();

    for code in ["CANCELLED", "DEADLINE_EXCEEDED"] {
        let count = async || {
            server
                .metric("tallybox_errors_total", &[("code", code)])
                .await
        };
        eventually(code, async || count().await == 50.0).await;
    }
    assert_eq!(
        server
            .metric("tallybox_call_duration_seconds_count", &[])
            .await,
        100.0
    );
    eventually("each has its span", async || {
        collector
            .spans()
            .iter()
            .filter(|span| span.name.ends_with("/Incr"))
            .count()
            == 100
    })
    .await;
}

#[tokio::test]
async fn a_cancelled_batch_gives_back_the_lease_that_it_was_granted() {
    let deployment = Deployment::private(Topology::Cluster).await;
    let (leased, stalled) = ("{a}page", "{b}other");
    let peer = Peer::connect(deployment.server.address()).await;
    let batch = pb::BatchRequest {
        operations: operations![patient_lease(leased), get(stalled)],
    };
    let owner = deployment.backend.owner(leased).await;
    let keys = async || owner.run::<usize>("DBSIZE").await;
    deployment.backend.owner(stalled).await.pause();

    let answer = peer.send("Batch", &[], framed(&batch)).unwrap();
    eventually("the lease is granted", async || keys().await == 1).await;
    drop(answer);

    eventually("the lease is released", async || keys().await == 0).await;
}

#[tokio::test]
async fn a_stream_gives_back_its_large_buffers_when_bytes_are_short() {
    let deployment = Deployment::on_shared_redis(short_of_bytes()).await;
    let large = operations![set("k", &"v".repeat(3 * KIB * KIB))];
    let mut idle = Pipeline::open(&deployment.client()).await;
    let other = Pipeline::open(&deployment.client()).await;

    idle.send(large.clone());
    // Bytes are short for a moment here too, so it may end already.
    let mut ended = idle.next().await;
    if ended.is_ok() {
        other.send(large);
        ended = idle.next().await;
    }

    drop(other);
    assert_fails(
        ended,
        Code::Unavailable,
        "SHUTTING_DOWN",
        "open the stream again",
    );
    deployment
        .wait_for_gauge("tallybox_bytes_in_flight", 0)
        .await;
}
