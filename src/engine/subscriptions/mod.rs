//! Subscribe streams, which share one Redis connection per replica.

mod hub;
mod mailbox;

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use self::{
    hub::{Hub, Request},
    mailbox::{Backlogs, Event, Filter, Mailbox},
};
use super::Call;
use crate::{
    backend::{Backends, pubsub::Topic},
    capacity::Charge,
    config::{Access, Limits},
    error::{Error, Result},
    pb::{self, subscribe_response::Event as Wire},
};

/// What a channel or prefix costs besides its bytes, in the filter and in the hub.
const NAME_OVERHEAD: usize = 256;

pub struct Subscriptions {
    /// Each subscriber sends two requests in its life, so `max_subscribers` bounds the queue.
    requests: mpsc::UnboundedSender<Request>,
    inbox: Mutex<mpsc::UnboundedReceiver<Request>>,
    backlogs: Arc<Backlogs>,
    places: Arc<Semaphore>,
    capacity: usize,
}

impl Subscriptions {
    pub fn new(limits: &Limits) -> Self {
        let (requests, inbox) = mpsc::unbounded_channel();
        let (backlogs, capacity) = (Arc::new(Backlogs::new(limits)), limits.max_subscribers);
        Self {
            requests,
            inbox: inbox.into(),
            backlogs,
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
        }
    }

    pub fn count(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    /// Subscribes for the server's own use, outside the limits on callers.
    pub async fn listen(&self, channel: Bytes) -> Result<Membership> {
        let filter = Filter::new([channel.clone()].into(), Vec::new());
        self.join(vec![Topic::Channel(channel)], filter).await
    }

    /// Returns once Redis has confirmed every topic.
    async fn join(&self, topics: Vec<Topic>, filter: Filter) -> Result<Membership> {
        let membership = Membership {
            mailbox: Arc::new(Mailbox::new(topics, filter, self.backlogs.clone())),
            requests: self.requests.clone(),
        };
        let (answer, confirmation) = oneshot::channel();
        _ = self
            .requests
            .send(Request::Join(membership.mailbox.clone(), answer));
        let confirmed = confirmation.await.unwrap_or(Err(Error::ShuttingDown));
        confirmed.map(|()| membership)
    }

    pub async fn supervise(&self, backends: &Backends) {
        Hub::new(backends, self.backlogs.clone())
            .run(&mut *self.inbox.lock().await)
            .await;
    }
}

pub struct Subscription {
    membership: Membership,
    as_text: bool,
    _place: OwnedSemaphorePermit,
    _names: Charge,
}

/// Unsubscribes when dropped.
pub struct Membership {
    mailbox: Arc<Mailbox>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Membership {
    /// The next message, or `None` where some may be lost.
    pub async fn next(&self) -> Option<Bytes> {
        match self.mailbox.next().await {
            Event::Message(parcel) => Some(parcel.payload.clone()),
            Event::Gap => None,
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        _ = self.requests.send(Request::Leave(self.mailbox.clone()));
    }
}

impl Call {
    /// Returns once Redis has confirmed the subscription.
    pub async fn subscribe(&self, request: pb::SubscribeRequest) -> Result<Subscription> {
        self.scope().access.require(Access::Read)?;
        let filter = self.filter(&request)?;
        let mut names = self.session.account.charge();
        let count = request.channels.len() + request.prefixes.len();
        names.try_add(request.encoded_len() + count * NAME_OVERHEAD)?;
        let subscriptions = &self.engine().subscriptions;
        let place = (subscriptions.places.clone().try_acquire_owned())
            .map_err(|_| Error::Overloaded("max_subscribers"))?;
        let topics = filter.topics(&self.namespace.prefix(""));
        Ok(Subscription {
            membership: subscriptions.join(topics, filter).await?,
            as_text: request.as_text,
            _place: place,
            _names: names,
        })
    }

    /// The next thing to tell a subscriber.
    pub async fn hear(&self, subscription: &Subscription) -> pb::SubscribeResponse {
        let gap = pb::SubscribeResponse {
            event: Some(Wire::Gap(pb::SubscriptionGap {})),
        };
        loop {
            let Event::Message(parcel) = subscription.membership.mailbox.next().await else {
                return gap;
            };
            // A channel that is not UTF-8 is one that no caller could have named.
            let Some(channel) = self.namespace.shortest(&parcel.channel) else {
                continue;
            };
            let text = subscription
                .as_text
                .then(|| str::from_utf8(&parcel.payload).ok())
                .flatten();
            let message = pb::ChannelMessage {
                channel: channel.into(),
                value: text.map_or_else(|| parcel.payload.clone(), |_| Bytes::new()),
                text: text.unwrap_or_default().into(),
            };
            let response = pb::SubscribeResponse {
                event: Some(Wire::Message(message)),
            };
            let size = response.encoded_len();
            let deliverable =
                size <= self.scope().limits().max_reply_size && self.session.account.has_room(size);
            return if deliverable { response } else { gap };
        }
    }

    fn filter(
        &self,
        pb::SubscribeRequest {
            channels, prefixes, ..
        }: &pb::SubscribeRequest,
    ) -> Result<Filter> {
        let scope = self.scope();
        scope.count("channels", channels.len())?;
        scope.count("prefixes", prefixes.len())?;
        if channels.is_empty() && prefixes.is_empty() {
            return Err(Error::invalid(
                "channels",
                "or `prefixes` must name something to subscribe to",
            ));
        }
        let channels = channels
            .iter()
            .map(|channel| Ok(scope.key_in("channels", channel)?.into_bytes()));
        let prefixes = prefixes
            .iter()
            .map(|prefix| scope.prefix("prefixes", prefix));
        Ok(Filter::new(
            channels.collect::<Result<_>>()?,
            prefixes.collect::<Result<_>>()?,
        ))
    }
}
