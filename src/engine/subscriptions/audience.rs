//! The subscribers of one topic, indexed so that a message costs what its matches cost.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;

use super::mailbox::Mailbox;
use crate::backend::pubsub::Topic;

/// By their address.
type Mailboxes = HashMap<usize, Arc<Mailbox>>;

#[derive(Default)]
pub struct Audience {
    everyone: Mailboxes,
    /// For a pattern: those that want a channel, and by its length those that want a prefix.
    by_channel: HashMap<Bytes, Mailboxes>,
    by_prefix: BTreeMap<usize, HashMap<Bytes, Mailboxes>>,
}

impl Audience {
    pub fn is_empty(&self) -> bool {
        self.everyone.is_empty()
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.everyone.values()
    }

    pub fn add(&mut self, topic: &Topic, mailbox: &Arc<Mailbox>) {
        let enter =
            |mailboxes: &mut Mailboxes| _ = mailboxes.insert(address(mailbox), mailbox.clone());
        enter(&mut self.everyone);
        if let Topic::Pattern(_) = topic {
            for channel in &mailbox.filter.channels {
                enter(self.by_channel.entry(channel.clone()).or_default());
            }
            for prefix in &mailbox.filter.prefixes {
                let same_length = self.by_prefix.entry(prefix.len()).or_default();
                enter(same_length.entry(prefix.clone()).or_default());
            }
        }
    }

    pub fn remove(&mut self, topic: &Topic, mailbox: &Arc<Mailbox>) {
        let leave = |index: &mut HashMap<Bytes, Mailboxes>, name: &Bytes| {
            if let Some(mailboxes) = index.get_mut(name) {
                mailboxes.remove(&address(mailbox));
                if mailboxes.is_empty() {
                    index.remove(name);
                }
            }
        };
        self.everyone.remove(&address(mailbox));
        if let Topic::Pattern(_) = topic {
            for channel in &mailbox.filter.channels {
                leave(&mut self.by_channel, channel);
            }
            for prefix in &mailbox.filter.prefixes {
                let same_length = self.by_prefix.entry(prefix.len()).or_default();
                leave(same_length, prefix);
                if same_length.is_empty() {
                    self.by_prefix.remove(&prefix.len());
                }
            }
        }
    }

    /// Each mailbox that wants a message, once.
    pub fn matching<'a>(
        &'a self,
        topic: &Topic,
        channel: &'a [u8],
    ) -> impl Iterator<Item = &'a Arc<Mailbox>> {
        let exact = match topic {
            Topic::Channel(_) => Some(&self.everyone),
            Topic::Pattern(_) => self.by_channel.get(channel),
        };
        let prefixes = self.by_prefix.range(..=channel.len());
        let prefixed = prefixes.filter_map(|(length, index)| index.get(&channel[..*length]));
        exact.into_iter().chain(prefixed).flat_map(HashMap::values)
    }
}

fn address(mailbox: &Arc<Mailbox>) -> usize {
    Arc::as_ptr(mailbox).addr()
}
