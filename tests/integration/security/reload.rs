//! Changing clients and tokens under a running server.

use std::fs;

use tonic::Code;

use crate::support::{requests::*, *};

const FAILURES: &str = "tallybox_reload_failures_total";

fn writer(name: &str) -> String {
    client_table(name, name, &["*"], "write")
}

async fn serving(config: String) -> Deployment {
    Deployment::on_shared_redis(Tallybox::launch().config(config)).await
}

fn rewrite(deployment: &Deployment, config: &str) {
    deployment.server.home.write(Tallybox::CONFIG_FILE, config);
}

async fn with_token_file(folder: &Scratch, token: &str) -> Deployment {
    let file = format!("token_file = '{}'", folder.write("token", token).display());
    serving(writer("rotated").replace("token = 'rotated'", &file) + &writer("steady")).await
}

async fn wait_until_refused(client: &Client) {
    let refusal = eventually_some("the client is refused", async || {
        client.call(get("k")).await.err()
    })
    .await;
    assert_eq!(refusal.code(), Code::Unauthenticated);
}

#[tokio::test]
async fn a_rotated_token_takes_over_while_other_calls_and_streams_go_on() {
    let folder = Scratch::new();
    let deployment = with_token_file(&folder, "old").await;
    let [old, new, steady] =
        ["old", "new", "steady"].map(|token| deployment.client().with_token(token));
    old.ok(get("k")).await;
    let mut pipeline = Pipeline::open(&steady).await;

    folder.write("token", "new\n");

    eventually("the new token works", async || {
        steady.ok(get("k")).await;
        new.call(get("k")).await.is_ok()
    })
    .await;
    assert_fails(
        old.call(get("k")).await,
        Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
    pipeline.send(operations![get("k")]);
    assert_eq!(pipeline.next().await.unwrap().results.len(), 1);
}

#[tokio::test]
async fn a_token_file_that_is_removed_revokes_that_client_alone() {
    let folder = Scratch::new();
    let deployment = with_token_file(&folder, "old").await;

    fs::remove_file(folder.path().join("token")).unwrap();

    wait_until_refused(&deployment.client().with_token("old")).await;
    deployment.client().with_token("steady").ok(get("k")).await;
    eventually("the failure is counted", async || {
        deployment.server.metric(FAILURES, &[]).await > 0.0
    })
    .await;
}

#[tokio::test]
async fn a_revoked_clients_streams_end() {
    let deployment = serving(writer("revoked") + &writer("steady")).await;
    let [revoked, steady] =
        ["revoked", "steady"].map(|token| deployment.client().with_token(token));
    let mut subscriber = Subscriber::new(&revoked, subscribe(&["news"], &[])).await;
    let mut pipeline = Pipeline::open(&revoked).await;
    let mut bystander = Subscriber::new(&steady, subscribe(&["news"], &[])).await;
    steady.ok(patient_lease("k")).await;

    let (waited, ()) = tokio::join!(
        in_time("the wait", revoked.call(patient_lease("k"))),
        async {
            deployment.wait_for_gauge("tallybox_waiters", 1).await;
            rewrite(&deployment, &writer("steady"));
        }
    );

    assert_fails(waited, Code::Unauthenticated, "INVALID_CREDENTIAL", "");
    assert_fails(
        subscriber.try_next().await,
        Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
    assert_fails(
        pipeline.next().await,
        Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
    steady.ok(publish("news", "still here")).await;
    assert!(bystander.try_next().await.is_ok());
}

#[tokio::test]
async fn a_revoked_clients_reflection_stream_ends() {
    let deployment = serving(writer("revoked") + &writer("steady")).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let method = "grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    let (answer, _questions) = peer
        .open(method, &[("authorization", "Bearer revoked")])
        .unwrap();
    deployment
        .wait_for_gauge("tallybox_calls_in_flight", 1)
        .await;

    rewrite(&deployment, &writer("steady"));

    let end = in_time("the stream ends", answer.outcome()).await;
    assert_fails(end, Code::Unauthenticated, "INVALID_CREDENTIAL", "");
}

#[tokio::test]
async fn a_stream_ends_when_its_client_loses_the_namespace() {
    let deployment = serving(writer("moved")).await;
    let mut subscriber = Subscriber::new(
        &deployment.client().with_token("moved"),
        subscribe(&["news"], &[]),
    )
    .await;

    rewrite(
        &deployment,
        &client_table("moved", "moved", &["elsewhere"], "write"),
    );

    assert_fails(
        subscriber.try_next().await,
        Code::PermissionDenied,
        "NAMESPACE_DENIED",
        "",
    );
}

#[tokio::test]
async fn an_open_pipeline_cannot_write_once_its_client_is_a_reader() {
    let deployment = serving(writer("demoted")).await;
    let client = deployment.client().with_token("demoted");
    let mut pipeline = Pipeline::open(&client).await;

    rewrite(
        &deployment,
        &client_table("demoted", "demoted", &["*"], "read"),
    );
    eventually("writes are denied", async || {
        client.call(incr("other")).await.is_err()
    })
    .await;
    pipeline.send(operations![incr("k")]);

    let answer = format!("{:?}", pipeline.next().await);
    assert!(answer.contains("write access"), "{answer}");
    assert!(!client.ok(get("k")).await.found);
}

#[tokio::test]
async fn a_broken_file_leaves_the_clients_as_they_were_until_it_is_mended() {
    let deployment = serving(writer("steady")).await;

    rewrite(&deployment, "[[clients]\n");

    eventually("the failure is counted", async || {
        deployment.server.metric(FAILURES, &[]).await > 0.0
    })
    .await;
    eventually("the failure is logged", async || {
        deployment.server.log().contains("line 1")
    })
    .await;
    deployment.client().with_token("steady").ok(get("k")).await;

    rewrite(&deployment, &writer("added"));

    let added = deployment.client().with_token("added");
    eventually("the new client works", async || {
        added.call(get("k")).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn removing_the_last_client_does_not_open_the_server() {
    let deployment = serving(writer("last")).await;

    rewrite(&deployment, "workers = 1");

    wait_until_refused(&deployment.client().with_token("last")).await;
    assert_fails(
        deployment.client().call(get("k")).await,
        Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
}

#[tokio::test]
async fn adding_the_first_client_closes_the_server() {
    let deployment = serving(String::new()).await;

    rewrite(&deployment, &writer("first"));

    wait_until_refused(&deployment.client()).await;
    assert!(
        deployment
            .client()
            .with_token("first")
            .call(get("k"))
            .await
            .is_ok()
    );
}

#[tokio::test]
async fn a_change_that_needs_a_restart_is_pointed_out() {
    let deployment = serving(writer("steady")).await;

    rewrite(
        &deployment,
        &format!("default_ttl = '1h'\n{}", writer("steady")),
    );

    let warning = "settings other than [[clients]] and policies have changed, and need a restart";
    assert_eq!(
        deployment.server.wait_for_log(warning).await["level"],
        "WARN"
    );
}
