//! The connection on which a replica hears published messages.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use deadpool_redis::Connection;
use redis::{PushKind, RedisError, Value, cmd};
use tokio::{select, sync::Notify, time::interval};

use super::{
    Group,
    connection::{Node, Pool},
    topology::first_answer,
};
use crate::{
    command::Refusal,
    error::{Error, Result},
};

/// How often the connection is checked, since one that only listens never notices silence.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// What Redis is asked to deliver.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Channel(Bytes),
    Pattern(Bytes),
}

pub struct Message {
    pub topic: Topic,
    pub channel: Bytes,
    pub payload: Bytes,
}

pub struct Listener {
    connection: Connection,
    node: Arc<Node>,
    closed: Arc<Notify>,
    checks: tokio::time::Interval,
    generation: u64,
    _pool: Pool,
}

impl Listener {
    /// Connects to a primary of the active deployment. Any will do, as a cluster tells them all.
    pub async fn connect(
        group: &Group,
        deliver: impl Fn(Message) + Clone + Send + Sync + 'static,
    ) -> Result<Self> {
        let deployment = group.active().1;
        let topology = deployment.current_topology()?;
        let primaries = topology.primaries().to_vec();

        let attempt = async |node: Arc<Node>| {
            let (closed, deliver) = (Arc::new(Notify::new()), deliver.clone());
            let on_close = closed.clone();
            let on_push = move |push: redis::PushInfo| match push.kind {
                PushKind::Disconnection => on_close.notify_one(),
                kind => message(&kind, push.data).into_iter().for_each(&deliver),
            };
            let (pool, generation) = (node.listening(on_push), node.endpoint.generation());
            let mut checks = interval(CHECK_INTERVAL);
            checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            Ok(Self {
                connection: pool.get().await?,
                node,
                closed,
                checks,
                generation,
                _pool: pool,
            })
        };
        Ok(first_answer(primaries, attempt).await?)
    }

    /// Returns once Redis has confirmed it.
    pub fn subscribe(&self, topic: Topic) -> impl Future<Output = Result<()>> + use<> {
        let mut connection = self.connection.clone();
        async move {
            match topic {
                Topic::Channel(channel) => connection.subscribe(&channel[..]).await,
                Topic::Pattern(pattern) => connection.psubscribe(&pattern[..]).await,
            }
            .map_err(explain)
        }
    }

    pub fn unsubscribe(&self, topic: Topic) -> impl Future<Output = Result<()>> + use<> {
        let mut connection = self.connection.clone();
        async move {
            match topic {
                Topic::Channel(channel) => connection.unsubscribe(&channel[..]).await,
                Topic::Pattern(pattern) => connection.punsubscribe(&pattern[..]).await,
            }
            .map_err(explain)
        }
    }

    /// Waits until it is time for `is_sound`.
    pub async fn check_due(&mut self) {
        select! {
            () = self.closed.notified() => {}
            _ = self.checks.tick() => {}
        }
    }

    /// Whether the connection answers, and still leads to a primary of the active deployment.
    pub async fn is_sound(&mut self, group: &Group) -> bool {
        group.active().1.primaries().contains(&self.node)
            && self.generation == self.node.endpoint.generation()
            && cmd("PING").exec_async(&mut self.connection).await.is_ok()
    }
}

fn explain(error: RedisError) -> Error {
    let refusal = error.code().zip(error.detail());
    match refusal.map(|(code, details)| Refusal::classify(code, details)) {
        Some(Refusal::Forbidden | Refusal::Failed(_)) => {
            Error::RedisRefused(error.to_string().into())
        }
        _ => Error::RedisUnavailable(error.to_string().into()),
    }
}

fn message(kind: &PushKind, data: Vec<Value>) -> Option<Message> {
    let mut strings = data.into_iter().map_while(|value| match value {
        Value::BulkString(bytes) => Some(Bytes::from(bytes)),
        _ => None,
    });
    let first = strings.next()?;
    let (topic, channel) = match kind {
        PushKind::Message => (Topic::Channel(first.clone()), first),
        PushKind::PMessage => (Topic::Pattern(first), strings.next()?),
        _ => return None,
    };
    Some(Message {
        topic,
        channel,
        payload: strings.next()?,
    })
}
