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

use crate::{
    backend::pubsub::Topic,
    capacity::{Charge, Permit},
    config::Limits,
    namespace::Prefix,
};

/// What a queued message costs besides its bytes.
const MESSAGE_OVERHEAD: usize = 128;
/// What each place in a mailbox costs, with the room that a queue keeps spare.
const ENTRY_SIZE: usize = 2 * size_of::<Event>();
/// How far a subscriber may fall behind while all the backlogs together are too long.
const BUFFER_UNDER_PRESSURE: usize = 16 << 10;

/// A published message, counted once however many mailboxes hold it.
pub struct Published {
    pub channel: Bytes,
    pub payload: Bytes,
    limits: Arc<MailboxLimits>,
}

impl Published {
    pub fn new(channel: Bytes, payload: Bytes, limits: Arc<MailboxLimits>) -> Arc<Self> {
        let published = Self {
            channel,
            payload,
            limits,
        };
        published.limits.used.fetch_add(published.size(), Relaxed);
        Arc::new(published)
    }

    fn size(&self) -> usize {
        self.channel.len() + self.payload.len() + MESSAGE_OVERHEAD
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        self.limits.used.fetch_sub(self.size(), Relaxed);
    }
}

pub enum Event {
    Message(Arc<Published>),
    Gap,
}

impl Event {
    fn size(&self) -> usize {
        match self {
            Self::Message(published) => published.size(),
            Self::Gap => 0,
        }
    }
}

/// The limits on limits, and the sum of them all.
pub struct MailboxLimits {
    each: usize,
    together: usize,
    used: AtomicUsize,
}

impl MailboxLimits {
    pub fn new(limits: &Limits) -> Self {
        Self {
            each: limits.subscriber_buffer,
            together: limits.max_bytes_in_flight / 4,
            used: AtomicUsize::new(0),
        }
    }

    /// Whether a mailbox that holds `queued` bytes may take `more`. As the backlogs together grow,
    /// the readers that are behind lose out first, and then large messages do.
    fn admit(&self, queued: usize, more: usize) -> bool {
        let used = self.used.load(Relaxed);
        let each = if used < self.together {
            self.each
        } else {
            self.each.min(BUFFER_UNDER_PRESSURE)
        };
        queued + more <= each || (queued == 0 && used < 2 * self.together)
    }
}

/// No channel matches more than one of these.
#[derive(Default)]
pub struct Filter {
    pub channels: HashSet<Bytes>,
    pub prefixes: Vec<Bytes>,
}

impl Filter {
    pub fn new(mut channels: HashSet<Bytes>, mut prefixes: Vec<Bytes>) -> Self {
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
        channels.retain(|channel| {
            let not_after = prefixes.partition_point(|prefix| prefix <= channel);
            (prefixes[..not_after].last()).is_none_or(|prefix| !channel.starts_with(prefix))
        });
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
}

pub struct Mailbox {
    pub topics: Vec<Topic>,
    pub filter: Filter,
    limits: Arc<MailboxLimits>,
    /// The events, and their size.
    queue: Mutex<(VecDeque<Event>, usize)>,
    arrived: Notify,
    /// A caller's place and bytes, which count until the hub too has let go of the mailbox.
    _held: Option<(Permit, Charge)>,
}

impl Mailbox {
    pub fn new(
        topics: Vec<Topic>,
        filter: Filter,
        limits: Arc<MailboxLimits>,
        held: Option<(Permit, Charge)>,
    ) -> Self {
        Self {
            topics,
            filter,
            limits,
            queue: Mutex::default(),
            arrived: Notify::new(),
            _held: held,
        }
    }

    /// A message that there is no room for becomes a gap.
    pub fn push(&self, event: Event) {
        let (events, size) = &mut *self.queue.lock();
        let event = if self.limits.admit(*size, event.size()) {
            event
        } else {
            Event::Gap
        };
        if !matches!((&event, events.back()), (Event::Gap, Some(Event::Gap))) {
            *size += event.size();
            self.limits.used.fetch_add(ENTRY_SIZE, Relaxed);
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
        self.limits.used.fetch_sub(ENTRY_SIZE, Relaxed);
        Some(event)
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.limits
            .used
            .fetch_sub(self.queue.get_mut().0.len() * ENTRY_SIZE, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: usize = 100_000;

    /// How many of ten idle mailboxes get a message rather than a gap.
    fn delivered(published: impl Fn(&Arc<MailboxLimits>) -> Arc<Published>) -> usize {
        let limits = Arc::new(MailboxLimits {
            each: 10 * MESSAGE,
            together: 2 * MESSAGE,
            used: AtomicUsize::new(0),
        });
        let mailboxes = [(); 10].map(|()| {
            let mailbox = Mailbox::new(Vec::new(), Filter::default(), limits.clone(), None);
            mailbox.push(Event::Message(published(&limits)));
            mailbox
        });
        let kept = mailboxes
            .iter()
            .filter(|mailbox| matches!(mailbox.pop(), Some(Event::Message(_))));
        kept.count()
    }

    fn large(limits: &Arc<MailboxLimits>) -> Arc<Published> {
        Published::new(Bytes::new(), vec![0; MESSAGE].into(), limits.clone())
    }

    #[test]
    fn stalled_readers_cannot_each_keep_a_large_message_of_their_own() {
        assert_eq!(delivered(large), 3);
    }

    #[test]
    fn one_message_to_many_readers_counts_once() {
        let shared = std::sync::OnceLock::new();
        assert_eq!(
            delivered(|limits| shared.get_or_init(|| large(limits)).clone()),
            10
        );
    }
}
