//! Redis Cluster while its slots move.

use std::{cell::Cell, collections::BTreeSet};

use super::*;
use crate::support::{Backend, Pipeline};

/// A cluster, and a Tallybox that learns of a moved slot only by being redirected.
async fn unsuspecting() -> (Backend, Tallybox) {
    let cluster = Backend::cluster(&[]).await;
    let launch = Tallybox::launch().flag("--health-interval", "1h");
    let server = launch.flag("--redis-url", cluster.url()).start().await;
    (cluster, server)
}

#[tokio::test]
async fn calls_follow_ask_and_moved_in_order() {
    let (cluster, server) = unsuspecting().await;

    // A Transaction that writes waits for the move instead.
    for route in [Route::Unary, Route::Batch, Route::Pipeline] {
        let (client, key) = (server.client().through(route), &format!("{route:?}"));
        let next_four = async || counts(client.run_all(increments(key, 4)).await.unwrap());
        assert_eq!(next_four().await, [1, 2, 3, 4].map(Some));

        let migration = cluster.begin_migration(&stored(key)).await;
        let (source, target) = (migration.source, migration.target);
        assert_eq!(next_four().await, [5, 6, 7, 8].map(Some));
        migration.move_keys(1).await;
        assert_eq!(next_four().await, [9, 10, 11, 12].map(Some));
        migration.finish().await;
        assert_eq!(next_four().await, [13, 14, 15, 16].map(Some));

        assert_eq!(value_on(target, key).await.unwrap(), "16");
        assert!(source.info("errorstat_ASK").await.is_some());
    }
}

#[tokio::test]
async fn a_half_moved_slot_is_read_listed_and_removed_whole() {
    let (cluster, server) = unsuspecting().await;
    let client = server.client();
    let spread = (0..900).map(|number| format!("item:{number:03}"));
    let keys: Vec<_> = spread
        .chain((0..100).map(|number| format!("item:{{tag}}{number:02}")))
        .collect();
    let writes = keys
        .iter()
        .map(|key| set(key, "value").operation())
        .collect();
    client
        .clone()
        .through(Route::Batch)
        .run_all(writes)
        .await
        .unwrap();

    cluster.begin_migration("{tag}").await.move_keys(50).await;

    let read = client
        .ok(pb::MGetRequest {
            keys: keys.clone(),
            as_text: true,
        })
        .await;
    assert_eq!(
        read.results.iter().filter(|result| result.found).count(),
        1000
    );
    assert_eq!(client.list("item:").await, keys);
    let some = keys[980..].to_vec();
    assert_eq!(
        client
            .ok(pb::DelRequest {
                keys: some,
                condition: None
            })
            .await
            .deleted,
        20
    );
    let removed = client
        .grpc()
        .remove_prefix(remove_prefix("item:"))
        .await
        .unwrap();
    assert_eq!(removed.into_inner().deleted, 980);
    for node in &cluster.nodes {
        assert_eq!(node.run::<usize>("DBSIZE").await, 0);
    }
}

#[tokio::test]
async fn keys_that_have_reached_a_node_with_no_slot_yet_are_listed_and_removed_too() {
    let cluster = Backend::cluster_of(4, &[]).await;
    let server = Tallybox::launch()
        .flag("--redis-url", cluster.url())
        .start()
        .await;
    for key in ["item:{tag}a", "item:{tag}b"] {
        server.client().ok(set(key, "value")).await;
    }
    let newcomer = &cluster.nodes[3];
    cluster
        .begin_migration_to("{tag}", newcomer)
        .await
        .move_keys(1)
        .await;

    assert_eq!(
        server.client().list("item:").await,
        ["item:{tag}a", "item:{tag}b"]
    );
    let removed = server
        .client()
        .grpc()
        .remove_prefix(remove_prefix("item:"))
        .await;

    assert_eq!(removed.unwrap().into_inner().deleted, 2);
    assert_eq!(newcomer.run::<usize>("DBSIZE").await, 0);
}

