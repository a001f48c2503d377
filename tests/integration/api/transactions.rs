//! Transaction and its guards.

use futures_util::future::join_all;
use tallybox::pb::{self, Operation, guard::Condition, operation_result::Response};
use tonic::{Code, Status};

use crate::support::{requests::*, *};

on_every_topology!(
    operations_run_only_if_every_guard_holds,
    guards_alone_tell_whether_they_hold,
    an_operation_sees_those_before_it,
    nothing_runs_in_between,
    contention_fails_only_the_guards_that_no_longer_hold,
    one_invalid_operation_or_guard_refuses_the_whole_call,
    a_failure_while_running_is_not_rolled_back,
    a_transaction_may_have_128_operations,
);

fn guard(key: &str, condition: Condition) -> pb::Guard {
    pb::Guard {
        key: key.into(),
        condition: Some(condition),
    }
}

fn holds_text(key: &str, text: &str) -> pb::Guard {
    guard(key, Condition::Text(text.into()))
}

async fn transact(
    client: &Client,
    guards: Vec<pb::Guard>,
    operations: Vec<Operation>,
) -> Result<pb::TransactionResponse, Status> {
    Ok(client
        .grpc()
        .transaction(pb::TransactionRequest { guards, operations })
        .await?
        .into_inner())
}

async fn operations_run_only_if_every_guard_holds(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{t}string", "v")).await;
    client.ok(set("{t}empty", "")).await;
    client.ok(hset("{t}hash", &[("f", "v")])).await;
    let holding = vec![
        guard("{t}hash", Condition::Exists(true)),
        guard("{t}missing", Condition::Exists(false)),
        guard("{t}string", Condition::Value(bytes("v"))),
        holds_text("{t}empty", ""),
    ];

    for failing in [
        guard("{t}missing", Condition::Exists(true)),
        guard("{t}empty", Condition::Exists(false)),
        guard("{t}string", Condition::Value(bytes("other"))),
        holds_text("{t}missing", ""),
        holds_text("{t}hash", "v"),
    ] {
        let guards = [holding.clone(), vec![failing]].concat();
        let answer = transact(&client, guards, operations![incr("{t}runs")])
            .await
            .unwrap();
        assert_eq!(
            answer,
            pb::TransactionResponse {
                committed: false,
                results: Vec::new()
            }
        );
    }
    assert!(
        transact(&client, holding, operations![incr("{t}runs")])
            .await
            .unwrap()
            .committed
    );
    assert_eq!(deployment.text_at("{t}runs").await.unwrap(), "1");
}

async fn guards_alone_tell_whether_they_hold(deployment: Deployment) {
    let client = deployment.client();
    let exists = |expected| vec![guard("k", Condition::Exists(expected))];

    assert!(
        transact(&client, Vec::new(), Vec::new())
            .await
            .unwrap()
            .committed
    );
    assert!(
        transact(&client, exists(false), Vec::new())
            .await
            .unwrap()
            .committed
    );
    assert!(
        !transact(&client, exists(true), Vec::new())
            .await
            .unwrap()
            .committed
    );
}

async fn an_operation_sees_those_before_it(deployment: Deployment) {
    let client = deployment.client().through(Route::Transaction);

    let results = client.outcomes(catalog::all("k")).await;

    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert!(!deployment.holds("k").await);
}

async fn nothing_runs_in_between(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), replica.client()].map(|c| c.through(Route::Transaction));
    let increments = operations![incr("{t}a"), incr("{t}b")];

    let calls = clients
        .iter()
        .cycle()
        .take(100)
        .map(|client| client.run_all(increments.clone()));

    for results in join_all(calls).await {
        let [a, b] = results.unwrap().try_into().unwrap();
        assert_eq!(a, b);
    }
    assert_eq!(deployment.text_at("{t}b").await.unwrap(), "100");
}

async fn contention_fails_only_the_guards_that_no_longer_hold(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{t}state", "open")).await;
    let race = async |next: &str| {
        let steps = || operations![set("{t}state", next), incr("{t}commits")];
        let calls =
            (0..50).map(|_| transact(&client, vec![holds_text("{t}state", "open")], steps()));
        join_all(calls)
            .await
            .into_iter()
            .filter(|answer| answer.as_ref().unwrap().committed)
            .count()
    };

    assert_eq!(race("open").await, 50);
    assert_eq!(race("closed").await, 1);
    assert_eq!(deployment.text_at("{t}commits").await.unwrap(), "51");
}

