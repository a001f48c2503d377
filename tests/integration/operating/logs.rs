//! What the server writes to standard error.

use serde_json::Value;

use crate::support::{requests::*, *};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";

async fn logging_every_call() -> Deployment {
    Deployment::on_shared_redis(Tallybox::launch().flag("--log-level", "debug")).await
}

#[tokio::test]
async fn by_default_plain_lines_say_where_it_listens_and_which_redis_it_uses() {
    let redis = Redis::start(&[]).await;
    let address = format!("127.0.0.1:{}", free_port());

    let server = Launch::bare()
        .flag("--listen", &address)
        .flag("--redis-url", redis.url())
        .spawn();

    eventually("it says where it listens", async || {
        server.log().contains(&address)
    })
    .await;
    let log = server.log();
    assert!(log.contains(&redis.address().to_string()), "{log}");
    assert!(
        !log.contains(['{', '\x1b']),
        "JSON, or colours off a terminal: {log}"
    );
}

#[tokio::test]
async fn on_request_every_line_is_one_flat_json_object() {
    let deployment = logging_every_call().await;
    deployment.client().call(get("")).await.unwrap_err();

    deployment.server.stop().await;

    for line in deployment.server.log().lines() {
        let event: serde_json::Map<_, _> = serde_json::from_str(line).expect(line);
        assert!(
            ["timestamp", "level", "message"]
                .iter()
                .all(|key| event.contains_key(*key)),
            "{line}"
        );
        assert!(!event.values().any(Value::is_object), "{line}");
    }
}

#[tokio::test]
async fn a_calls_line_has_the_callers_trace_id() {
    let deployment = logging_every_call().await;
    let traceparent = format!("00-{TRACE_ID}-b7ad6b7169203331-01");

    deployment
        .client()
        .with_header("traceparent", &traceparent)
        .ok(get("k"))
        .await;

    let line = eventually_some("the call is logged", async || {
        let log = deployment.server.log();
        let line = log.lines().find(|line| line.contains(TRACE_ID))?;
        serde_json::from_str::<Value>(line).ok()
    })
    .await;
    assert_eq!(line["trace_id"], TRACE_ID);
    assert_eq!(line["rpc"], "Get");
}

#[tokio::test]
async fn keys_values_and_headers_stay_out_of_the_log() {
    let deployment = logging_every_call().await;
    let client = deployment.client().with_header("traceparent", "private");

    client.ok(set("private\nline", "private")).await;
    client.call(incr("private\nline")).await.unwrap_err();
    client
        .in_namespace("private\"name")
        .call(get("k"))
        .await
        .unwrap_err();

    deployment.server.stop().await;
    assert!(
        !deployment.server.log().contains("private"),
        "{}",
        deployment.server.log()
    );
}
