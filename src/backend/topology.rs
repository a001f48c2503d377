//! Which node holds which keys. Standalone and Sentinel deployments are the one-node case.

use std::{ops::RangeInclusive, sync::Arc};

use super::node::Node;
use crate::{namespace::Key, slot::SLOTS};

pub struct Topology {
    /// In the order of their lowest slots.
    primaries: Vec<Primary>,
    /// For each slot of a cluster, an index into `primaries`. Empty if there is no cluster.
    owners: Vec<Option<u16>>,
}

pub struct Primary {
    pub node: Arc<Node>,
    /// Names the shard in a way that outlasts a failover.
    pub first_slot: u16,
}

impl Topology {
    pub fn single(node: Arc<Node>) -> Self {
        Self {
            primaries: vec![Primary {
                node,
                first_slot: 0,
            }],
            owners: Vec::new(),
        }
    }

    pub fn cluster(mut ranges: Vec<(RangeInclusive<u16>, Arc<Node>)>) -> Self {
        ranges.sort_by_key(|(slots, _)| *slots.start());
        let mut primaries: Vec<Primary> = Vec::new();
        let mut owners = vec![None; SLOTS];
        for (slots, node) in ranges {
            let known = primaries
                .iter()
                .position(|primary| Arc::ptr_eq(&primary.node, &node));
            let index = known.unwrap_or_else(|| {
                primaries.push(Primary {
                    node,
                    first_slot: *slots.start(),
                });
                primaries.len() - 1
            });
            if let Some(owned) =
                owners.get_mut(usize::from(*slots.start())..=usize::from(*slots.end()))
            {
                owned.fill(Some(index as u16));
            }
        }
        Self { primaries, owners }
    }

    pub fn is_cluster(&self) -> bool {
        !self.owners.is_empty()
    }

    pub fn primaries(&self) -> &[Primary] {
        &self.primaries
    }

    /// `None` if no node serves the key's slot.
    pub fn owner(&self, key: &Key) -> Option<&Arc<Node>> {
        let index = if self.is_cluster() {
            self.owners[usize::from(key.slot())]?
        } else {
            0
        };
        Some(&self.primaries[usize::from(index)].node)
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        let addresses = |topology: &Self| -> Vec<_> {
            topology
                .primaries
                .iter()
                .map(|primary| primary.node.address.clone())
                .collect()
        };
        self.owners == other.owners && addresses(self) == addresses(other)
    }
}
