//! Publishing, and subscriptions that outlive their connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryFutureExt,
    stream::{self, BoxStream},
};
use tokio::time::{sleep, timeout_at};
use tonic::Streaming;

use crate::{
    client::{
        Call, Client, Code, Error, Result,
        connection::next_message,
        retry::{self, Repeat},
        trace::CallSpan,
    },
    pb::{self, publish_request, subscribe_response},
};

const PATH: &str = "/tallybox.v1.CacheService/Subscribe";

/// Something to listen to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic<'a> {
    /// The channel of this name.
    Channel(&'a str),
    /// Every channel whose name starts with this. Empty means the whole namespace.
    Prefix(&'a str),
}

/// What a subscription hears.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A message was published.
    Message {
        /// The channel that it was sent on.
        channel: String,
        /// The message.
        value: Bytes,
    },
    /// Messages may be lost here: the server or Redis was away, or this reader fell behind.
    Gap,
}

/// A stream of [`Event`]s, which ends only after an error.
///
/// Unless retries are off, it subscribes again for as long as it takes when its connection breaks,
/// and then reports a [`Event::Gap`].
pub struct Subscription(BoxStream<'static, Result<Event>>);

impl Stream for Subscription {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

/// # Publish and subscribe
impl Client {
    /// Sends a message to those subscribed to a channel now, at most once each.
    pub fn publish(
        &self,
        channel: impl Into<String>,
        value: impl Into<Bytes>,
    ) -> Call<'_, pb::PublishRequest, ()> {
        let data = Some(publish_request::Data::Value(value.into()));
        self.write(
            pb::PublishRequest {
                channel: channel.into(),
                data,
            },
            drop,
        )
    }

    /// Subscribes, and returns once Redis has confirmed it.
    ///
    /// ```no_run
    /// # use tallybox::client::{Client, Event, Topic};
    /// # async fn example(client: Client) -> tallybox::client::Result<()> {
    /// use futures_util::TryStreamExt;
    ///
    /// let mut changes = client.subscribe(&[Topic::Prefix("changed:")]).await?;
    /// while let Some(event) = changes.try_next().await? {
    ///     match event {
    ///         Event::Message { channel, .. } => println!("{channel}"),
    ///         Event::Gap => println!("anything may have changed"),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn subscribe(&self, topics: &[Topic<'_>]) -> Result<Subscription> {
        let mut request = pb::SubscribeRequest::default();
        for topic in topics {
            match *topic {
                Topic::Channel(name) => request.channels.push(name.into()),
                Topic::Prefix(prefix) => request.prefixes.push(prefix.into()),
            }
        }
        let events = self.open_subscription(&request).await?;
        let listener = Listener {
            client: self.clone(),
            request,
            events,
        };
        let events = stream::try_unfold(listener, |mut listener| async move {
            Ok(Some((listener.next().await?, listener)))
        });
        Ok(Subscription(events.boxed()))
    }

    async fn open_subscription(
        &self,
        request: &pb::SubscribeRequest,
    ) -> Result<Streaming<pb::SubscribeResponse>> {
        let span = CallSpan::start(PATH);
        let deadline = retry::deadline(self.0.timeout);
        let attempt = || async {
            let request = stream::iter([request.clone()]);
            let mut events = self
                .0
                .connection
                .open(PATH, request, span.context())
                .await?;
            // The first event says that Redis has confirmed the subscription.
            next_message(&mut events).await?;
            Ok(events)
        };
        let retry =
            |error| retry::after(error, Repeat::Harmless, self.0.retries, deadline, attempt);
        let result = timeout_at(deadline, attempt().or_else(retry)).await;
        let result = result.unwrap_or_else(|_| Err(Error::timed_out("subscribing took too long")));
        span.finish(result.as_ref().err());
        result
    }
}

struct Listener {
    client: Client,
    request: pb::SubscribeRequest,
    events: Streaming<pb::SubscribeResponse>,
}

impl Listener {
    async fn next(&mut self) -> Result<Event> {
        loop {
            match next_message(&mut self.events)
                .await
                .map(|response| response.event)
            {
                Ok(Some(subscribe_response::Event::Message(message))) => {
                    return Ok(Event::Message {
                        channel: message.channel,
                        value: message.value,
                    });
                }
                Ok(Some(subscribe_response::Event::Gap(_))) => return Ok(Event::Gap),
                Ok(Some(subscribe_response::Event::Ready(_)) | None) => {}
                Err(error) => return self.resubscribe(error).await.map(|()| Event::Gap),
            }
        }
    }

    async fn resubscribe(&mut self, mut error: Error) -> Result<()> {
        for pause in retry::pauses() {
            let passing = error.is_transient() || error.code() == Code::DeadlineExceeded;
            if !passing || self.client.0.retries == 0 {
                break;
            }
            sleep(pause).await;
            match self.client.open_subscription(&self.request).await {
                Ok(events) => {
                    self.events = events;
                    return Ok(());
                }
                Err(latest) => error = latest,
            }
        }
        Err(error)
    }
}
