//! Concurrent calls share one stream, and none of them can tell.

use futures_util::future::{join_all, try_join_all};
use tallybox::client::{Bytes, Code, ErrorReason};

use super::{PIPELINING, builder, builder_at, connect};
use crate::support::{Deployment, Proxy, Tallybox, Topology, eventually, millis};

async fn limited(flag: &str, value: &str) -> Deployment {
    Deployment::on_shared_redis(Tallybox::launch().flag(flag, value)).await
}

#[tokio::test]
async fn concurrent_calls_take_one_stream_between_them() {
    let deployment = limited("--max-calls", "2").await;
    let client = builder(&deployment).retries(0).connect().await.unwrap();

    let counts = try_join_all((0..500).map(|_| client.incr("n").into_future())).await;

    assert_eq!(counts.unwrap().into_iter().max(), Some(500));
}

#[tokio::test]
async fn pipelining_can_be_turned_off() {
    for pipelining in PIPELINING {
        let deployment = Deployment::standalone().await;
        let client = builder(&deployment)
            .pipelining(pipelining)
            .connect()
            .await
            .unwrap();

        client.get("k").await.unwrap();

        let messages = deployment
            .server
            .metric("tallybox_calls_total", &[("rpc", "Pipeline")]);
        assert_eq!(messages.await > 0.0, pipelining);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_callers_than_the_backlog_holds_each_get_their_own_answer() {
    let deployment = Deployment::shared(Topology::Cluster).await;
    let client = connect(&deployment).await;

    let callers = (0..10_000).map(|number| {
        let client = client.clone();
        tokio::spawn(async move { client.incr(format!("n{number}")).by(number).await.unwrap() })
    });

    assert_eq!(
        try_join_all(callers).await.unwrap(),
        Vec::from_iter(0..10_000)
    );
}

#[tokio::test]
async fn one_bad_call_does_not_fail_those_beside_it() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;

    let (before, bad, after) = tokio::join!(client.incr("a"), client.get(""), client.incr("b"));

    assert_eq!(bad.unwrap_err().reason(), ErrorReason::InvalidField);
    assert_eq!((before.unwrap(), after.unwrap()), (1, 1));
}

#[tokio::test]
async fn large_values_that_fit_a_call_each_all_get_through_together() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    let value = Bytes::from(vec![7; 3 << 20]);
    let keys = ["a", "b", "c", "d"];

    try_join_all(keys.map(|key| client.set(key, value.clone()).into_future()))
        .await
        .unwrap();
    let read = try_join_all(keys.map(|key| client.get(key).into_future()))
        .await
        .unwrap();
    let too_much = client.mget(keys).await.unwrap_err();
    let taken = try_join_all(keys.map(|key| client.get_del(key).into_future()))
        .await
        .unwrap();

    assert!(
        read.iter()
            .chain(&taken)
            .all(|found| found.as_ref() == Some(&value))
    );
    assert_eq!(too_much.reason(), ErrorReason::ReplyTooLarge);
}

#[tokio::test]
async fn a_server_that_refuses_full_messages_still_runs_each_call_once() {
    let deployment = limited("--max-items", "5").await;
    let client = builder(&deployment).retries(0).connect().await.unwrap();

    for round in 1..=8 {
        try_join_all((0..300).map(|_| client.incr("n").into_future()))
            .await
            .unwrap();

        assert_eq!(client.get_int("n").await.unwrap(), Some(round * 300));
    }
}

#[tokio::test]
async fn calls_that_time_out_leave_later_ones_their_own_answers() {
    let deployment = Deployment::standalone().await;
    let proxy = Proxy::to(deployment.server.address()).await;
    let client = builder_at(proxy.address(), &deployment)
        .connect()
        .await
        .unwrap();
    client.set("late", "late").await.unwrap();
    client.set("next", "next").await.unwrap();

    proxy.hold_replies();
    let late =
        join_all((0..10).map(|_| client.get("late").timeout(millis(20)).into_future())).await;
    proxy.release_replies();

    assert!(
        late.into_iter()
            .all(|late| late.unwrap_err().code() == Code::DeadlineExceeded)
    );
    assert_eq!(client.get("next").await.unwrap().unwrap(), "next");
}

#[tokio::test]
async fn dropping_the_last_handle_closes_the_connection() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    client.get("k").await.unwrap();
    let connections = async || deployment.server.metric("tallybox_connections", &[]).await;
    assert_eq!(connections().await, 1.0);

    drop(client);

    eventually("the connection closes", async || connections().await == 0.0).await;
}
