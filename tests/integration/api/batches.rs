//! Batch and Pipeline.

use futures_util::StreamExt;
use tallybox::pb::{self, Operation, operation_result::Response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};

use crate::support::{requests::*, *};

on_every_topology!(
    results_come_in_the_order_of_the_operations,
    operations_on_one_key_apply_in_order,
    a_read_of_any_size_sees_no_later_write,
    a_failure_stays_with_its_operation,
    no_operations_give_no_results,
    a_batch_may_have_ten_thousand_operations,
    a_stream_answers_in_order_and_keeps_order_across_messages,
    a_stream_answers_each_message_without_waiting_for_the_next,
    a_message_past_the_limit_ends_the_stream_after_the_earlier_answers,
);

fn batching_clients(deployment: &Deployment) -> [Client; 2] {
    [Route::Batch, Route::Pipeline].map(|route| deployment.neighbour().client().through(route))
}

fn count(value: i64) -> Response {
    Response::Incr(pb::IncrResponse {
        value,
        ..Default::default()
    })
}

fn numbered(id: u64, operations: Vec<Operation>) -> pb::PipelineRequest {
    pb::PipelineRequest {
        id,
        operations,
        traceparent: String::new(),
    }
}

/// The next answer's id, and its last result.
async fn next(answers: &mut Streaming<pb::PipelineResponse>) -> (u64, Response) {
    let mut answer = in_time("an answer", answers.message())
        .await
        .unwrap()
        .unwrap();
    (answer.id, answer.results.pop().unwrap().response.unwrap())
}

async fn results_come_in_the_order_of_the_operations(deployment: Deployment) {
    for client in batching_clients(&deployment) {
        let steps = (0..300).map(|n| incr(&format!("key{n}")).with_amount(n).operation());

        let results = client.outcomes(steps.collect()).await;

        assert!(
            results
                .into_iter()
                .map(Result::unwrap)
                .eq((0..300).map(count))
        );
    }
}

async fn operations_on_one_key_apply_in_order(deployment: Deployment) {
    for client in batching_clients(&deployment) {
        // Plain commands, scripts and reads of several keys, each of which needs the one before.
        let round = operations![
            set("k", "10"),
            incr_window("k", HOUR),
            set("k", "20").if_text("11"),
            incr("k"),
            get_text("k"),
            del(&["other", "k"]),
            mget(&["k", "other"]),
        ];
        let expected = client
            .clone()
            .through(Route::Unary)
            .outcomes(round.clone())
            .await;

        let results = client.outcomes(vec![round; 200].concat()).await;

        for round in results.chunks(7) {
            for (result, expected) in round.iter().zip(&expected).skip(2) {
                assert_eq!(result.as_ref().unwrap(), expected.as_ref().unwrap());
            }
        }
    }
}

/// A read that is larger than the server expected takes a second trip to Redis.
async fn a_read_of_any_size_sees_no_later_write(deployment: Deployment) {
    let values = [0, 1, 5_000, 0, 300_000, 20, 70_000].map(|size| "x".repeat(size));
    let steps = values.iter().flat_map(|value| {
        operations![
            set("k", value),
            hset("h", &[("f", value)]),
            get("k"),
            hget("h", "f"),
            del(&["k", "h"]),
            get("k"),
        ]
    });
    let steps = Vec::from_iter(steps);
    let expected = deployment.client().run_all(steps.clone()).await.unwrap();

    let batch = deployment
        .client()
        .through(Route::Batch)
        .run_all(steps.clone())
        .await;
    let messages = steps.into_iter().map(|step| numbered(0, vec![step]));
    let stream = deployment
        .client()
        .grpc()
        .pipeline(tokio_stream::iter(messages))
        .await;

    assert!(batch.unwrap() == expected);
    let answers = stream
        .unwrap()
        .into_inner()
        .map(|answer| answer.unwrap().results);
    assert!(answers.concat().await == expected);
}

async fn a_failure_stays_with_its_operation(deployment: Deployment) {
    for client in batching_clients(&deployment) {
        let mut steps = operations![incr("c"), incr(""), hget("c", "f"), incr("c")];
        steps.push(Operation { request: None });

        let results = client.outcomes(steps).await;

        let [first, invalid, misfit, last, empty] = results.try_into().unwrap();
        assert_eq!([first.unwrap(), last.unwrap()], [count(1), count(2)]);
        assert_invalid(invalid, "key");
        assert_fails(misfit, Code::FailedPrecondition, "WRONG_TYPE", "type");
        assert_invalid(empty, "request");
    }
}

