//! Subscribe streams, which share one Redis connection per replica.

mod hub;
mod mailbox;

use std::sync::Arc;

use prost::Message;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use self::{
    hub::{Hub, Request},
    mailbox::{Backlogs, Event, Filter, Mailbox},
};
use super::Call;
use crate::{
    backend::Backends,
    capacity::Charge,
    config::Limits,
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

    pub async fn supervise(&self, backends: &Backends) {
        Hub::new(backends, self.backlogs.clone())
            .run(&mut *self.inbox.lock().await)
            .await;
    }
}

/// Unsubscribes when dropped.
pub struct Subscription {
    mailbox: Arc<Mailbox>,
    requests: mpsc::UnboundedSender<Request>,
    _place: OwnedSemaphorePermit,
    _names: Charge,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        _ = self.requests.send(Request::Leave(self.mailbox.clone()));
    }
}

impl Call {
    /// Returns once Redis has confirmed the subscription.
    pub async fn subscribe(&self, request: pb::SubscribeRequest) -> Result<Subscription> {
        let filter = self.filter(&request)?;
        let mut names = self.session.account.charge();
        let count = request.channels.len() + request.prefixes.len();
        names.try_add(request.encoded_len() + count * NAME_OVERHEAD)?;
        let Subscriptions {
            requests,
            backlogs,
            places,
            ..
        } = &self.engine().subscriptions;
        let place = places
            .clone()
            .try_acquire_owned()
            .map_err(|_| Error::Overloaded("max_subscribers"))?;
        let mailbox = Arc::new(Mailbox::new(
            filter.topics(&self.namespace.prefix("")),
            filter,
            backlogs.clone(),
        ));

        let (answer, confirmation) = oneshot::channel();
        _ = requests.send(Request::Join(mailbox.clone(), answer));
        let subscription = Subscription {
            mailbox,
            requests: requests.clone(),
            _place: place,
            _names: names,
        };
        confirmation
            .await
            .unwrap_or(Err(Error::ShuttingDown))
            .map(|()| subscription)
    }

    /// The next thing to tell a subscriber.
    pub async fn hear(&self, subscription: &Subscription) -> pb::SubscribeResponse {
        let gap = pb::SubscribeResponse {
            event: Some(Wire::Gap(pb::SubscriptionGap {})),
        };
        loop {
            let Event::Message(parcel) = subscription.mailbox.next().await else {
                return gap;
            };
            // A channel that is not UTF-8 is one that no caller could have named.
            let Some(channel) = self.namespace.shortest(&parcel.channel) else {
                continue;
            };
            let message = pb::ChannelMessage {
                channel: channel.into(),
                value: parcel.payload.clone(),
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
        pb::SubscribeRequest { channels, prefixes }: &pb::SubscribeRequest,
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
