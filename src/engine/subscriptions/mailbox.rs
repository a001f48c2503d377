//! One subscriber's filter and backlog. Delivery never waits for a reader.

use std::{
    collections::{HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{backend::pubsub::Topic, config::Limits, namespace::Prefix};

/// What a queued message costs besides its bytes.
const MESSAGE_OVERHEAD: usize = 128;
/// How far a subscriber may fall behind while all the backlogs together are too long.
const BUFFER_UNDER_PRESSURE: usize = 16 << 10;

pub enum Event {
    Message { channel: Bytes, payload: Bytes },
    Gap,
}

impl Event {
    fn size(&self) -> usize {
        match self {
            Self::Message { channel, payload } => channel.len() + payload.len() + MESSAGE_OVERHEAD,
            Self::Gap => 0,
        }
    }
}

/// The limits on backlogs, and the sum of them all.
pub struct Backlogs {
    each: usize,
    together: usize,
    used: AtomicUsize,
}

impl Backlogs {
    pub fn new(limits: &Limits) -> Self {
        Self {
            each: limits.subscriber_buffer,
            together: limits.max_bytes_in_flight / 4,
            used: AtomicUsize::new(0),
        }
    }

    fn allowed_each(&self) -> usize {
        if self.used.load(Relaxed) < self.together {
            self.each
        } else {
            self.each.min(BUFFER_UNDER_PRESSURE)
        }
    }
}

pub struct Filter {
    channels: HashSet<Bytes>,
    /// Sorted, and none starts with another, so at most one can match a channel.
    prefixes: Vec<Prefix>,
}

impl Filter {
    pub fn new(channels: HashSet<Bytes>, mut prefixes: Vec<Prefix>) -> Self {
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.as_bytes().starts_with(shorter.as_bytes()));
        Self { channels, prefixes }
    }

    /// With any prefix it hears the whole namespace, and only that. So no message arrives twice,
    /// and an ACL of `&namespace:*`, which permits no other pattern, is enough.
    pub fn topics(&self, whole_namespace: &Prefix) -> Vec<Topic> {
        match self.prefixes.is_empty() {
            true => self.channels.iter().cloned().map(Topic::Channel).collect(),
            false => vec![Topic::Pattern(whole_namespace.pattern())],
        }
    }

    fn matches(&self, channel: &[u8]) -> bool {
        let not_after = self
            .prefixes
            .partition_point(|prefix| prefix.as_bytes() <= channel);
        self.prefixes[..not_after]
            .last()
            .is_some_and(|prefix| channel.starts_with(prefix.as_bytes()))
            || self.channels.contains(channel)
    }
}

pub struct Mailbox {
    pub topics: Vec<Topic>,
    filter: Filter,
    backlogs: Arc<Backlogs>,
    /// The events, and their size.
    queue: Mutex<(VecDeque<Event>, usize)>,
    arrived: Notify,
}

impl Mailbox {
    pub fn new(topics: Vec<Topic>, filter: Filter, backlogs: Arc<Backlogs>) -> Self {
        Self {
            topics,
            filter,
            backlogs,
            queue: Mutex::default(),
            arrived: Notify::new(),
        }
    }

    pub fn offer(&self, channel: &Bytes, payload: &Bytes) {
        if self.filter.matches(channel) {
            self.push(Event::Message {
                channel: channel.clone(),
                payload: payload.clone(),
            });
        }
    }

    /// A reader that has caught up gets any message. One too far behind gets a gap instead.
    pub fn push(&self, event: Event) {
        let (events, size) = &mut *self.queue.lock();
        let fits = *size == 0 || *size + event.size() <= self.backlogs.allowed_each();
        let event = if fits { event } else { Event::Gap };
        if !matches!((&event, events.back()), (Event::Gap, Some(Event::Gap))) {
            *size += event.size();
            self.backlogs.used.fetch_add(event.size(), Relaxed);
            events.push_back(event);
            self.arrived.notify_one();
        }
    }

    pub async fn next(&self) -> Event {
        loop {
            if let Some(event) = self.pop() {
                return event;
            }
            self.arrived.notified().await;
        }
    }

    fn pop(&self) -> Option<Event> {
        let (events, size) = &mut *self.queue.lock();
        let event = events.pop_front()?;
        *size -= event.size();
        self.backlogs.used.fetch_sub(event.size(), Relaxed);
        Some(event)
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.backlogs
            .used
            .fetch_sub(self.queue.get_mut().1, Relaxed);
    }
}
