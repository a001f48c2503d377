//! Redis Cluster: finding the nodes, and losing one.

use super::*;
use crate::support::Backend;

#[tokio::test]
async fn a_cluster_is_recognised_from_any_node() {
    let cluster = Backend::cluster_with_replicas(&[]).await;

    for (count, node) in (1..).zip(&cluster.nodes) {
        let server = serve(&node.url()).await;
        let client = server.client();
        for (key, primary) in KEY_ON_SHARD.iter().zip(&cluster.nodes) {
            assert_eq!(client.ok(incr(key)).await.value, count);
            assert_eq!(value_on(primary, key).await, Some(count.to_string()));
        }
        // The replicas' copies are not listed too.
        assert_eq!(client.list("").await.len(), KEY_ON_SHARD.len());
    }
    for node in &cluster.nodes {
        assert_eq!(node.info("errorstat_MOVED").await, None);
    }
}

#[tokio::test]
async fn a_promoted_replica_takes_over_even_from_the_node_in_the_url() {
    let cluster = Backend::cluster_with_replicas(&QUICK_FAILURE).await;
    let server = serve(&cluster.nodes[0].url()).await;
    let (client, mut listener) = (server.client(), Listener::on(&server).await);
    let (key, replica) = (KEY_ON_SHARD[0], &cluster.nodes[3]);
    client.ok(incr_window(key, HOUR)).await;
    eventually("the replica has the count", async || {
        replica.run::<usize>("DBSIZE").await == 1
    })
    .await;

    cluster.fail_over_shard(0).await;

    writes_reach(&client, "{b}probe", replica).await;
    assert_eq!(client.ok(incr_window(key, HOUR)).await.count, 2);
    assert_eq!(client.list(key).await, [key]);
    listener.hears().await;
}

#[tokio::test]
async fn a_planned_promotion_fails_no_call() {
    let cluster = Backend::cluster_with_replicas(&[]).await;
    let server = serve(&cluster.url()).await;
    let (client, replica) = (server.client(), &cluster.nodes[3]);

    replica.run::<()>(("CLUSTER", "FAILOVER")).await;

    let mut count = 0;
    eventually("increments run on the promoted replica", async || {
        count += 1;
        assert_eq!(
            client.ok(incr_window(KEY_ON_SHARD[0], HOUR)).await.count,
            count
        );
        replica.calls_of("eval").await + replica.calls_of("evalsha").await > 2
    })
    .await;
}

#[tokio::test]
async fn a_dead_shard_fails_only_its_own_keys_where_the_cluster_allows_it() {
    let mut cluster =
        Backend::cluster(&[QUICK_FAILURE, ["--cluster-require-full-coverage", "no"]].concat())
            .await;
    let server = serve_impatiently(&cluster.url()).await;
    let (client, mut listener) = (server.client(), Listener::on(&server).await);
    let [dead, second, third] = KEY_ON_SHARD;

    cluster.nodes[0].kill().await;
    eventually("the cluster gives the node up", async || {
        cluster.nodes[1]
            .run::<String>(("CLUSTER", "NODES"))
            .await
            .contains("master,fail ")
    })
    .await;

    assert_unavailable(client.call(incr(dead)).await);
    let each = [second, dead, third].map(|key| incr(key).operation());
    let results = client
        .clone()
        .through(Route::Batch)
        .run_all(each.into())
        .await;
    assert_eq!(counts(results.unwrap()), [Some(1), None, Some(1)]);
    assert!(server.is_serving().await);
    listener.hears().await;
    // An answer that left a shard out would pass for a whole one.
    assert_unavailable(client.grpc().scan(scan("")).await);
    assert_unavailable(client.grpc().remove_prefix(remove_prefix("other")).await);

    cluster.nodes[0].restart().await;
    writes_reach(&client, dead, &cluster.nodes[0]).await;
}

#[tokio::test]
async fn a_stalled_shard_does_not_hold_up_the_others() {
    let cluster = Backend::cluster(&NO_FAILURE).await;
    let server = serve_impatiently(&cluster.url()).await;
    let (client, [stalled, other, _]) = (server.client(), KEY_ON_SHARD);
    client.ok(incr(stalled)).await;

    cluster.nodes[0].pause();

    assert_unknown(client.call(incr(stalled)).await);
    let mut count = 0;
    eventually(
        "writes to the stalled shard are refused unsent",
        async || {
            count += 1;
            assert_eq!(client.ok(incr(other)).await.value, count);
            assert!(server.is_serving().await);
            client.call(incr(stalled)).await.unwrap_err().code() == Code::Unavailable
        },
    )
    .await;
}

#[tokio::test]
async fn a_cluster_that_is_down_as_a_whole_is_not_serving() {
    let mut cluster = Backend::cluster(&QUICK_FAILURE).await;
    let server = serve(&cluster.url()).await;

    cluster.nodes[2].kill().await;
    server.wait_until_serving(false).await;
    assert_unavailable(server.client().call(incr(KEY_ON_SHARD[0])).await);

    cluster.nodes[2].restart().await;
    server.wait_until_serving(true).await;
    writes_reach(&server.client(), KEY_ON_SHARD[2], &cluster.nodes[2]).await;
}

#[tokio::test]
async fn another_redis_at_a_members_address_is_not_taken_for_the_cluster() {
    let mut cluster = Backend::cluster(&NO_FAILURE).await;
    let launch = Tallybox::launch().flag("--health-interval", "20ms");
    let server = launch.flag("--redis-url", cluster.url()).start().await;
    let client = server.client();

    cluster.nodes[2]
        .restart_with(&["--cluster-enabled", "no"])
        .await;

    let mut count = 0;
    eventually("the stranger has been asked many times", async || {
        count += 1;
        assert_eq!(client.ok(incr(KEY_ON_SHARD[0])).await.value, count);
        cluster.nodes[2].calls_of("hello").await > 20
    })
    .await;
}
