//! Random sequences of operations get the answers that the model gives.

use prost_types::Duration;
use tallybox::pb::operation_result::Response;

use super::{generator::Generator, model::Model};
use crate::support::*;

on_every_topology!(any_sequence_by_any_routes_answers_as_the_model_does);

const SEEDS: u64 = 8;
const MESSAGES: usize = 50;

/// Takes out the time that passed during the test.
fn in_whole_hours(mut response: Response) -> Response {
    let ttl = match &mut response {
        Response::Ttl(answer) => answer.ttl.as_mut(),
        Response::Inspect(answer) => answer.ttl.as_mut(),
        Response::IncrFixedWindow(answer) => answer.reset_after.as_mut(),
        _ => None,
    };
    if let Some(ttl) = ttl {
        *ttl = Duration {
            seconds: (ttl.seconds + 1_800) / 3_600 * 3_600,
            nanos: 0,
        };
    }
    response
}

async fn any_sequence_by_any_routes_answers_as_the_model_does(deployment: Deployment) {
    for seed in (0..SEEDS).map(|seed| seed + SEEDS * deployment.backend.topology as u64) {
        let client = deployment.neighbour().client();
        let (mut generator, mut model) = (Generator::tame(seed), Model::default());

        for _ in 0..MESSAGES {
            let route = generator.pick(&Route::ALL);
            let operations = generator.list(12, Generator::data_operation);

            let results = client
                .clone()
                .through(route)
                .outcomes(operations.clone())
                .await;

            for (operation, result) in operations.into_iter().zip(results) {
                let request = operation.request.unwrap();
                let answer = result
                    .map(in_whole_hours)
                    .map_err(|status| error_info(&status).reason);
                assert_eq!(
                    answer,
                    model.apply(request.clone()),
                    "seed {seed}, {route:?}, {request:?}"
                );
            }
        }
        assert_eq!(client.list("").await, model.keys(), "seed {seed}");
    }
}
