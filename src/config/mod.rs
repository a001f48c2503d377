//! Settings: what they are, how they are spelled, and which of them make sense together.

mod backend;
mod file;
mod groups;
pub mod parse;
mod policy;
mod redis_url;
mod settings;

use std::{
    collections::{HashMap, HashSet},
    num::NonZeroUsize,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;

pub use self::{
    backend::{BackendConfig, PasswordSource},
    file::{Access, ClientTable, File},
    policy::{Policies, Policy},
    redis_url::{RedisUrl, Sentinels},
    settings::*,
};
use crate::namespace::Namespace;

/// Room in a reply for what protobuf wraps around one key and one value.
const FRAMING: usize = 1024;

pub struct Config {
    pub settings: Settings,
    pub clients: Vec<ClientTable>,
    /// Empty when the embedded Redis is to be used.
    pub backends: Vec<BackendConfig>,
    /// Replaced when the settings file changes.
    pub policies: ArcSwap<Policies>,
    namespaces: HashMap<Namespace, file::NamespaceTable>,
    fixed: toml::Table,
}

impl Config {
    pub fn new(settings: Settings, file: File) -> Result<Self> {
        let mut backends = Vec::new();
        if let Some(url) = settings.redis.redis_url.clone() {
            ensure!(
                file.backends.is_empty(),
                "give `redis_url` or [[backends]], not both"
            );
            backends
                .push(BackendConfig::sole(url, &settings.redis).context("cannot use `redis_url`")?);
        }
        let mut names = HashSet::new();
        for table in file.backends {
            let name = table.name.clone();
            ensure!(
                names.insert(name.clone()),
                "two [[backends]] are named `{name}`"
            );
            let backend = BackendConfig::new(table, &settings.redis);
            backends.push(backend.with_context(|| format!("cannot use the backend `{name}`"))?);
        }

        let config = Self {
            settings,
            clients: file.clients,
            backends,
            policies: ArcSwap::from_pointee(Policies::new(&file.namespaces)?),
            namespaces: file.namespaces,
            fixed: file.fixed,
        };
        config.check_exposure()?;
        config.check_tls()?;
        config.check_limits()?;
        config.check_groups()?;
        Ok(config)
    }

    pub fn default_ttl(&self, namespace: &Namespace) -> Option<Duration> {
        let own = self
            .namespaces
            .get(namespace)
            .and_then(|table| table.default_ttl);
        own.unwrap_or(self.settings.data.default_ttl)
    }

    pub fn workers(&self) -> usize {
        let cores = || thread::available_parallelism().ok();
        (self.settings.serving.workers.or_else(cores)).map_or(1, NonZeroUsize::get)
    }

    /// Whether the settings name a namespace.
    pub fn names(&self, namespace: &Namespace) -> bool {
        *namespace == self.settings.data.namespace || self.namespaces.contains_key(namespace)
    }

    /// Whether a newer settings file differs in what only a restart takes up.
    pub fn is_outdated_by(&self, file: &File) -> bool {
        self.fixed != file.fixed
    }

    fn check_exposure(&self) -> Result<()> {
        let listen = self.settings.serving.listen;
        let anonymous = self.settings.security.allow_anonymous;
        ensure!(
            !anonymous || self.clients.is_empty(),
            "--allow-anonymous cannot be combined with [[clients]]"
        );
        if listen.ip().is_loopback() {
            return Ok(());
        }
        ensure!(
            anonymous || !self.clients.is_empty(),
            "{listen} is beyond loopback, and with no [[clients]] every caller is an admin; \
             configure clients, or pass --allow-anonymous"
        );
        ensure!(
            !self.backends.is_empty(),
            "{listen} is beyond loopback, where replicas with an embedded Redis would each count \
             alone; give --redis-url"
        );
        Ok(())
    }

    fn check_tls(&self) -> Result<()> {
        let Security {
            tls_cert,
            tls_key,
            tls_client_ca,
            tls_client_optional,
            ..
        } = &self.settings.security;
        ensure!(
            tls_cert.is_some() == tls_key.is_some(),
            "`tls_cert` and `tls_key` go together"
        );
        ensure!(
            tls_client_ca.is_none() || tls_cert.is_some(),
            "`tls_client_ca` needs `tls_cert`"
        );
        ensure!(
            !tls_client_optional || tls_client_ca.is_some(),
            "`tls_client_optional` needs `tls_client_ca`"
        );
        ensure!(
            tls_client_ca.is_some()
                || self
                    .clients
                    .iter()
                    .all(|client| client.certificate_name.is_none()),
            "a client with a `certificate_name` needs `tls_client_ca`"
        );
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        let limits = &self.settings.limits;
        let entry = limits
            .max_value_size
            .saturating_add(limits.max_key_size)
            .saturating_add(FRAMING);
        ensure!(
            entry <= limits.max_reply_size,
            "`max_reply_size` must be at least `max_value_size` + `max_key_size` + {FRAMING} bytes, \
             so that whatever is stored can be read back"
        );
        ensure!(
            limits.max_bytes_in_flight / 2 >= limits.max_reply_size.max(limits.max_request_size),
            "`max_bytes_in_flight` must be at least twice `max_request_size` and `max_reply_size`"
        );
        Ok(())
    }
}