async fn one_invalid_operation_or_guard_refuses_the_whole_call(deployment: Deployment) {
    let client = deployment.client();
    let unconditional = pb::Guard {
        key: "k".into(),
        condition: None,
    };

    for (field, guards, last) in [
        ("ttl", vec![], set("k", "v").with_ttl(secs(0)).operation()),
        ("request", vec![], Operation { request: None }),
        ("condition", vec![unconditional], get("k").operation()),
        ("key", vec![holds_text("", "v")], get("k").operation()),
    ] {
        assert_invalid(
            transact(&client, guards, vec![incr("k").operation(), last]).await,
            field,
        );
    }
    assert!(!deployment.holds("k").await);
}

async fn a_failure_while_running_is_not_rolled_back(deployment: Deployment) {
    let client = deployment.client().through(Route::Transaction);
    let steps = operations![
        incr("c"),
        hset("c", &[("f", "v")]).with_ttl(HOUR),
        incr("c")
    ];

    let [_, misfit, last] = client.outcomes(steps).await.try_into().unwrap();

    assert_fails(misfit, Code::FailedPrecondition, "WRONG_TYPE", "type");
    assert_eq!(
        last.unwrap(),
        Response::Incr(pb::IncrResponse {
            value: 2,
            ..Default::default()
        })
    );
    assert_eq!(deployment.ttl_at("c").await, None);
}

async fn a_transaction_may_have_128_operations(deployment: Deployment) {
    let client = deployment.client().through(Route::Transaction);
    let increments = |times| vec![incr("c").operation(); times];

    assert_past_limit(
        client.run_all(increments(129)).await,
        "max_transaction_operations",
    );
    assert_eq!(client.run_all(increments(128)).await.unwrap().len(), 128);

    assert_eq!(deployment.text_at("c").await.unwrap(), "128");
}

#[tokio::test]
async fn keys_in_different_slots_are_refused_on_a_cluster_alone() {
    let standalone = Deployment::standalone().await;
    let cluster = Deployment::shared(Topology::Cluster).await;

    for (guards, steps) in [
        (vec![], operations![incr("{a}"), incr("{b}")]),
        (vec![], operations![incr("{a}"), mget(&["{a}", "{b}"])]),
        (
            vec![guard("{c}", Condition::Exists(false))],
            operations![incr("{a}")],
        ),
    ] {
        let refused = transact(&cluster.client(), guards.clone(), steps.clone()).await;
        assert_fails(refused, Code::InvalidArgument, "CROSS_SLOT", "hash tag");
        assert!(
            transact(&standalone.client(), guards, steps)
                .await
                .unwrap()
                .committed
        );
    }
    assert!(cluster.stored_keys().await.is_empty());
}

#[tokio::test]
async fn a_channel_ties_a_transaction_to_no_slot() {
    let deployment = Deployment::shared(Topology::Cluster).await;
    let client = deployment.client();
    let mut subscriber = Subscriber::new(&client, subscribe(&["changes"], &[])).await;

    transact(
        &client,
        vec![],
        operations![publish("changes", "k"), set("k", "v")],
    )
    .await
    .unwrap();

    assert_eq!(subscriber.next().await, message("changes", "k"));
}

/// A replica refuses writes but not PUBLISH, and a refused transaction is sent again.
#[tokio::test]
async fn a_transaction_that_a_demoted_primary_refuses_publishes_nothing() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let hasty = deployment
        .replica_with(|launch| launch.without("--redis-timeout"))
        .await;
    let (redis, successor) = (&deployment.backend.nodes[0], Redis::start(&[]).await);
    redis
        .run::<()>(("REPLICAOF", "127.0.0.1", successor.port()))
        .await;
    let steps = operations![publish("changes", "k"), set("k", "v")];

    let result = transact(&hasty.client(), vec![], steps).await;

    assert_fails(result, Code::Unavailable, "REDIS_UNAVAILABLE", "");
    assert_eq!(redis.info("cmdstat_publish").await, None);
}
