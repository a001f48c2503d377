//! Messages as gRPC frames them, however HTTP/2 cuts them up.

use bytes::Bytes;
use tallybox::pb;
use tonic::{Code, codec::CompressionEncoding};

use crate::support::{requests::*, *};

#[tokio::test]
async fn messages_are_read_wherever_their_frames_end() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;

    for frame_size in [1, 4, 5, 6, 17, 1000] {
        let key = format!("frames of {frame_size}");
        let counting = framed(&pb::PipelineRequest {
            operations: operations![incr(&key)],
            ..Default::default()
        });
        let empty = framed(&pb::PipelineRequest::default());
        let messages = [&counting[..], &empty, &counting, &counting].concat();

        let (answer, mut body) = peer.open("Pipeline", &[]).unwrap();
        for frame in messages.chunks(frame_size) {
            body.send_data(Bytes::copy_from_slice(frame), false)
                .unwrap();
        }
        body.send_data(Bytes::new(), true).unwrap();

        in_time("the stream", answer.outcome()).await.unwrap();
        assert_eq!(deployment.client().ok(get_int(&key)).await.value, 3);
    }
}

#[tokio::test]
async fn a_body_that_is_not_one_plain_message_is_refused_and_changes_nothing() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;
    let message = framed(&incr("n"));

    for (body, cause) in [
        (vec![], "exactly one message"),
        (message.repeat(2), "exactly one message"),
        (message[..3].to_vec(), "in the middle of a message"),
        (message[..6].to_vec(), "in the middle of a message"),
        ([&message[..], &[0]].concat(), "in the middle of a message"),
        ([&[1], &message[1..]].concat(), "must not be compressed"),
        (vec![0, 0, 0, 0, 1, 0xFF], "could not be read"),
    ] {
        let answer = peer.send("Incr", &[], body.into()).unwrap();
        assert_invalid(in_time("the call", answer.outcome()).await, cause);
    }
    assert!(!deployment.holds("n").await);
}

#[tokio::test]
async fn a_request_may_be_compressed_with_gzip_within_the_size_limit() {
    let deployment = Deployment::standalone().await;
    let mut grpc = (deployment.client().grpc()).send_compressed(CompressionEncoding::Gzip);

    grpc.set(set("k", &"v".repeat(100_000))).await.unwrap();
    let swollen = grpc.set(set("k", &"v".repeat(9 << 20))).await;

    assert_eq!(deployment.text_at("k").await.unwrap().len(), 100_000);
    assert_fails(
        swollen,
        Code::OutOfRange,
        "REQUEST_TOO_LARGE",
        "max_request_size",
    );
}

#[tokio::test]
async fn another_encoding_is_refused_with_the_known_ones() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;

    let outcome = peer
        .call("Get", &[("grpc-encoding", "snappy")], &get("k"))
        .await;

    let accepted = outcome
        .as_ref()
        .unwrap_err()
        .metadata()
        .get("grpc-accept-encoding");
    assert_eq!(accepted.unwrap(), "gzip,identity");
    assert_fails(outcome, Code::Unimplemented, "UNKNOWN_ENCODING", "gzip");
}

#[tokio::test]
async fn what_is_not_grpc_gets_an_http_failure_on_both_ports() {
    let launch = Tallybox::launch().flag("--health-listen", "127.0.0.1:0");
    let server = Deployment::on_shared_redis(launch).await.server;

    for address in [server.address(), server.listener("health")] {
        let peer = Peer::connect(address).await;
        let probe = http::Request::get("http://localhost/healthz");
        let json = http::Request::post("http://localhost/tallybox.v1.CacheService/Get")
            .header("content-type", "application/json");

        assert_eq!(peer.http_status(probe).await, 405);
        assert_eq!(peer.http_status(json).await, 415);
    }
}
