//! Subscribe streams, which share one Redis connection per replica.

mod audience;
mod hub;
mod mailbox;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use tokio::sync::{Mutex, mpsc, oneshot};

use self::{
    hub::{Hub, Request},
    mailbox::{Event, Filter, Mailbox, MailboxLimits},
};
use super::Call;
use crate::{
    backend::{Group, pubsub::Topic},
    capacity::Resource,
    config::{Access, Limits},
    error::{Error, Result},
    pb::{self, subscribe_response::Event as Wire},
};

/// What a channel or prefix costs besides its bytes, in the filter and in the hub.
const NAME_OVERHEAD: usize = 256;

pub struct Subscriptions {
    /// To the hub of each group of backends. A subscriber sends two requests in its life, and keeps
    /// its place until the hub has taken them, so `max_subscribers` bounds the queues.
    requests: Vec<mpsc::UnboundedSender<Request>>,
    inboxes: Mutex<Vec<mpsc::UnboundedReceiver<Request>>>,
    limits: Arc<MailboxLimits>,
}

impl Subscriptions {
    pub fn new(limits: &Limits, groups: usize) -> Self {
        let (requests, inboxes) = (0..groups).map(|_| mpsc::unbounded_channel()).unzip();
        Self {
            requests,
            inboxes: Mutex::new(inboxes),
            limits: Arc::new(MailboxLimits::new(limits)),
        }
    }

    /// Subscribes for the server's own use, outside the limits on callers.
    pub async fn listen(&self, group: usize, channel: Bytes) -> Result<Membership> {
        let topics = vec![Topic::Channel(channel)];
        let mailbox = Mailbox::new(topics, Filter::default(), self.limits.clone(), None);
        self.join(group, mailbox).await
    }

    /// Returns once Redis has confirmed every topic.
    async fn join(&self, group: usize, mailbox: Mailbox) -> Result<Membership> {
        let membership = Membership {
            mailbox: Arc::new(mailbox),
            requests: self.requests[group].clone(),
        };
        let (answer, confirmation) = oneshot::channel();
        _ = (membership.requests).send(Request::Join(membership.mailbox.clone(), answer));
        let confirmed = confirmation.await.unwrap_or(Err(Error::ShuttingDown));
        confirmed.map(|()| membership)
    }

    pub async fn supervise(&self, groups: &[Group]) {
        let mut inboxes = self.inboxes.lock().await;
        let run = |(group, inbox)| Hub::new(group, self.limits.clone()).run(inbox);
        join_all(groups.iter().zip(inboxes.iter_mut()).map(run)).await;
    }
}

pub struct Subscription {
    membership: Membership,
    as_text: bool,
    channel_suffix: Vec<u8>,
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
            Event::Message(published) => Some(published.payload.clone()),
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
    pub async fn open_subscription(&self, request: pb::SubscribeRequest) -> Result<Subscription> {
        self.scope().access.require(Access::Read)?;
        let filter = self.filter(&request)?;
        let names = self.account().charge();
        let count = request.channels.len() + request.prefixes.len();
        names.try_add(request.encoded_len() + count * NAME_OVERHEAD)?;
        let held = Some((self.account().admit(Resource::Subscribers)?, names));
        let subscriptions = &self.engine().subscriptions;
        let topics = filter.topics(&self.namespace().prefix(""));
        let mailbox = Mailbox::new(topics, filter, subscriptions.limits.clone(), held);
        Ok(Subscription {
            membership: subscriptions.join(self.tenancy.group, mailbox).await?,
            as_text: request.as_text,
            channel_suffix: self.engine().config.channel_suffix(self.namespace()),
        })
    }

    /// The next thing to tell a subscriber.
    pub async fn hear(&self, subscription: &Subscription) -> pb::SubscribeResponse {
        let gap = pb::SubscribeResponse {
            event: Some(Wire::Gap(pb::SubscriptionGap {})),
        };
        loop {
            let Event::Message(published) = subscription.membership.mailbox.next().await else {
                return gap;
            };
            // Another database's channel is not UTF-8, nor is any that no caller could have named.
            let channel = published
                .channel
                .strip_suffix(&subscription.channel_suffix[..]);
            let Some(channel) = channel.and_then(|it| self.namespace().shortest(it)) else {
                continue;
            };
            let text = subscription
                .as_text
                .then(|| str::from_utf8(&published.payload).ok())
                .flatten();
            let message = pb::ChannelMessage {
                channel: channel.into(),
                value: text.map_or_else(|| published.payload.clone(), |_| Bytes::new()),
                text: text.unwrap_or_default().into(),
            };
            let response = pb::SubscribeResponse {
                event: Some(Wire::Message(message)),
            };
            let size = response.encoded_len();
            let deliverable =
                size <= self.scope().limits().max_reply_size && self.account().has_room(size);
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
            .map(|channel| Ok(scope.channel(scope.key_in("channels", channel)?)));
        let prefixes = prefixes
            .iter()
            .map(|prefix| Ok(scope.prefix("prefixes", prefix)?.into_bytes()));
        Ok(Filter::new(
            channels.collect::<Result<_>>()?,
            prefixes.collect::<Result<_>>()?,
        ))
    }
}
