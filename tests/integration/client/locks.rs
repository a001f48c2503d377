//! A lock that renews itself.

use std::future::pending;

use super::{both_ways, builder_at, connect};
use crate::support::{
    Deployment, HOUR, PATIENCE, Proxy, eventually, eventually_some, in_time, millis, secs,
};

#[tokio::test]
async fn places_are_given_back_when_released_or_dropped() {
    both_ways(async |client| {
        let place = || client.lock("k").limit(2).ttl(HOUR);
        let (first, second) = (
            place().await.unwrap().unwrap(),
            place().await.unwrap().unwrap(),
        );
        assert!(first.is_held() && first.fence() < second.fence());
        assert!(place().await.unwrap().is_none());
        assert_eq!(first.while_held(async { 7 }).await, Some(7));

        assert!(first.release().await.unwrap());
        drop(second);

        let (third, fourth) = tokio::join!(place().wait(PATIENCE), place().wait(PATIENCE));
        assert!(third.unwrap().is_some() && fourth.unwrap().is_some());
    })
    .await;
}

#[tokio::test]
async fn a_lock_is_renewed_until_it_is_found_gone() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    // On a busy machine a renewal can come too late.
    let lock = eventually_some("a lock outlives its TTL", async || {
        let lock = client.lock("k").ttl(secs(1)).await.unwrap()?;
        lock.while_held(tokio::time::sleep(millis(1_200))).await?;
        client.lock("k").await.unwrap().is_none().then_some(lock)
    });
    let lock = lock.await;

    let places = &deployment.helper_keys().await[0];
    deployment.redis_on::<()>(places, ("DEL", places)).await;

    assert_eq!(
        in_time("the loss", lock.while_held(pending::<()>())).await,
        None
    );
    assert!(!lock.is_held());
}

#[tokio::test]
async fn a_holder_that_is_cut_off_knows_before_another_takes_over() {
    let deployment = Deployment::standalone().await;
    let proxy = Proxy::to(deployment.server.address()).await;
    let remote = builder_at(proxy.address(), &deployment)
        .connect()
        .await
        .unwrap();
    let lock = eventually_some("a lock", async || {
        remote.lock("k").ttl(secs(1)).await.unwrap()
    })
    .await;

    proxy.silence_connections();

    let client = connect(&deployment).await;
    eventually("another takes over", async || {
        client.lock("k").await.unwrap().is_some()
    })
    .await;
    assert!(!lock.is_held());
    in_time("the loss", lock.lost()).await;
}
