//! Which Redis deployments a namespace lives on.

use anyhow::{Result, ensure};

use super::{BackendConfig, Config, backend::DEFAULT_GROUP};
use crate::namespace::Namespace;

impl Config {
    /// Sorted by name. The embedded Redis is the default group.
    pub fn groups(&self) -> Vec<&str> {
        let mut groups: Vec<_> = self.backends.iter().map(|it| it.group.as_str()).collect();
        groups.sort_unstable();
        groups.dedup();
        groups
    }

    /// The place of a namespace's group among [`Self::groups`].
    pub fn group_number(&self, namespace: &Namespace) -> usize {
        let group = self.group_of(namespace);
        self.groups().partition_point(|name| *name < group)
    }

    /// The same on every replica: the default namespace if that is in the group, else the first.
    pub fn first_namespace_of(&self, group: &str) -> &Namespace {
        let default = &self.settings.data.namespace;
        let members = self.namespaces.keys().chain([default]);
        let members = members.filter(|namespace| self.group_of(namespace) == group);
        (members.min_by_key(|it| (*it != default, it.name()))).unwrap_or(default)
    }

    /// The most replicas that a namespace's writes wait for.
    pub fn confirm_replicas(&self, namespace: &Namespace) -> usize {
        let own = self
            .namespaces
            .get(namespace)
            .and_then(|it| it.confirm_replicas);
        own.unwrap_or(self.settings.redis.confirm_replicas)
    }

    /// What follows the name of each of a namespace's channels. On database 0, nothing does.
    pub fn channel_suffix(&self, namespace: &Namespace) -> Vec<u8> {
        let group = self.group_of(namespace);
        let database = |it: &BackendConfig| it.url.info.redis_settings().db();
        match self
            .backends
            .iter()
            .filter(|it| it.group == group)
            .map(database)
            .min()
        {
            None | Some(0) => Vec::new(),
            Some(database) => [&b"\xFF"[..], database.to_string().as_bytes()].concat(),
        }
    }

    pub(super) fn check_groups(&self) -> Result<()> {
        let groups = self.groups();
        let exists = |name| groups.contains(&name) || (groups.is_empty() && name == DEFAULT_GROUP);
        ensure!(
            exists(DEFAULT_GROUP),
            "no backend is in the group `{DEFAULT_GROUP}`, which has the namespaces that name none"
        );
        for namespace in self.namespaces.keys() {
            let group = self.group_of(namespace);
            ensure!(
                exists(group),
                "the namespace `{namespace}` names the group `{group}`, which no backend is in"
            );
        }
        let redis = &self.settings.redis;
        ensure!(
            redis.min_confirm_replicas <= redis.confirm_replicas,
            "`min_confirm_replicas` must not be more than `confirm_replicas`"
        );
        Ok(())
    }

    fn group_of(&self, namespace: &Namespace) -> &str {
        let own = self
            .namespaces
            .get(namespace)
            .and_then(|it| it.backend_group.as_deref());
        own.unwrap_or(DEFAULT_GROUP)
    }
}
