//! Read-through on a bad day: tags, slow and failing loaders, and many keys at once.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use tallybox::client::{Client, Error, ErrorReason, Loading, Result, Ttl};
use tokio::{sync::Barrier, time::sleep};

use super::{both_ways, connect};
use crate::support::{DAY, Deployment, HOUR, PATIENCE, assert_about, eventually, in_time, millis};

type Failure = Box<dyn std::error::Error>;

#[tokio::test]
async fn an_entry_is_loaded_again_once_any_of_its_tags_is_invalidated() {
    both_ways(async |client| {
        let (pages, loads) = (client.cache::<u64>().tags(["site"]), Cell::new(0));
        let loader = async |loading: Loading| {
            loading.tag(["product:7"]).await?;
            Result::<_>::Ok(loads.replace(loads.get() + 1))
        };

        for (tag, version) in [("site", 0), ("product:7", 1), ("other", 2), ("other", 2)] {
            assert_eq!(
                pages.get_or_load_with("page", HOUR, loader).await.unwrap(),
                version
            );
            assert_eq!(
                client.invalidate_tags([tag]).await.unwrap(),
                u64::from(tag != "other")
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_load_that_outlasts_its_lease_is_stored() {
    let deployment = Deployment::standalone().await;
    let cache = connect(&deployment)
        .await
        .cache::<u64>()
        .lease_ttl(millis(600));
    let slow = async || {
        sleep(millis(900)).await;
        Result::<_>::Ok(7)
    };

    // On a busy machine a renewal can come too late.
    eventually("a slow load is stored", async || {
        cache.get_or_load("k", HOUR, slow).await.unwrap();
        deployment.holds("k").await
    })
    .await;
}

#[tokio::test]
async fn of_twenty_who_miss_while_the_database_is_down_one_tries() {
    let deployment = Deployment::standalone().await;
    let cache = connect(&deployment)
        .await
        .cache::<u64>()
        .wait(PATIENCE)
        .share_failures(HOUR);
    let loads = Cell::new(0);
    let failing = async || -> Result<u64, Failure> {
        loads.set(loads.get() + 1);
        deployment.wait_for_gauge("tallybox_waiters", 19).await;
        Err("the database is down".into())
    };

    let outcomes = join_all((0..20).map(|_| cache.get_or_load("k", HOUR, failing))).await;

    let errors: Vec<_> = outcomes.into_iter().map(Result::unwrap_err).collect();
    assert!(
        errors
            .iter()
            .all(|error| error.to_string().contains("the database is down"))
    );
    let shared = errors
        .iter()
        .filter_map(|error| error.downcast_ref::<Error>()?.next_load_in());
    assert_eq!((shared.count(), loads.get()), (19, 1));
}

#[tokio::test]
async fn a_stale_entry_is_served_through_an_outage() {
    both_ways(async |client| {
        let (cache, loads) = (
            client.cache::<u64>().stale_for(DAY).share_failures(HOUR),
            Cell::new(0),
        );
        let works_once = async || -> Result<u64, Failure> {
            match loads.replace(loads.get() + 1) {
                0 => Ok(7),
                _ => Err("the database is down".into()),
            }
        };

        for _ in 0..4 {
            assert_eq!(
                cache.get_or_load("k", millis(1), works_once).await.unwrap(),
                7
            );
            sleep(millis(3)).await;
        }

        assert_eq!(loads.get(), 2);
        let Ok(Ttl::Expires(left)) = client.ttl("k").await else {
            panic!("no TTL")
        };
        assert_about(left, DAY);
    })
    .await;
}

fn lengths(keys: &[String]) -> Result<Vec<u64>> {
    Ok(keys.iter().map(|key| key.len() as u64).collect())
}

#[tokio::test]
async fn one_call_of_the_loader_gets_all_the_keys_that_are_missing() {
    both_ways(async |client| {
        let cache = client
            .cache::<u64>()
            .tags_by_key(|key| vec![format!("tag:{key}")]);
        let asked = RefCell::new(Vec::new());
        let loader = async |mut keys: Vec<String>| {
            let values = lengths(&keys);
            keys.sort();
            asked.borrow_mut().push(keys);
            values
        };

        assert_eq!(
            cache
                .get_many_or_load(&["a", "bb", "a"], HOUR, loader)
                .await
                .unwrap(),
            [1, 2, 1]
        );
        client.invalidate_tags(["tag:bb"]).await.unwrap();
        assert_eq!(
            cache
                .get_many_or_load(&["ccc", "a", "bb"], HOUR, loader)
                .await
                .unwrap(),
            [3, 1, 2]
        );

        assert_eq!(asked.take(), [["a", "bb"], ["bb", "ccc"]]);
        let too_few = cache
            .get_many_or_load(&["d"], HOUR, async |_| lengths(&[]))
            .await;
        assert_eq!(too_few.unwrap_err().reason(), ErrorReason::InvalidField);
    })
    .await;
}

#[tokio::test]
async fn two_callers_that_each_need_the_others_key_both_finish() {
    let deployment = Deployment::standalone().await;
    let (client, both_loading) = (connect(&deployment).await, Barrier::new(2));
    let is_loading = Cell::new(false);
    let read = async |client: &Client, keys: &[&str]| {
        let loader = async |keys: Vec<String>| {
            is_loading.set(true);
            both_loading.wait().await;
            lengths(&keys)
        };
        client
            .cache::<u64>()
            .lease_ttl(HOUR)
            .wait(PATIENCE)
            .get_many_or_load(keys, HOUR, loader)
            .await
            .unwrap()
    };
    // The first caller leases `a`, and finds `bb` taken. The second then gets that.
    let taken = client
        .get_or_lease("bb")
        .lease_ttl(HOUR)
        .await
        .unwrap()
        .lease
        .unwrap();
    let second = async {
        eventually("the first caller loads", async || is_loading.get()).await;
        client.release_lease("bb", taken).await.unwrap();
        read(&client, &["bb", "a"]).await
    };
    let first = read(&client, &["a", "bb"]);

    let values = in_time("both", async { tokio::join!(first, second) }).await;

    assert_eq!(values, (vec![1, 2], vec![2, 1]));
}
