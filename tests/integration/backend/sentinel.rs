//! Finding the primary through Sentinel, and following it.

use super::*;
use crate::support::Backend;

#[tokio::test]
async fn the_sentinels_and_the_primary_have_credentials_of_their_own() {
    let primary = Redis::start(&["--requirepass", "for-data"]).await;
    let config = format!(
        "sentinel monitor {SENTINEL_SERVICE} 127.0.0.1 {} 1\n\
         sentinel auth-pass {SENTINEL_SERVICE} for-data\n\
         user default off\n\
         user watcher on >for-sentinel &* +@all\n",
        primary.port()
    );
    let sentinel = Redis::start_configured(&config, &["--sentinel"]).await;
    let url = format!(
        "redis+sentinel://:for-data@{}/{SENTINEL_SERVICE}/2",
        sentinel.address()
    );
    let launch = Tallybox::launch()
        .flag("--redis-url", url)
        .flag("--sentinel-username", "watcher");

    let server = launch
        .clone()
        .flag("--sentinel-password", "for-sentinel")
        .start()
        .await;
    assert_eq!(server.client().ok(incr("visits")).await.value, 1);
    assert!(primary.info("db2").await.is_some());

    let refusal = launch
        .flag("--sentinel-password", "hunter2")
        .fails_to_start()
        .await;
    assert!(
        refusal.contains("password") && !refusal.contains("hunter2"),
        "{refusal}"
    );
}

#[tokio::test]
async fn writes_leave_an_old_primary_that_would_still_take_them() {
    let backend = Backend::sentinel(&[], "").await;
    let [old, new] = &backend.nodes[..] else {
        unreachable!()
    };
    // The move does not wait for a health check.
    let launch = Tallybox::launch().flag("--health-interval", "1h");
    let server = launch.flag("--redis-url", backend.url()).start().await;
    let mut listener = Listener::on(&server).await;
    let clients = Route::ALL.map(|route| server.client().through(route));
    for client in &clients {
        writes_reach(client, "key", old).await;
    }
    // The Sentinel can neither demote the old primary nor drop its connections.
    old.run::<()>((
        "ACL",
        "SETUSER",
        "default",
        "-slaveof",
        "-replicaof",
        "-client|kill",
    ))
    .await;

    backend.switch_master(backend.order_failover()).await;

    for client in &clients {
        writes_reach(client, "key", new).await;
    }
    assert_eq!(old.info("role").await.unwrap(), "master");
    listener.resumes_after_gap().await;
}

#[tokio::test]
async fn a_dead_primary_is_replaced_by_its_replica() {
    let backend = Backend::sentinel(&[], QUICK_SENTINEL).await;
    let [old, new] = &backend.nodes[..] else {
        unreachable!()
    };
    let server = serve(&backend.url()).await;
    let client = server.client();
    client.ok(incr_window("visits", HOUR)).await;
    eventually("the replica has the count", async || {
        value_on(new, "visits").await.is_some()
    })
    .await;

    backend.switch_master(old.kill()).await;

    writes_reach(&client, "probe", new).await;
    assert_eq!(client.ok(incr_window("visits", HOUR)).await.count, 2);
}

#[tokio::test]
async fn sentinels_that_are_dead_or_know_nothing_are_passed_over() {
    let backend = Backend::sentinel(&[], "").await;
    let dead = Redis::start_configured("", &["--sentinel"]).await;
    let ignorant = Redis::start_configured("", &["--sentinel"]).await;
    dead.kill().await;

    let others = format!("://{},{},", dead.address(), ignorant.address());
    let server = serve(&backend.url().replace("://", &others)).await;
    assert_eq!(server.client().ok(incr("visits")).await.value, 1);

    backend.switch_master(backend.order_failover()).await;
    writes_reach(&server.client(), "probe", &backend.nodes[1]).await;
}

#[tokio::test]
async fn the_primary_goes_on_serving_without_its_sentinels() {
    let backend = Backend::sentinel(&[], "").await;
    let launch = Tallybox::launch().flag("--health-interval", "20ms");
    let server = launch.flag("--redis-url", backend.url()).start().await;

    backend.sentinel.as_ref().unwrap().kill().await;
    wait_for_health_checks(&backend.nodes[0], 10).await;

    assert!(server.is_serving().await);
    assert_eq!(server.client().ok(incr("visits")).await.value, 1);
}
