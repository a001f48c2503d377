//! A Redis that restarts, stalls, forgets or hangs up.

use std::fs;

use futures_util::future::join_all;

use super::*;
use crate::support::{Backend, Proxy};

#[tokio::test]
async fn health_and_streams_follow_redis_through_a_restart() {
    let mut redis = Redis::start(&["--appendonly", "yes"]).await;
    let server = serve(&redis.url()).await;
    let (client, mut listener) = (server.client(), Listener::on(&server).await);
    client.ok(incr_window("visits", HOUR)).await;

    redis.stop().await;
    server.wait_until_serving(false).await;
    for route in Route::ALL {
        let client = client.clone().through(route);
        assert_unavailable(client.call(get("visits")).await);
        assert_unavailable(client.call(incr_window("visits", HOUR)).await);
    }

    redis.restart().await;
    server.wait_until_serving(true).await;
    assert_eq!(client.ok(incr_window("visits", HOUR)).await.count, 2);
    listener.resumes_after_gap().await;
}

#[tokio::test]
async fn a_write_to_a_stalled_redis_is_unknown_and_is_applied_once() {
    let redis = Redis::start(&[]).await;
    let server = serve_impatiently(&redis.url()).await;
    let client = server.client();
    client.ok(incr("visits")).await;

    redis.pause();
    let (write, read) = tokio::join!(client.call(incr("visits")), client.call(get("visits")));
    assert_unknown(write);
    assert_unavailable(read);
    redis.resume();

    writes_reach(&client, "probe", &redis).await;
    assert_eq!(value_on(&redis, "visits").await.unwrap(), "2");
}

#[tokio::test]
async fn calls_do_not_queue_for_a_redis_that_is_known_to_be_down() {
    let redis = Redis::start(&[]).await;
    let server = serve_impatiently(&redis.url()).await;
    let client = server.client();
    client.ok(incr("visits")).await;

    redis.pause();
    server.wait_until_serving(false).await;
    let refusals = join_all((0..100).map(|_| client.call(incr("visits")))).await;
    refusals.into_iter().for_each(assert_unavailable);
    redis.resume();

    server.wait_until_serving(true).await;
    assert_eq!(client.ok(incr("visits")).await.value, 2);
}

#[tokio::test]
async fn the_callers_deadline_ends_a_wait_for_redis() {
    let redis = Redis::start(&[]).await;
    let launch = Tallybox::launch().flag("--redis-timeout", "1h");
    let server = launch.flag("--redis-url", redis.url()).start().await;
    redis
        .run::<()>(("CLIENT", "PAUSE", 3_600_000, "WRITE"))
        .await;

    // As a bare header, the deadline is kept by tonic's channel too, which calls it CANCELLED.
    let hurried = server.client().with_header("grpc-timeout", "200m");
    let status = in_time("the deadline", hurried.call(incr("visits")))
        .await
        .unwrap_err();

    assert!(
        matches!(status.code(), Code::DeadlineExceeded | Code::Cancelled),
        "{status:?}"
    );
    eventually("the server lets go of the call", async || {
        server.metric("tallybox_calls_in_flight", &[]).await == 0.0
    })
    .await;
}

#[tokio::test]
async fn a_connection_closed_while_idle_fails_no_call() {
    let redis = Redis::start(&[]).await;
    let proxy = Proxy::to(redis.address()).await;
    // No health check comes between to notice.
    let launch = Tallybox::launch().flag("--health-interval", "1h");
    let server = launch
        .flag("--redis-url", format!("redis://{}", proxy.address()))
        .start()
        .await;
    let client = server.client();

    for (count, route) in (1..).zip(Route::ALL.repeat(5)) {
        assert_eq!(
            client.clone().through(route).ok(incr("visits")).await.value,
            count
        );
        proxy.close_connections().await;
    }
}

#[tokio::test]
async fn silent_connections_are_given_up_and_new_ones_work() {
    let redis = Redis::start(&[]).await;
    let proxy = Proxy::to(redis.address()).await;
    let server = serve_impatiently(&format!("redis://{}", proxy.address())).await;
    let mut listener = Listener::on(&server).await;
    let clients = Route::ALL.map(|route| server.client().through(route));
    for client in &clients {
        client.ok(set("greeting", "hello")).await;
    }

    proxy.silence_connections();

    join_all(clients.iter().map(async |client| {
        if let failure @ Err(_) = in_time("a bounded wait", client.call(get("greeting"))).await {
            assert_unavailable(failure);
        }
        writes_reach(client, &rand::random::<u64>().to_string(), &redis).await;
    }))
    .await;
    listener.resumes_after_gap().await;
}

#[tokio::test]
async fn flushed_scripts_fail_no_call() {
    for topology in TOPOLOGIES {
        let backend = Backend::start(topology, &[]).await;
        let server = serve(&backend.url()).await;

        for (count, route) in (1..).zip(Route::ALL.repeat(2)) {
            let client = server.client().through(route);
            assert_eq!(client.ok(incr_window("visits", HOUR)).await.count, count);
            for node in &backend.nodes {
                node.run::<()>(("SCRIPT", "FLUSH")).await;
            }
        }
    }
}

#[tokio::test]
async fn flushed_scripts_do_not_reorder_a_batch() {
    let redis = Redis::start(&[]).await;
    let server = serve(&redis.url()).await;

    for route in [Route::Batch, Route::Pipeline] {
        let (client, key) = (server.client().through(route), format!("{route:?}"));
        client.ok(incr_window(&key, HOUR)).await;
        redis.run::<()>(("SCRIPT", "FLUSH")).await;

        let results = client.run_all(increments(&key, 6)).await.unwrap();

        assert_eq!(counts(results), [2, 3, 4, 5, 6, 7].map(Some));
    }
}

#[tokio::test]
async fn a_redis_that_cannot_save_still_serves_reads() {
    let redis = Redis::start(&["--save", "3600 1"]).await;
    let server = serve(&redis.url()).await;
    let client = server.client();
    client.ok(set("greeting", "hello")).await;
    let obstacle = redis.folder().join("dump.rdb");

    fs::create_dir(&obstacle).unwrap();
    redis.run::<()>("BGSAVE").await;
    server.wait_for_log("Redis takes no writes").await;

    assert!(server.is_serving().await);
    assert!(client.ok(get("greeting")).await.found);
    assert_unavailable(client.call(incr("visits")).await);

    fs::remove_dir(&obstacle).unwrap();
    redis.run::<()>("SAVE").await;
    server.wait_for_log("Redis is healthy").await;
    assert_eq!(client.ok(incr("visits")).await.value, 1);
}

#[tokio::test]
async fn writes_wait_out_a_primary_that_is_briefly_read_only() {
    let (redis, other) = tokio::join!(Redis::start(&[]), Redis::start(&[]));
    let launch = Tallybox::launch().flag("--health-interval", "1h");
    let server = launch.flag("--redis-url", redis.url()).start().await;
    redis
        .run::<()>(("REPLICAOF", "127.0.0.1", other.port()))
        .await;

    let client = server.client();
    let (answer, ()) = tokio::join!(client.ok(incr("visits")), async {
        wait_for_retry(&server).await;
        redis.run::<()>(("REPLICAOF", "NO", "ONE")).await;
    });

    assert_eq!(answer.value, 1);
}