async fn no_operations_give_no_results(deployment: Deployment) {
    for client in batching_clients(&deployment) {
        assert_eq!(client.run_all(Vec::new()).await.unwrap(), []);
    }
}

async fn a_batch_may_have_ten_thousand_operations(deployment: Deployment) {
    for client in batching_clients(&deployment) {
        let increments = |times| vec![incr("c").operation(); times];

        assert_past_limit(client.run_all(increments(10_001)).await, "max_items");
        let results = client.outcomes(increments(10_000)).await;

        assert!(
            results
                .into_iter()
                .map(Result::unwrap)
                .eq((1..=10_000).map(count))
        );
    }
}

async fn a_stream_answers_in_order_and_keeps_order_across_messages(deployment: Deployment) {
    // Messages of very different weight, so that a later one could overtake.
    let messages = (1..=200).map(|id| {
        let padding = vec![zrange("z", 0, None).operation(); if id % 20 == 1 { 300 } else { 0 }];
        numbered(id, [padding, operations![incr("c")]].concat())
    });

    let stream = deployment
        .client()
        .grpc()
        .pipeline(tokio_stream::iter(messages))
        .await;

    let mut answers = stream.unwrap().into_inner();
    for id in 1..=200 {
        assert_eq!(next(&mut answers).await, (id, count(id as i64)));
    }
    assert_eq!(answers.message().await.unwrap(), None);
}

async fn a_stream_answers_each_message_without_waiting_for_the_next(deployment: Deployment) {
    let (sender, messages) = mpsc::channel(1);
    let mut grpc = deployment.client().grpc();
    let stream = in_time(
        "the stream opens",
        grpc.pipeline(ReceiverStream::new(messages)),
    )
    .await;
    let mut answers = stream.unwrap().into_inner();

    for (id, value) in [(u64::MAX, 1), (0, 2), (0, 3)] {
        let garbled_trace = pb::PipelineRequest {
            traceparent: "?".into(),
            ..numbered(id, operations![incr("c")])
        };
        sender.send(garbled_trace).await.unwrap();

        assert_eq!(next(&mut answers).await, (id, count(value)));
    }
}

async fn a_message_past_the_limit_ends_the_stream_after_the_earlier_answers(
    deployment: Deployment,
) {
    let messages = [1, 10_001, 1].map(|size| numbered(7, vec![incr("c").operation(); size]));

    let stream = deployment
        .client()
        .grpc()
        .pipeline(tokio_stream::iter(messages))
        .await;

    let mut answers = stream.unwrap().into_inner();
    assert_eq!(next(&mut answers).await, (7, count(1)));
    assert_past_limit(answers.message().await, "max_items");
    assert_eq!(deployment.text_at("c").await.unwrap(), "1");
}

#[tokio::test]
async fn a_slow_reader_holds_back_its_own_stream_and_loses_nothing() {
    const MESSAGES: u64 = 200;
    const SIZE: u64 = 512 * 1024;
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client();
    client.ok(set("large", &"x".repeat(SIZE as usize))).await;
    let messages = (1..=MESSAGES).map(|id| numbered(id, operations![get("large")]));
    let stream = deployment
        .client()
        .grpc()
        .pipeline(tokio_stream::iter(messages))
        .await;

    let mut fetched = 0;
    eventually("the stream stalls", async || {
        let before = fetched;
        tokio::time::sleep(millis(200)).await;
        let sent = deployment.backend.nodes[0]
            .info("total_net_output_bytes")
            .await;
        fetched = sent.unwrap().parse::<u64>().unwrap() / SIZE;
        fetched > 0 && fetched == before
    })
    .await;

    assert!(
        fetched < MESSAGES / 2,
        "{fetched} answers are held in memory"
    );
    assert!(client.ok(get("large")).await.found);
    let ids = stream
        .unwrap()
        .into_inner()
        .map(|answer| answer.unwrap().id);
    assert_eq!(ids.collect::<Vec<_>>().await, Vec::from_iter(1..=MESSAGES));
}

#[tokio::test]
async fn order_holds_when_redis_has_forgotten_a_script() {
    let deployment = Deployment::private(Topology::Standalone).await;

    for client in batching_clients(&deployment) {
        client.ok(incr_window("c", HOUR)).await;
        deployment.backend.nodes[0]
            .run::<()>(("SCRIPT", "FLUSH"))
            .await;

        let results = client
            .outcomes(operations![incr_window("c", HOUR), incr("c")])
            .await;

        assert!(results[0].is_ok());
        assert_eq!(*results[1].as_ref().unwrap(), count(3));
    }
}
