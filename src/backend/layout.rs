//! Which nodes hold keys at some moment, and whether keys are moving between them.

use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::cmd;

use super::{Backends, node::Node, topology::Topology};
use crate::error::Result;

pub struct Layout {
    /// The primaries, and any node that is being given its first slot.
    pub nodes: Vec<Arc<Node>>,
    topology: Arc<Topology>,
    migrating: bool,
}

impl Layout {
    /// Asked afresh if the active deployment is a cluster.
    pub async fn of(backends: &Backends) -> Result<Self> {
        let deployment = backends.active().1;
        if deployment.current_topology()?.is_cluster() {
            deployment.rediscover().await;
        }
        let topology = deployment.current_topology()?;
        let primaries = topology.primaries().iter().map(|primary| &primary.node);
        let (mut nodes, mut migrating): (Vec<_>, _) = (primaries.clone().cloned().collect(), false);

        if topology.is_cluster() {
            // Only the two nodes concerned know of a migration, so each primary is asked.
            let question = cmd("CLUSTER").arg("NODES").take();
            let views =
                try_join_all(primaries.clone().map(|node| node.ask::<String>(&question))).await?;
            for (source, view) in primaries.zip(&views) {
                for (host, port) in migration_targets(view) {
                    migrating = true;
                    let target = deployment.discovery.node(source, host, port);
                    if nodes.iter().all(|node| node.address != target.address) {
                        nodes.push(target);
                    }
                }
            }
        }
        Ok(Self {
            nodes,
            topology,
            migrating,
        })
    }

    /// Whether every node of this layout was also one of `earlier`.
    pub fn is_covered_by(&self, earlier: &Self) -> bool {
        self.nodes.iter().all(|node| {
            earlier
                .nodes
                .iter()
                .any(|known| known.address == node.address)
        })
    }

    /// Whether no key has changed nodes since `earlier`.
    pub fn is_unmoved_since(&self, earlier: &Self) -> bool {
        !self.migrating && self.topology == earlier.topology
    }
}

/// In `CLUSTER NODES`, a line is `<id> <host>:<port>@<bus port> ...`, and the answering node's own
/// ends with `[<slot>->-<id>]` for each slot that it is giving away.
fn migration_targets(view: &str) -> impl Iterator<Item = (&str, u16)> {
    let ids = view
        .split_whitespace()
        .filter_map(|word| word.split_once("->-")?.1.strip_suffix(']'));
    ids.filter_map(|id| {
        let line = view.lines().find_map(|line| line.strip_prefix(id))?;
        let (host, port) = line.trim_start().split_once('@')?.0.rsplit_once(':')?;
        Some((host, port.parse().ok()?))
    })
}
