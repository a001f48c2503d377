//! Reaching one Redis: addresses, users and databases.

use super::*;
use crate::support::{Backend, Scratch, catalog};

#[tokio::test]
async fn a_url_gives_the_user_the_password_and_the_database() {
    let folder = Scratch::new();
    let socket = folder.path().join("redis.sock").display().to_string();
    let redis = Redis::start(&["--unixsocket", &socket, "--requirepass", "root"]).await;
    redis
        .run::<()>((
            "ACL",
            "SETUSER",
            "app",
            "on",
            ">p@ss/word",
            "~*",
            "&*",
            "+@all",
        ))
        .await;

    let address = redis.address();
    let urls = [
        format!("redis://:root@{address}"),
        format!("redis://app:p%40ss%2Fword@{address}/1"),
        format!("unix://{socket}?db=2&user=app&pass=p%40ss%2Fword"),
    ];
    for (database, url) in urls.iter().enumerate() {
        let server = serve(url).await;
        assert_eq!(server.client().ok(incr("visits")).await.value, 1, "{url}");

        let keys = redis.info(&format!("db{database}")).await.unwrap();
        assert!(keys.starts_with("keys=1,"), "{keys}");
        assert!(!server.log().contains("p@ss") && !server.log().contains("p%40ss"));
    }
}

#[tokio::test]
async fn a_wrong_or_missing_password_stops_the_start() {
    let redis = Redis::start(&["--requirepass", "right"]).await;

    for credentials in [":hunter2@", "nobody:hunter2@", ""] {
        let url = format!("redis://{credentials}{}", redis.address());
        let output = Tallybox::launch()
            .flag("--redis-url", url)
            .fails_to_start()
            .await;

        assert!(output.contains("password"), "{output}");
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[tokio::test]
async fn an_unreachable_redis_does_not_stop_the_start() {
    let mut redis = Redis::start(&[]).await;
    redis.stop().await;

    let server = serve(&redis.url()).await;
    assert!(!server.is_serving().await);
    assert_unavailable(server.client().call(incr("visits")).await);

    redis.restart().await;
    server.wait_until_serving(true).await;
    assert_eq!(server.client().ok(incr("visits")).await.value, 1);
}

#[tokio::test]
async fn a_user_confined_to_the_namespace_can_use_every_feature() {
    // Managed services take these commands away altogether.
    let removed = ["CLIENT", "CONFIG", "KEYS", "DEBUG"];
    for topology in TOPOLOGIES {
        let backend = Backend::start(topology, &[]).await;
        for node in &backend.nodes {
            let rules = [
                "on",
                ">secret",
                "~default:*",
                "&default:*",
                "+@all",
                "-@dangerous",
            ];
            let denials: Vec<_> = removed
                .iter()
                .map(|command| format!("-{command}"))
                .collect();
            node.run::<()>(("ACL", "SETUSER", "app", &rules, denials))
                .await;
        }
        let server = serve(&backend.url().replace("://", "://app:secret@")).await;

        use_every_feature(&server).await;

        assert!(server.is_serving().await);
    }
}

async fn use_every_feature(server: &Tallybox) {
    for route in Route::ALL {
        let client = server.client().through(route);
        for operation in catalog::all(&format!("{route:?}")) {
            let result = client.run(operation.clone()).await;
            assert!(result.is_ok(), "{route:?}, {operation:?}: {result:?}");
        }
    }

    let client = server.client();
    let lease = client.ok(get_or_lease("page")).await.lease;
    assert!(client.ok(fill("page", &lease, "text")).await.stored);
    assert_eq!(client.list("pa").await, ["page"]);
    let removed = client
        .grpc()
        .remove_prefix(remove_prefix("pa"))
        .await
        .unwrap();
    assert_eq!(removed.into_inner().deleted, 1);
    assert!(Listener::on(server).await.hears().await);
}