#[tokio::test]
async fn a_scan_lists_keys_that_move_to_a_node_that_it_has_left() {
    let (cluster, server) = unsuspecting().await;
    let client = server.client();
    for key in KEY_ON_SHARD {
        client.ok(set(key, "value")).await;
    }
    let page_after = async |page_token| {
        let request = pb::ScanRequest {
            page_size: 1,
            page_token,
            ..scan("")
        };
        client.grpc().scan(request).await.unwrap().into_inner()
    };
    let mut page = page_after(String::new()).await;
    let mut listed = BTreeSet::from_iter(page.keys.clone());
    let first = page.keys.concat();
    // A page may end on the node of its last key, but with the second key the walk has left it.
    while listed.len() < 2 {
        page = page_after(page.next_page_token).await;
        listed.extend(page.keys);
    }

    let last = KEY_ON_SHARD
        .into_iter()
        .find(|key| !listed.contains(*key))
        .unwrap();
    let behind = cluster.owner(&first).await;
    cluster
        .begin_migration_to(last, behind)
        .await
        .finish()
        .await;

    while !page.next_page_token.is_empty() {
        page = page_after(page.next_page_token).await;
        listed.extend(page.keys);
    }
    assert_eq!(listed, KEY_ON_SHARD.map(String::from).into());
}

#[tokio::test]
async fn a_transaction_that_empties_a_key_waits_for_its_slot_and_runs_whole() {
    let (cluster, server) = unsuspecting().await;
    let client = server.client().through(Route::Transaction);
    client.ok(zadd("{tag}board", &[("old", 1.0)])).await;
    let migration = cluster.begin_migration("{tag}").await;

    let replace = vec![
        zrem("{tag}board", &["old"]).operation(),
        zadd("{tag}board", &[("new", 1.0)]).operation(),
    ];
    let (outcomes, ()) = tokio::join!(client.outcomes(replace), async {
        wait_for_retry(&server).await;
        migration.finish().await;
    });

    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
}

/// A call with an id names two keys, so Redis has it try again until the slot is in one place.
#[tokio::test]
async fn a_call_that_must_wait_for_the_move_is_never_run_after_a_later_one() {
    let (cluster, server) = unsuspecting().await;
    let client = server.client();
    client.ok(incr("visits")).await;
    let migration = cluster.begin_migration(&stored("visits")).await;

    let operations = vec![
        incr("visits").with_id("early").operation(),
        incr("visits").operation(),
    ];
    let batch = client.clone().through(Route::Batch).run_all(operations);
    let (batch, alone, ()) =
        tokio::join!(batch, client.ok(incr("visits").with_id("alone")), async {
            wait_for_retry(&server).await;
            migration.finish().await;
        });

    let applied: Vec<_> = counts(batch.unwrap()).into_iter().flatten().collect();
    assert!(
        applied.is_sorted() && !applied.contains(&alone.value),
        "{applied:?}"
    );
    assert_eq!(
        client.ok(incr("visits")).await.value,
        applied.len() as i64 + 3
    );
}

#[tokio::test]
async fn a_pipeline_keeps_each_keys_order_while_its_slot_keeps_moving() {
    const MESSAGES_IN_FLIGHT: usize = 8;
    let (cluster, server) = unsuspecting().await;
    let is_done = Cell::new(false);

    let moves = async {
        for key in KEY_ON_SHARD.repeat(4) {
            cluster.begin_migration(key).await.finish().await;
        }
        is_done.set(true);
    };
    let calls = async {
        let mut pipeline = Pipeline::open(&server.client()).await;
        let operations: Vec<_> = KEY_ON_SHARD
            .iter()
            .flat_map(|key| increments(key, 2))
            .collect();

        for _ in 0..MESSAGES_IN_FLIGHT {
            pipeline.send(operations.clone());
        }

        for count in (1..).step_by(2).take_while(|_| !is_done.get()) {
            let answer = pipeline.next().await.unwrap();
            assert_eq!(
                counts(answer.results),
                [Some(count), Some(count + 1)].repeat(3)
            );
            pipeline.send(operations.clone());
        }
    };
    in_time("the moves", async { tokio::join!(moves, calls) }).await;
}
