//! Keeps one Redis connection subscribed to whatever this replica's subscribers want.

use std::{future::pending, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    select,
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    audience::Audience,
    mailbox::{Event, Mailbox, MailboxLimits, Published},
};
use crate::{
    backend::{
        Group,
        pubsub::{Listener, Message, Topic},
    },
    error::{Error, Result},
};

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const REQUESTS_AT_ONCE: usize = 256;

pub enum Request {
    /// Answered once Redis has confirmed every topic.
    Join(Arc<Mailbox>, oneshot::Sender<Result<()>>),
    Leave(Arc<Mailbox>),
}

type Audiences = HashMap<Topic, Audience>;

pub struct Hub<'a> {
    group: &'a Group,
    limits: Arc<MailboxLimits>,
    audiences: Arc<Mutex<Audiences>>,
    listener: Option<Listener>,
    reconnect_at: Instant,
}

impl<'a> Hub<'a> {
    pub fn new(group: &'a Group, limits: Arc<MailboxLimits>) -> Self {
        Self {
            group,
            limits,
            audiences: Arc::default(),
            listener: None,
            reconnect_at: Instant::now(),
        }
    }

    pub async fn run(mut self, requests: &mut mpsc::UnboundedReceiver<Request>) {
        let mut waiting = Vec::new();
        loop {
            select! {
                _ = requests.recv_many(&mut waiting, REQUESTS_AT_ONCE) => self.serve(std::mem::take(&mut waiting)).await,
                () = self.care_due() => self.take_care().await,
            }
        }
    }

    async fn care_due(&mut self) {
        let deserted = self.audiences.lock().is_empty();
        match &mut self.listener {
            Some(listener) => listener.check_due().await,
            None if deserted => pending().await,
            None => sleep_until(self.reconnect_at).await,
        }
    }

    async fn take_care(&mut self) {
        if let Some(listener) = &mut self.listener {
            if !listener.is_sound(self.group).await {
                self.listener = None;
            }
        } else {
            self.listener = self.connect().await.ok();
            self.reconnect_at = Instant::now() + RECONNECT_PAUSE;
        }
    }

    /// Subscribes again to every topic, and only then tells of the gap: a subscriber that catches
    /// up when it hears of it must not miss what is published after that.
    async fn connect(&self) -> Result<Listener> {
        let (audiences, limits) = (self.audiences.clone(), self.limits.clone());
        let deliver = move |message: Message| {
            let published = Published::new(message.channel, message.payload, limits.clone());
            if let Some(audience) = audiences.lock().get(&message.topic) {
                for mailbox in audience.matching(&message.topic, &published.channel) {
                    mailbox.push(Event::Message(published.clone()));
                }
            }
        };
        let listener = Listener::connect(self.group, deliver).await?;
        let topics: Vec<_> = self.audiences.lock().keys().cloned().collect();
        for outcome in join_all(topics.into_iter().map(|topic| listener.subscribe(topic))).await {
            // A topic that an ACL refuses must not keep the others from coming back.
            if let Err(error @ Error::RedisUnavailable(_)) = outcome {
                return Err(error);
            }
        }
        for mailbox in self.audiences.lock().values().flat_map(Audience::everyone) {
            mailbox.push(Event::Gap);
        }
        Ok(listener)
    }

    async fn serve(&mut self, requests: Vec<Request>) {
        let (mut joining, mut leaving) = (Vec::new(), Vec::new());
        for request in requests {
            match request {
                Request::Join(_, answer) if answer.is_closed() => {}
                Request::Join(mailbox, answer) => joining.push((mailbox, answer)),
                Request::Leave(mailbox) => leaving.push(mailbox),
            }
        }
        // Joins first, because a subscriber that gave up early is in both lists.
        if !joining.is_empty() {
            self.join(joining).await;
        }
        self.leave(leaving).await;
    }

    async fn join(&mut self, joining: Vec<(Arc<Mailbox>, oneshot::Sender<Result<()>>)>) {
        let listener = match self.listener.take() {
            Some(listener) => Ok(listener),
            None => self.connect().await,
        };
        let listener = match listener {
            Ok(listener) => listener,
            Err(error) => {
                return joining
                    .into_iter()
                    .for_each(|(_, answer)| _ = answer.send(Err(error.clone())));
            }
        };

        // Subscribing twice is harmless, and so each joiner hears Redis's own answer.
        let confirmations = joining.into_iter().map(|(mailbox, answer)| {
            let mut audiences = self.audiences.lock();
            for topic in &mailbox.topics {
                audiences
                    .entry(topic.clone())
                    .or_default()
                    .add(topic, &mailbox);
            }
            let subscribed = join_all(
                mailbox
                    .topics
                    .iter()
                    .map(|topic| listener.subscribe(topic.clone())),
            );
            async move {
                let outcome: Result<()> = subscribed.await.into_iter().collect();
                let broken = matches!(outcome, Err(Error::RedisUnavailable(_)));
                _ = answer.send(outcome);
                broken
            }
        });
        let broken = join_all(confirmations).await.contains(&true);
        self.listener = (!broken).then_some(listener);
    }

    async fn leave(&mut self, leaving: Vec<Arc<Mailbox>>) {
        let mut deserted = Vec::new();
        for mailbox in leaving {
            let mut audiences = self.audiences.lock();
            for topic in &mailbox.topics {
                let Some(audience) = audiences.get_mut(topic) else {
                    continue;
                };
                audience.remove(topic, &mailbox);
                if audience.is_empty() {
                    audiences.remove(topic);
                    deserted.push(topic.clone());
                }
            }
        }
        if self.audiences.lock().is_empty() {
            self.listener = None;
        } else if let Some(listener) = &self.listener {
            // Should this fail, the next check replaces the connection.
            join_all(
                deserted
                    .into_iter()
                    .map(|topic| listener.unsubscribe(topic)),
            )
            .await;
        }
    }
}
