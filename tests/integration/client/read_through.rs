//! `get_or_load`, for keys and for hash fields.

use std::{cell::Cell, future, time::Duration};

use futures_util::future::try_join_all;
use tallybox::client::{Cache, Client, Code, Error, ErrorReason, Ttl};
use tokio::{sync::oneshot, task::JoinHandle};

use super::connect;
use crate::support::{Deployment, HOUR, PATIENCE, millis};

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the database is down")]
    Database,
    #[error(transparent)]
    Cache(#[from] Error),
}

type Loaded = Result<u64, Failure>;

async fn start() -> (Deployment, Client, Cache<u64>) {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    let cache = client.cache().lease_ttl(HOUR).wait(PATIENCE);
    (deployment, client, cache)
}

/// Reads through the key `k`, or else the given field of the hash `h`.
async fn load(
    cache: &Cache<u64>,
    field: Option<&str>,
    loader: impl Future<Output = Loaded>,
) -> Loaded {
    match field {
        Some(field) => cache.hget_or_load("h", field, HOUR, || loader).await,
        None => cache.get_or_load("k", HOUR, || loader).await,
    }
}

const KEY_AND_FIELD: [Option<&str>; 2] = [None, Some("f")];

/// Starts a loader that never finishes, and waits until it holds the lease.
async fn hang(cache: &Cache<u64>, field: Option<&'static str>) -> JoinHandle<Loaded> {
    let (cache, (started, has_started)) = (cache.clone(), oneshot::channel());
    let loader = async {
        started.send(()).unwrap();
        future::pending().await
    };
    let task = tokio::spawn(async move { load(&cache, field, loader).await });
    has_started.await.unwrap();
    task
}

#[tokio::test]
async fn of_many_who_miss_on_two_replicas_one_loads() {
    let (deployment, client, cache) = start().await;
    let replica = deployment.replica().await;
    let caches = [cache, connect(&replica).await.cache().lease_ttl(HOUR)];

    for field in KEY_AND_FIELD {
        let loads = Cell::new(0);
        let loader = async || {
            loads.set(loads.get() + 1);
            tokio::time::sleep(millis(50)).await;
            Ok(7)
        };
        let callers = caches
            .iter()
            .cycle()
            .take(40)
            .map(|cache| load(cache, field, loader()));

        assert_eq!(try_join_all(callers).await.unwrap(), [7; 40]);
        assert_eq!(loads.get(), 1);
    }
    for key in ["k", "h"] {
        assert!(matches!(client.ttl(key).await, Ok(Ttl::Expires(_))));
    }
}

#[tokio::test]
async fn a_loader_that_fails_releases_its_lease() {
    let (_deployment, _, cache) = start().await;
    let impatient = cache.wait(Duration::ZERO);

    for field in KEY_AND_FIELD {
        let failed = load(&impatient, field, async { Err(Failure::Database) }).await;

        assert!(matches!(failed, Err(Failure::Database)));
        assert_eq!(load(&impatient, field, async { Ok(2) }).await.unwrap(), 2);
    }
}

#[tokio::test]
async fn a_loader_that_is_cancelled_releases_its_lease() {
    let (_deployment, _, cache) = start().await;

    for field in KEY_AND_FIELD {
        hang(&cache, field).await.abort();

        assert_eq!(load(&cache, field, async { Ok(2) }).await.unwrap(), 2);
    }
}

#[tokio::test]
async fn a_wait_that_runs_out_fails_instead_of_loading_as_well() {
    let (_deployment, _, cache) = start().await;
    let _holder = hang(&cache, None).await;

    let outcome = load(&cache.wait(millis(30)), None, async { Ok(2) }).await;

    assert!(
        matches!(outcome, Err(Failure::Cache(error)) if error.code() == Code::DeadlineExceeded)
    );
}

#[tokio::test]
async fn a_value_deleted_during_its_load_is_returned_but_not_stored() {
    let (_deployment, client, cache) = start().await;

    let loaded = load(&cache, None, async { Ok(client.del(["k"]).await? + 7) }).await;

    assert_eq!(loaded.unwrap(), 7);
    assert_eq!(cache.get("k").await.unwrap(), None);
}

#[tokio::test]
async fn an_entry_that_does_not_decode_is_loaded_again() {
    let (_deployment, client, cache) = start().await;

    for cache in [cache.clone(), cache.refresh_before(HOUR * 2)] {
        client.set("k", "not a number").ttl(HOUR).await.unwrap();

        assert_eq!(load(&cache, None, async { Ok(7) }).await.unwrap(), 7);
        assert_eq!(cache.get("k").await.unwrap(), Some(7));
    }
}

#[tokio::test]
async fn a_key_near_its_end_is_refreshed_by_one_caller_while_others_read() {
    let (_deployment, client, cache) = start().await;
    let cache = cache.refresh_before(HOUR * 2);
    cache.set("k", &1, HOUR).await.unwrap();

    let after_failure = load(&cache, None, async { Err(Failure::Database) }).await;
    let refreshed = cache.get_or_load("k", HOUR * 3, || async { Ok(2) }).await;
    client.expire("k", HOUR).await.unwrap();
    let _refresher = hang(&cache, None).await;
    let meanwhile = load(&cache, None, async { Ok(3) }).await;

    assert_eq!(
        [after_failure, refreshed, meanwhile].map(Result::unwrap),
        [1, 2, 2]
    );
}

#[tokio::test]
async fn a_value_too_large_to_cache_is_still_returned_to_each_caller() {
    let (_deployment, client, _) = start().await;
    let cache = client.raw_cache().lease_ttl(HOUR).wait(PATIENCE);

    for _ in 0..2 {
        let loader = || async { Ok::<_, Error>(vec![0; 5 << 20].into()) };

        assert_eq!(
            cache.get_or_load("k", HOUR, loader).await.unwrap().len(),
            5 << 20
        );
    }
}

#[tokio::test]
async fn a_ttl_that_could_never_be_stored_is_reported() {
    let (_deployment, _, cache) = start().await;

    let outcome = cache
        .get_or_load("k", Duration::ZERO, || async { Ok::<_, Error>(1) })
        .await;

    assert_eq!(outcome.unwrap_err().reason(), ErrorReason::InvalidField);
}
