//! Messages as gRPC frames them, however HTTP/2 cuts them up.

use bytes::Bytes;
use tallybox::pb;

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
