//! Whatever a request holds, it is answered or clearly refused, and stays in its namespace.

use std::fmt::Debug;

use tallybox::pb::{self, guard::Condition, operation_result::Response};
use tonic::{Code, Status};

use super::generator::Generator;
use crate::support::*;

const ROUNDS: usize = 400;

#[track_caller]
fn assert_is_the_callers_fault(status: Status, request: &impl Debug) {
    let expected = [
        Code::InvalidArgument,
        Code::FailedPrecondition,
        Code::OutOfRange,
    ];
    assert!(
        expected.contains(&status.code()),
        "{status:?} for {request:?}"
    );
    // This reason would mean that bad input got as far as Redis, or broke a script.
    assert_ne!(
        error_info(&status).reason,
        "REDIS_REFUSED",
        "{status:?} for {request:?}"
    );
}

async fn send_operations(generator: &mut Generator, client: &Client) {
    let operations = generator.list(8, Generator::any_operation);
    let route = generator.pick(&[Route::Unary, Route::Batch, Route::Pipeline]);

    let results = client
        .clone()
        .through(route)
        .outcomes(operations.clone())
        .await;

    for (operation, result) in operations.iter().zip(results) {
        if let Err(status) = result {
            assert_is_the_callers_fault(status, operation);
        }
    }
}

async fn send_transaction(generator: &mut Generator, client: &Client) {
    let guards = generator.list(1, |g| {
        let conditions = [
            Some(Condition::Exists(g.flip())),
            Some(Condition::Value(g.value())),
            None,
        ];
        pb::Guard {
            key: g.key(),
            condition: g.pick(&conditions),
        }
    });
    let request = pb::TransactionRequest {
        guards,
        operations: generator.list(3, Generator::any_operation),
    };

    match client.grpc().transaction(request.clone()).await {
        Err(status) => assert_is_the_callers_fault(status, &request),
        Ok(answer) => {
            for result in answer.into_inner().results {
                if let Response::Error(error) = result.response.unwrap() {
                    assert_is_the_callers_fault(status_of(error), &request);
                }
            }
        }
    }
}

async fn send_calls_with_prefixes(generator: &mut Generator, client: &Client) {
    let (mut grpc, g) = (client.grpc(), generator);
    let scan = pb::ScanRequest {
        prefix: g.key(),
        page_size: g.positive() as i32,
        page_token: g.name(),
    };
    let remove = pb::RemovePrefixRequest {
        prefix: g.key(),
        all: g.flip(),
        dry_run: g.flip(),
        paged: g.flip(),
        page_token: if g.flip() { g.key() } else { String::new() },
    };
    let subscribe = pb::SubscribeRequest {
        channels: g.list(2, Generator::key),
        prefixes: g.list(2, Generator::key),
        as_text: g.flip(),
    };

    if let Err(status) = grpc.scan(scan.clone()).await {
        assert_is_the_callers_fault(status, &scan);
    }
    if let Err(status) = grpc.remove_prefix(remove.clone()).await {
        assert_is_the_callers_fault(status, &remove);
    }
    if let Err(status) = grpc.subscribe(subscribe.clone()).await {
        assert_is_the_callers_fault(status, &subscribe);
    }
}

async fn send_arbitrary_requests(topology: Topology) {
    let deployment = Deployment::private(topology).await;
    let client = deployment.client();
    let bystander = client.clone().in_namespace("other");
    bystander.ok(requests::set("k", "v")).await;
    let mut generator = Generator::wild(topology as u64);

    for round in 0..ROUNDS {
        send_operations(&mut generator, &client).await;
        send_transaction(&mut generator, &client).await;
        if round % 4 == 0 {
            send_calls_with_prefixes(&mut generator, &client).await;
        }
    }

    let mut outside = Vec::new();
    for primary in deployment.backend.primaries().await {
        outside.extend(primary.run::<Vec<Vec<u8>>>(("KEYS", "*")).await);
    }
    outside.retain(|key| !key.starts_with(deployment.stored("").as_bytes()));
    assert_eq!(outside, [b"other:k"]);
    for helper in deployment.helper_keys().await {
        assert_ne!(
            deployment.redis_on::<i64>(&helper, ("PTTL", &helper)).await,
            -1
        );
    }
    assert!(!deployment.server.log().contains("panicked"));
}

#[tokio::test]
async fn no_request_breaks_the_server_or_leaves_its_namespace_on_one_node() {
    send_arbitrary_requests(Topology::Standalone).await;
}

#[tokio::test]
async fn no_request_breaks_the_server_or_leaves_its_namespace_on_a_cluster() {
    send_arbitrary_requests(Topology::Cluster).await;
}
