//! Scan and RemovePrefix.

use std::collections::BTreeSet;

use tallybox::pb;
use tonic::Status;

use crate::support::{requests::*, *};

on_every_topology!(
    scan_lists_every_key_in_pages_of_the_size_asked,
    a_page_token_works_on_another_replica,
    a_prefix_is_literal_text,
    one_trailing_star_means_the_same_as_none,
    scan_gives_the_shortest_form_that_addresses_each_key,
    scan_refuses_a_bad_page_size_or_token,
    remove_prefix_reaches_every_node,
    a_dry_run_counts_and_removes_nothing,
    the_whole_namespace_goes_only_with_all,
    keys_that_are_not_utf8_break_neither_call,
);

async fn store(client: &Client, keys: impl IntoIterator<Item = impl AsRef<str>>) {
    let sets = keys
        .into_iter()
        .map(|key| set(key.as_ref(), "v").operation());
    client
        .clone()
        .through(Route::Batch)
        .run_all(sets.collect())
        .await
        .unwrap();
}

fn numbered(prefix: &str, count: usize) -> BTreeSet<String> {
    (0..count)
        .map(|number| format!("{prefix}{number}"))
        .collect()
}

async fn remove(client: &Client, request: pb::RemovePrefixRequest) -> Result<i64, Status> {
    Ok(client
        .grpc()
        .remove_prefix(request)
        .await?
        .into_inner()
        .deleted)
}

/// Walks a listing, asking `clients` for its pages in turn.
async fn list_in_pages(clients: &[Client], page_size: usize) -> BTreeSet<String> {
    let mut request = pb::ScanRequest {
        page_size: page_size as i32,
        ..scan("user:")
    };
    let mut listed = BTreeSet::new();
    for client in clients.iter().cycle() {
        let page = client
            .grpc()
            .scan(request.clone())
            .await
            .unwrap()
            .into_inner();
        assert!(page.keys.len() <= page_size);
        listed.extend(page.keys);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    listed
}

async fn scan_lists_every_key_in_pages_of_the_size_asked(deployment: Deployment) {
    let clients = [deployment.client()];
    store(&clients[0], numbered("user:", 60)).await;
    store(&clients[0], numbered("order:", 10)).await;

    for page_size in [1, 7, 60, 10_000] {
        assert_eq!(
            list_in_pages(&clients, page_size).await,
            numbered("user:", 60)
        );
    }
}

async fn a_page_token_works_on_another_replica(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), replica.client()];
    store(&clients[0], numbered("user:", 100)).await;

    assert_eq!(list_in_pages(&clients, 20).await, numbered("user:", 100));
}

async fn a_prefix_is_literal_text(deployment: Deployment) {
    let client = deployment.client();
    store(&client, ["a1:x", "ab:x", "a:x"]).await;

    for prefix in [
        "a[1]:", "a?:", "a*:", "a\\b:", "a[^x]:", "a[", "a\\", "a{1}",
    ] {
        let key = format!("{prefix}x");
        store(&client, [&key]).await;

        assert_eq!(client.list(prefix).await, [key]);
        assert_eq!(
            remove(&client, remove_prefix(prefix)).await.unwrap(),
            1,
            "{prefix}"
        );
    }
    assert_eq!(client.list("").await, ["a1:x", "a:x", "ab:x"]);
}

async fn one_trailing_star_means_the_same_as_none(deployment: Deployment) {
    let client = deployment.client();
    store(&client, ["a*b", "ab", "b"]).await;

    assert_eq!(client.list("*").await, ["a*b", "ab", "b"]);
    assert_eq!(client.list("a*").await, ["a*b", "ab"]);
    assert_eq!(client.list("a**").await, ["a*b"]);
    assert_eq!(remove(&client, remove_prefix("a**")).await.unwrap(), 1);
    assert_eq!(remove(&client, remove_prefix("a*")).await.unwrap(), 1);
}

