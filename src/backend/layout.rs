//! Which nodes hold keys at some moment, and whether keys are moving between them.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Group, connection::Node, digest::stable_hash, topology::Topology};
use crate::{
    command::Command,
    error::{Error, Result},
};

const MOST_SWEEPS: u64 = 8;

pub struct Layout {
    /// The primaries, and any node that is being given its first slot; by id.
    pub nodes: Vec<Arc<Node>>,
    topology: Arc<Topology>,
    migrating: bool,
}

impl Layout {
    /// As last discovered, which says nothing of migrations.
    pub fn known(group: &Group) -> Result<Self> {
        let topology = group.active().1.current_topology()?;
        if !topology.is_whole() {
            return Err(incomplete());
        }
        let primaries = topology.primaries().iter();
        let mut nodes: Vec<_> = primaries.cloned().collect();
        nodes.sort_by_key(|node| node.id);
        Ok(Self {
            nodes,
            topology,
            migrating: false,
        })
    }

    /// Asked afresh if the active deployment is a cluster.
    pub async fn fresh(group: &Group) -> Result<Self> {
        let deployment = group.active().1;
        if !deployment.current_topology()?.is_cluster() {
            return Self::known(group);
        }
        deployment.rediscover().await;
        let mut layout = Self::known(group)?;

        // Only the two nodes concerned know of a migration, so each primary is asked.
        let (primaries, question) = (
            layout.nodes.clone(),
            Command::keyless("CLUSTER").arg("NODES"),
        );
        let views = try_join_all(
            primaries
                .iter()
                .map(|node| node.ask::<String>(question.clone())),
        );
        for (source, view) in primaries.iter().zip(views.await?) {
            for (host, port) in migration_targets(&view, source.endpoint.host()) {
                layout.migrating = true;
                let target = deployment.discovery.nodes.named_by(source, host, port);
                layout.nodes.push(target.ok_or_else(incomplete)?);
            }
        }
        layout.nodes.sort_by_key(|node| node.id);
        layout.nodes.dedup_by_key(|node| node.id);
        Ok(layout)
    }
}

/// One walk over every node, in numbers that a page token can carry.
///
/// A sweep misses a key that moves to a node already swept. A reshard moves each key once, so a
/// second sweep of the same nodes finds it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sweep {
    /// Digests of the layout at its start.
    pub nodes: u64,
    pub slots: u64,
    /// How many sweeps came before it.
    pub earlier: u64,
    /// Whether the one before it covered the same nodes.
    pub is_second: bool,
}

impl Sweep {
    pub fn first(layout: &Layout) -> Self {
        let ids: Vec<_> = layout.nodes.iter().map(|node| node.id).collect();
        Self {
            nodes: stable_hash(&ids),
            slots: stable_hash(&*layout.topology),
            ..Self::default()
        }
    }

    /// The sweep that must follow this finished one, unless no key can have been missed.
    pub fn next(self, now: &Layout) -> Result<Option<Self>> {
        let next = self.repeat(now)?;
        let is_second = next.nodes == self.nodes;
        let is_unmoved = next.slots == self.slots && !now.migrating;
        let is_done = is_unmoved || (is_second && self.is_second);
        Ok((!is_done).then_some(Self { is_second, ..next }))
    }

    /// A sweep that starts over.
    pub fn repeat(self, now: &Layout) -> Result<Self> {
        if self.earlier >= MOST_SWEEPS {
            return Err(Error::RedisUnavailable(
                "the nodes kept changing, so some keys may have been missed; start again".into(),
            ));
        }
        Ok(Self {
            earlier: self.earlier + 1,
            ..Self::first(now)
        })
    }
}

fn incomplete() -> Error {
    Error::RedisUnavailable("some slots have no primary whose address is known".into())
}

/// In `CLUSTER NODES`, a line is `<id> <ip>:<port>@<bus port>,<host name> <flags> ...`, and the
/// answering node's own ends with `[<slot>->-<id>]` for each slot that it is giving away.
///
/// If that node was reached by its host name, the cluster prefers names, and so the others go by theirs.
fn migration_targets<'a>(view: &'a str, reached_at: &str) -> impl Iterator<Item = (&'a str, u16)> {
    let address = |line: &'a str| line.split(' ').nth(1);
    let host_name = |address: &'a str| address.split(',').nth(1).filter(|it| !it.is_empty());
    let own = view.lines().find(|line| line.contains("myself"));
    let prefers_names = own.and_then(address).and_then(host_name) == Some(reached_at);

    let words = view.split_whitespace();
    let ids = words.filter_map(|word| word.split_once("->-")?.1.strip_suffix(']'));
    ids.filter_map(move |id| {
        let address = address(view.lines().find(|line| line.starts_with(id))?)?;
        let (ip, port) = address.split_once('@')?.0.rsplit_once(':')?;
        let host = match prefers_names {
            true => host_name(address).unwrap_or("?"),
            false => ip,
        };
        Some((host, port.parse().ok()?))
    })
}
