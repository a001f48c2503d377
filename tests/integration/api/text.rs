//! Text in place of bytes, in every call that carries one value.

use bytes::Bytes;
use tallybox::pb::{self, subscribe_response::Event};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    text_goes_in_and_comes_out,
    a_value_that_is_not_text_is_left_as_it_was
);
on_every_topology!(a_message_comes_as_text_if_it_is_text);

const TEXT: &str = "a\0é€\u{800}\u{d7ff}\u{e000}𝄞\u{40000}\u{10ffff}";

async fn text_goes_in_and_comes_out(deployment: Deployment) {
    let client = deployment.client();
    let token = client
        .ok(get_or_lease("k").with_lease_ttl(HOUR))
        .await
        .lease;
    let filling = |value| pb::FillRequest {
        text: TEXT.into(),
        ..fill("k", &token, value)
    };
    assert_invalid(client.call(filling("both")).await, "text");
    client.ok(filling("")).await;
    client.ok(hset("h", &[("f", TEXT)])).await;

    assert_eq!(client.ok(get_or_lease("k").in_text()).await.text, TEXT);
    assert_eq!(client.ok(get_ex("k", HOUR).in_text()).await.text, TEXT);
    assert_eq!(client.ok(hget("h", "f").in_text()).await.text, TEXT);
    assert_eq!(client.ok(hdel("h", &["f"]).if_text(TEXT)).await.removed, 1);
    let taken = client.ok(get_del("k").in_text()).await;
    assert_eq!((&*taken.text, taken.value), (TEXT, Bytes::new()));
    assert!(!client.ok(get_del("k").in_text()).await.found);
}

async fn a_value_that_is_not_text_is_left_as_it_was(deployment: Deployment) {
    let client = deployment.client();
    let malformed: [&[u8]; 6] = [
        b"\x80",
        b"a\xC3",
        b"\xC0\x80",
        b"\xE0\x9F\xBF",
        b"\xED\xA0\x80",
        b"\xF4\x90\x80\x80",
    ];
    for value in malformed {
        client.ok(set("k", "").with_value(value.into())).await;

        for read in operations![
            get_del("k").in_text(),
            get_ex("k", HOUR).in_text(),
            get_or_lease("k").in_text()
        ] {
            assert_fails(
                client.run(read).await,
                Code::FailedPrecondition,
                "NOT_UTF8",
                "value",
            );
        }

        assert_eq!(deployment.ttl_at("k").await, None);
    }
}

async fn a_message_comes_as_text_if_it_is_text(deployment: Deployment) {
    let client = deployment.client();
    let mut subscriber = Subscriber::new(&client, subscribe(&["c"], &[]).in_text()).await;

    for (sent, value, text) in [(TEXT.as_bytes(), &b""[..], TEXT), (b"\xFF", b"\xFF", "")] {
        client.ok(publish("c", "").with_value(sent.into())).await;

        let (channel, value, text) = ("c".into(), value.into(), text.into());
        assert_eq!(
            subscriber.next().await,
            Event::Message(pb::ChannelMessage {
                channel,
                value,
                text
            })
        );
    }
}
