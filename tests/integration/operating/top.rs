//! Who causes the load: metrics by client, and the busiest keys.

use tallybox::pb::{self, Algorithm, admin_service_client::AdminServiceClient};
use tonic::{Code, Request, Status};

use crate::support::{requests::*, *};

async fn two_teams() -> Deployment {
    let tables = [
        client_table("root", "root", &["*"], "admin"),
        client_table("shop", "shop", &["top-shop"], "admin"),
        client_table("blog", "blog", &["top-blog"], "write"),
    ];
    let launch = Tallybox::launch().config(tables.concat());
    Deployment::start(Backend::standalone(&[]).await, launch).await
}

async fn top(
    server: &Tallybox,
    token: &str,
    namespace: &str,
    limit: i32,
) -> Result<pb::TopResponse, Status> {
    let namespace = namespace.into();
    let mut request = Request::new(pb::TopRequest { namespace, limit });
    let bearer = format!("Bearer {token}").parse().unwrap();
    request.metadata_mut().insert("authorization", bearer);
    let response = AdminServiceClient::new(server.channel()).top(request).await;
    response.map(tonic::Response::into_inner)
}

fn keys(entries: &[pb::TopEntry]) -> Vec<String> {
    let name = |entry: &pb::TopEntry| format!("{}:{}", entry.namespace, entry.key);
    entries.iter().map(name).collect()
}

#[tokio::test]
async fn top_names_the_busiest_largest_and_most_denied_keys_of_the_callers_namespaces() {
    let deployment = two_teams().await;
    let server = &deployment.server;
    let [shop, blog] = ["shop", "blog"].map(|token| server.client().with_token(token));
    let once = rule(Algorithm::FixedWindow, 1, HOUR);
    shop.ok(set("large", &"v".repeat(100_000))).await;
    for route in Route::ALL {
        let client = shop.clone().through(route);
        client.ok(mget(&["hot"; 10])).await;
        client.ok(rate_limit("abuser", &[&once])).await;
    }
    blog.ok(mget(&["hotter"; 100])).await;

    let everything = top(server, "root", "", 2).await.unwrap();
    let own = top(server, "shop", "", 1).await.unwrap();

    assert_eq!(
        keys(&everything.by_calls),
        ["top-blog:hotter", "top-shop:hot"]
    );
    assert_eq!(keys(&own.by_calls), ["top-shop:hot"]);
    assert_eq!(keys(&own.by_bytes), ["top-shop:large"]);
    assert_eq!(keys(&own.by_denials), ["top-shop:abuser"]);
    let named = top(server, "root", "top-blog", 0).await.unwrap();
    assert_eq!(keys(&named.by_calls), ["top-blog:hotter"]);
    assert!(!server.metrics().await.contains("hotter"));
}

#[tokio::test]
async fn top_needs_admin_access_to_the_namespace() {
    let deployment = two_teams().await;
    let server = &deployment.server;

    let denied = Code::PermissionDenied;
    assert_fails(
        top(server, "blog", "", 0).await,
        denied,
        "ACCESS_DENIED",
        "admin",
    );
    assert_fails(
        top(server, "shop", "top-blog", 0).await,
        denied,
        "NAMESPACE_DENIED",
        "top-blog",
    );
    assert_invalid(top(server, "root", "", 101).await, "limit");
}

#[tokio::test]
async fn metrics_name_the_client_and_the_namespace() {
    let deployment = two_teams().await;
    let server = &deployment.server;
    let [shop, blog] = ["shop", "blog"].map(|token| server.client().with_token(token));

    shop.ok(set("k", &"v".repeat(1000))).await;
    shop.ok(get("k")).await;
    blog.call(get("")).await.unwrap_err();

    let of = async |name, client: &str, label| {
        let namespace = format!("top-{client}");
        server
            .metric(
                name,
                &[("client", client), ("namespace", &namespace), label],
            )
            .await
    };
    assert_eq!(
        of("tallybox_calls_total", "shop", ("rpc", "Get")).await,
        1.0
    );
    assert_eq!(
        of("tallybox_lookups_total", "shop", ("result", "hit")).await,
        1.0
    );
    assert_eq!(
        of("tallybox_errors_total", "blog", ("rpc", "Get")).await,
        1.0
    );
    assert_eq!(
        of("tallybox_errors_total", "shop", ("rpc", "Get")).await,
        0.0
    );
    for direction in ["received", "sent"] {
        let bytes = of("tallybox_bytes_total", "shop", ("direction", direction)).await;
        assert!((1000.0..1100.0).contains(&bytes), "{bytes} {direction}");
    }
}