async fn scan_gives_the_shortest_form_that_addresses_each_key(deployment: Deployment) {
    let client = deployment.client();
    let doubled = deployment.stored(&deployment.stored("k"));
    // Without its namespace this key would be empty, which addresses nothing.
    let bare = deployment.stored("");
    store(&client, [&deployment.stored("k"), &doubled, &bare]).await;

    assert_eq!(client.list(&deployment.stored("k")).await, ["k"]);
    assert_eq!(client.list("").await, ["k", &bare, &doubled]);
}

async fn scan_refuses_a_bad_page_size_or_token(deployment: Deployment) {
    let mut grpc = deployment.client().grpc();
    let sized = |page_size| pb::ScanRequest {
        page_size,
        ..scan("")
    };
    let garbled = pb::ScanRequest {
        page_token: "not a token".into(),
        ..scan("")
    };

    assert_invalid(grpc.scan(sized(-1)).await, "page_size");
    assert_invalid(grpc.scan(garbled).await, "page_token");
}

async fn remove_prefix_reaches_every_node(deployment: Deployment) {
    let client = deployment.client();
    store(&client, numbered("old:", 1_000)).await;
    store(&client, ["old", "new:1"]).await;

    assert_eq!(remove(&client, remove_prefix("old:")).await.unwrap(), 1_000);

    assert_eq!(client.list("").await, ["new:1", "old"]);
    assert_eq!(remove(&client, remove_prefix("old:")).await.unwrap(), 0);
}

async fn a_dry_run_counts_and_removes_nothing(deployment: Deployment) {
    let client = deployment.client();
    store(&client, numbered("old:", 20)).await;
    let lease = client.ok(get_or_lease("old:loading")).await.lease;

    let dry_run = pb::RemovePrefixRequest {
        dry_run: true,
        ..remove_prefix("old:")
    };

    assert_eq!(remove(&client, dry_run).await.unwrap(), 20);
    assert_eq!(client.list("").await.len(), 20);
    assert!(client.ok(fill("old:loading", &lease, "v")).await.stored);
}

async fn the_whole_namespace_goes_only_with_all(deployment: Deployment) {
    let client = deployment.client();
    let neighbour = deployment.neighbour();
    store(&neighbour.client(), ["k"]).await;

    for prefix in ["", "*", &deployment.stored(""), &deployment.stored("*")] {
        store(&client, ["k"]).await;
        assert_invalid(remove(&client, remove_prefix(prefix)).await, "all");

        let confirmed = pb::RemovePrefixRequest {
            all: true,
            ..remove_prefix(prefix)
        };
        assert_eq!(remove(&client, confirmed).await.unwrap(), 1);
    }
    assert!(neighbour.holds("k").await);
}

async fn keys_that_are_not_utf8_break_neither_call(deployment: Deployment) {
    let client = deployment.client();
    let foreign = [deployment.stored("a").as_bytes(), b"\xC3"].concat();
    deployment
        .redis_on::<()>(&foreign, ("SET", &foreign, "v"))
        .await;
    store(&client, ["ab"]).await;

    assert_eq!(client.list("a").await, ["ab"]);
    remove(&client, remove_prefix("a")).await.unwrap();

    assert!(deployment.stored_keys().await.is_empty());
}

/// Other writes change how far each SCAN of Redis reaches.
#[tokio::test]
async fn small_pages_reach_the_end_of_a_busy_keyspace() {
    const KEYS: usize = 1_200;
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client();
    store(&client, numbered("user:", KEYS)).await;
    let mut request = pb::ScanRequest {
        page_size: 50,
        ..scan("user:")
    };
    let mut listed = Vec::new();

    for round in 0.. {
        let page = client
            .grpc()
            .scan(request.clone())
            .await
            .unwrap()
            .into_inner();
        listed.extend(page.keys);
        assert!(listed.len() < 2 * KEYS, "the listing goes in circles");
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
        store(&client, numbered(&format!("other:{round}:"), 10)).await;
    }

    assert_eq!(BTreeSet::from_iter(listed), numbered("user:", KEYS));
}
