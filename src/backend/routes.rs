//! The active deployment of a group, as a schedule sees it.

use std::sync::Arc;

use arc_swap::Guard;

use super::{
    connection::Node, deployment::Deployment, group::Group, schedule::Routes, topology::Topology,
};
use crate::{
    command::Command,
    error::{Error, Result},
};

pub struct ActiveRoutes<'a> {
    backend: usize,
    deployment: &'a Deployment,
    topology: Guard<Option<Arc<Topology>>>,
    /// With fewer replicas in sync, the caller's writes are not sent.
    least_replicas: usize,
}

impl<'a> ActiveRoutes<'a> {
    pub fn new(group: &'a Group, confirm_replicas: usize) -> Self {
        let (backend, deployment) = group.active();
        let least_replicas = deployment.discovery.connector.min_confirm_replicas;
        Self {
            backend,
            deployment,
            topology: deployment.topology_for_calls(),
            least_replicas: least_replicas.min(confirm_replicas),
        }
    }

    pub fn doubt(&self) {
        self.deployment.doubt();
    }
}

impl Routes for ActiveRoutes<'_> {
    type Node = Arc<Node>;

    fn backend(&self) -> usize {
        self.backend
    }

    fn is_cluster(&self) -> bool {
        self.topology.as_deref().is_some_and(Topology::is_cluster)
    }

    fn is_healthy(&self) -> bool {
        self.deployment.is_healthy()
    }

    fn node_for(&self, command: &Command) -> Result<&Arc<Node>> {
        let Some(topology) = self.topology.as_deref() else {
            self.doubt();
            return Err(self.deployment.unreached().into());
        };
        let node = topology.owner(&command.key).ok_or_else(|| {
            self.doubt();
            Error::RedisUnavailable("no node of the cluster serves this key's slot".into())
        })?;
        match node.endpoint.replicas.in_sync() {
            Some(count) if count < self.least_replicas && command.is_confirmed() => {
                Err(Error::RedisUnavailable(
                    format!("{count} replicas are in sync (`min_confirm_replicas`)").into(),
                ))
            }
            _ => Ok(node),
        }
    }

    fn node_at(&self, informant: &Arc<Node>, host: &str, port: u16) -> Option<Arc<Node>> {
        self.deployment
            .discovery
            .nodes
            .named_by(informant, host, port)
    }
}
