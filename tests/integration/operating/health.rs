//! Readiness and liveness.

use tonic::Code;

use crate::support::{ServingStatus::*, *};

const READINESS: [&str; 2] = ["", "tallybox.v1.CacheService"];

async fn on_its_own_redis() -> (Redis, Launch) {
    let redis = Redis::start(&[]).await;
    let launch = Tallybox::launch()
        .flag("--redis-url", redis.url())
        .flag("--health-interval", "20ms");
    (redis, launch)
}

#[tokio::test]
async fn readiness_follows_redis_and_liveness_does_not() {
    let (mut redis, launch) = on_its_own_redis().await;
    let server = launch.start().await;
    let channel = server.channel();
    let mut watch = HealthWatch::open(&channel, "").await;
    assert_eq!(watch.next().await, Some(Serving));

    redis.kill().await;

    assert_eq!(watch.next().await, Some(NotServing));
    for service in READINESS {
        assert_eq!(check_health(&channel, service).await.unwrap(), NotServing);
    }
    assert_eq!(check_health(&channel, "liveness").await.unwrap(), Serving);

    redis.restart().await;

    assert_eq!(watch.next().await, Some(Serving));
    for service in READINESS {
        assert_eq!(check_health(&channel, service).await.unwrap(), Serving);
    }
}

#[tokio::test]
async fn a_redis_that_does_not_answer_is_not_ready() {
    let (redis, launch) = on_its_own_redis().await;
    let server = launch.flag("--redis-timeout", "300ms").start().await;
    let channel = server.channel();

    redis.pause();

    eventually("NOT_SERVING", async || {
        check_health(&channel, "").await.unwrap() == NotServing
    })
    .await;
    assert_eq!(check_health(&channel, "liveness").await.unwrap(), Serving);
}

#[tokio::test]
async fn a_server_that_starts_before_redis_becomes_ready_after_it() {
    let (mut redis, launch) = on_its_own_redis().await;
    redis.kill().await;
    let server = launch.start().await;
    let mut watch = HealthWatch::open(&server.channel(), "").await;
    assert_eq!(watch.next().await, Some(NotServing));

    redis.restart().await;

    assert_eq!(watch.next().await, Some(Serving));
}

#[tokio::test]
async fn an_unknown_service_is_answered_as_the_protocol_says() {
    let deployment = Deployment::standalone().await;
    let channel = deployment.server.channel();

    let checked = check_health(&channel, "other").await;
    let watched = HealthWatch::open(&channel, "other").await.next().await;

    assert_eq!(checked.unwrap_err().code(), Code::NotFound);
    assert_eq!(watched, Some(ServiceUnknown));
}

#[tokio::test]
async fn the_health_command_exits_with_zero_only_while_the_service_is_serving() {
    let (redis, launch) = on_its_own_redis().await;
    let server = launch.start().await;
    let readiness = Launch::bare()
        .arg("health")
        .env("TALLYBOX_LISTEN", server.address().to_string());
    let liveness = readiness.clone().flag("--service", "liveness");
    assert!(readiness.run().await.0.success());

    redis.kill().await;

    eventually("the probe fails", async || {
        !readiness.run().await.0.success()
    })
    .await;
    assert!(readiness.fails_to_start().await.contains("NOT_SERVING"));
    assert!(liveness.run().await.0.success());

    server.kill().await;

    assert_eq!(liveness.run().await.0.code(), Some(1));
}
