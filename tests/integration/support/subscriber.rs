//! The reading end of a Subscribe stream.

use tallybox::pb::{self, subscribe_response::Event};
use tonic::{Status, Streaming};

use super::{Client, in_time, requests::bytes};

pub const GAP: Event = Event::Gap(pb::SubscriptionGap {});

pub fn message(channel: &str, text: &str) -> Event {
    Event::Message(pb::ChannelMessage {
        text: String::new(),
        channel: channel.into(),
        value: bytes(text),
    })
}

pub struct Subscriber(Streaming<pb::SubscribeResponse>);

impl Subscriber {
    /// Subscribes, and waits for `ready`.
    pub async fn new(client: &Client, request: pb::SubscribeRequest) -> Self {
        let mut subscriber = Self(client.grpc().subscribe(request).await.unwrap().into_inner());
        assert_eq!(
            subscriber.next().await,
            Event::Ready(pb::SubscriptionReady {})
        );
        subscriber
    }

    pub async fn next(&mut self) -> Event {
        self.try_next().await.unwrap()
    }

    pub async fn try_next(&mut self) -> Result<Event, Status> {
        let response = in_time("the next event", self.0.message()).await?;
        Ok(response.expect("the stream stays open").event.unwrap())
    }
}
