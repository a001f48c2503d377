//! A Redis that evicts, and namespaces on deployments of their own.

use super::*;

const EVICTING: [&str; 4] = ["--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru"];

fn cache_beside(counts: &Redis, pages: &Redis) -> Launch {
    Tallybox::launch().config(format!(
        "[[backends]]\nname = 'counts'\nurl = '{}'\n\
         [[backends]]\nname = 'pages'\nurl = '{}'\ngroup = 'cache'\nallow_eviction = true\n\
         [namespaces.pages]\nbackend_group = 'cache'\n",
        counts.url(),
        pages.url()
    ))
}

#[tokio::test]
async fn a_redis_that_evicts_stops_the_start_unless_that_is_allowed() {
    let redis = Redis::start(&EVICTING).await;
    let launch = Tallybox::launch().flag("--redis-url", redis.url());

    let refusal = launch.fails_to_start().await;
    for named in [
        "volatile-lru",
        "noeviction",
        "allow_eviction",
        "backend_group",
    ] {
        assert!(refusal.contains(named), "{refusal}");
    }

    let server = launch.arg("--allow-eviction").start().await;
    assert_eq!(server.backends().await[0].eviction, "volatile-lru");
    assert_eq!(server.metric("tallybox_backend_evicts", &[]).await, 0.0);
}

#[tokio::test]
async fn a_redis_that_begins_to_evict_is_reported() {
    let redis = Redis::start(&["--maxmemory-policy", "allkeys-lfu"]).await;
    let server = serve(&redis.url()).await;
    assert_eq!(server.backends().await[0].eviction, "none");

    redis
        .run::<()>(("CONFIG", "SET", "maxmemory", "100mb"))
        .await;

    eventually("the metric and the log say so", async || {
        server.metric("tallybox_backend_evicts", &[]).await == 1.0
            && server.log().contains("allkeys-lfu")
    })
    .await;
    assert_eq!(server.backends().await[0].eviction, "allkeys-lfu");
}

#[tokio::test]
async fn each_namespace_lives_on_its_group_and_fails_with_it_alone() {
    let (counts, pages) = tokio::join!(Redis::start(&[]), Redis::start(&EVICTING));
    let server = cache_beside(&counts, &pages).start().await;
    let (counting, caching) = (server.client(), server.client().in_namespace("pages"));
    let mut subscriber = Subscriber::new(&caching, subscribe(&["news"], &[])).await;

    counting.ok(incr("visits")).await;
    caching.ok(set("home", "html")).await;
    caching.ok(publish("news", "hello")).await;

    assert_eq!(
        counts.run::<Vec<String>>(("KEYS", "*")).await,
        ["default:visits"]
    );
    assert_eq!(
        pages.run::<Vec<String>>(("KEYS", "*")).await,
        ["pages:home"]
    );
    assert_eq!(caching.list("").await, ["home"]);
    assert!(subscriber.next().await == crate::support::message("news", "hello"));
    assert!(server.backends().await.iter().all(|backend| backend.active));

    counts.kill().await;
    eventually("the group is down", async || {
        server.backends().await.iter().any(|it| !it.healthy)
    })
    .await;
    assert_unavailable(counting.call(get("visits")).await);
    assert!(caching.ok(get("home")).await.found && server.is_serving().await);
}

#[tokio::test]
async fn a_group_that_no_backend_is_in_is_refused_by_name() {
    let launch = Tallybox::launch().config("namespaces.pages.backend_group = 'cahce'");

    let refusal = launch.arg("check").fails_to_start().await;

    assert!(
        refusal.contains("cahce") && refusal.contains("pages"),
        "{refusal}"
    );
}

#[tokio::test]
async fn deployments_on_two_databases_do_not_hear_each_other() {
    let redis = Redis::start(&[]).await;
    let urls = ["0", "1", "2"].map(|database| format!("{}/{database}", redis.url()));
    let servers = futures_util::future::join_all(urls.iter().map(|url| serve(url))).await;
    let mut subscribers = Vec::new();
    for (server, url) in servers.iter().zip(&urls) {
        for request in [subscribe(&["news"], &[]), subscribe(&[], &["ne"])] {
            subscribers.push((url, Subscriber::new(&server.client(), request).await));
        }
    }

    for (server, url) in servers.iter().zip(&urls) {
        server.client().ok(publish("news", url)).await;
    }

    let channels: Vec<Vec<u8>> = redis.run(("PUBSUB", "CHANNELS", "default:news")).await;
    assert_eq!(channels.len(), 1, "database 0 keeps the plain name");
    for (url, mut subscriber) in subscribers {
        assert!(subscriber.next().await == crate::support::message("news", url));
    }
}
