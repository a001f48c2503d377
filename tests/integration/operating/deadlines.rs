//! A caller's deadline. A bare peer sends it, since a gRPC library would enforce it by itself.

use tonic::Code;

use crate::support::{requests::*, *};

const SOON: [(&str, &str); 1] = [("grpc-timeout", "50m")];

#[tokio::test]
async fn a_call_that_outlasts_its_deadline_fails_as_deadline_exceeded() {
    let deployment = Deployment::holding_writes(Tallybox::launch()).await;
    let peer = Peer::connect(deployment.server.address()).await;

    let outcome = peer.call("Incr", &SOON, &incr("k")).await;

    assert_fails(
        outcome,
        Code::DeadlineExceeded,
        "DEADLINE_EXCEEDED",
        "deadline",
    );
    deployment
        .wait_for_gauge("tallybox_calls_in_flight", 0)
        .await;
}

#[tokio::test]
async fn a_deadline_ends_a_stream() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;

    let subscribed = peer
        .call("Subscribe", &SOON, &subscribe(&["news"], &[]))
        .await;
    let (piped, _never_ended) = peer.open("Pipeline", &SOON).unwrap();

    for outcome in [subscribed, in_time("Pipeline", piped.outcome()).await] {
        assert_fails(
            outcome,
            Code::DeadlineExceeded,
            "DEADLINE_EXCEEDED",
            "deadline",
        );
    }
}

#[tokio::test]
async fn a_deadline_also_covers_the_sending_of_the_request() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;

    let (answer, _never_sent) = peer.open("Get", &SOON).unwrap();

    let outcome = in_time("Get", answer.outcome()).await;
    assert_fails(
        outcome,
        Code::DeadlineExceeded,
        "DEADLINE_EXCEEDED",
        "deadline",
    );
}

#[tokio::test]
async fn the_longest_deadline_that_grpc_can_spell_is_accepted() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;

    let outcome = peer
        .call("Get", &[("grpc-timeout", "99999999H")], &get("k"))
        .await;

    assert!(outcome.is_ok(), "{outcome:?}");
}
