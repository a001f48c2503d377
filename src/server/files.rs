//! What the server reads from files and keeps up to date: clients, policies, certificates and
//! Envoy's limits.
//!
//! Files are compared by content rather than watched. That works on every file system, and sees
//! through the symlink swap by which Kubernetes updates a Secret or a ConfigMap.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::time::sleep;

use super::{connection::Front, tls};
use crate::{
    auth::Clients,
    config::{ClientTable, Config, File, Policies},
    engine::Engine,
    envoy,
};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A change counts once it has stood this long, so that a half-written file is not loaded.
const SETTLE: Duration = Duration::from_millis(100);

pub struct Loaded {
    pub clients: Clients,
    pub tls: Option<Arc<ServerConfig>>,
    pub envoy_limits: envoy::Limits,
}

/// At the start, any fault is fatal.
pub fn load(config: &Config) -> Result<Loaded> {
    let clients = match Clients::load(&config.clients) {
        _ if config.clients.is_empty() => Clients::open(),
        (clients, faults) => faults.into_iter().next().map_or(Ok(clients), Err)?,
    };
    let envoy_limits = config
        .settings
        .envoy
        .envoy_limits
        .as_deref()
        .map(envoy::Limits::load)
        .transpose()?;
    match envoy_limits.as_ref().map(envoy::Limits::domains) {
        Some(0) => tracing::warn!("the Envoy limits define no domain, so nothing is limited yet"),
        Some(domains) => tracing::info!(domains, "loaded the Envoy limits"),
        None => {}
    }
    Ok(Loaded {
        clients,
        tls: tls::load(&config.settings.security)?,
        envoy_limits: envoy_limits.unwrap_or_default(),
    })
}

/// The files of each kind, as they were before they were last loaded.
pub struct Watched([Snapshot; 3]);

impl Watched {
    /// To be taken before `load`, so that no change slips in between.
    pub fn snapshot(config: &Config) -> Self {
        Self([client_files(config), tls_files(config), envoy_files(config)].map(snapshot))
    }

    /// Never returns.
    pub async fn keep_loading(self, front: &Front) {
        let (Self([clients, certificates, limits]), engine) = (self, &*front.engine);
        let settings = &engine.config.settings;
        let tables = Mutex::new(engine.config.clients.clone());
        tokio::join!(
            on_change(
                "clients and policies",
                engine,
                clients,
                client_files,
                || reload_clients(engine, &mut tables.lock())
            ),
            on_change("certificates", engine, certificates, tls_files, || {
                tls::load(&settings.security).map(|tls| front.tls.store(tls))
            }),
            on_change("Envoy limits", engine, limits, envoy_files, || {
                let Some(path) = &settings.envoy.envoy_limits else {
                    return Ok(());
                };
                envoy::Limits::load_some(path)
                    .map(|limits| engine.envoy_limits.store(Arc::new(limits)))
            }),
        );
    }
}

/// A broken settings file keeps the old tables, and a bad policy the old policies. A client whose
/// token is gone is revoked.
fn reload_clients(engine: &Engine, tables: &mut Vec<ClientTable>) -> Result<()> {
    let had_clients = !tables.is_empty();
    let reread = settings_file(&engine.config).map(|path| {
        let file = File::read(&path)?;
        if engine.config.is_outdated_by(&file) {
            tracing::warn!(
                "settings other than [[clients]] and policies have changed, and need a restart"
            );
        }
        *tables = file.clients;
        let policies = Policies::new(&file.namespaces)?;
        engine.config.policies.store(Arc::new(policies));
        anyhow::Ok(())
    });
    let (clients, faults) = Clients::load(tables);
    if had_clients || !tables.is_empty() {
        engine.replace_clients(clients);
    }
    reread.transpose()?;
    faults.into_iter().next().map_or(Ok(()), Err)
}

/// A pipe can be read only once.
fn settings_file(config: &Config) -> Option<PathBuf> {
    config
        .settings
        .serving
        .config
        .clone()
        .filter(|path| path.is_file())
}

fn client_files(config: &Config) -> Vec<PathBuf> {
    let path = settings_file(config);
    let current = path
        .as_deref()
        .and_then(|path| File::read(path).ok())
        .map(|file| file.clients)
        .unwrap_or_default();
    current
        .iter()
        .chain(&config.clients)
        .filter_map(|client| client.token_file.clone())
        .chain(path)
        .collect()
}

fn tls_files(config: &Config) -> Vec<PathBuf> {
    let security = &config.settings.security;
    [
        &security.tls_cert,
        &security.tls_key,
        &security.tls_client_ca,
    ]
    .into_iter()
    .flatten()
    .cloned()
    .collect()
}

fn envoy_files(config: &Config) -> Vec<PathBuf> {
    config
        .settings
        .envoy
        .envoy_limits
        .iter()
        .flat_map(|path| envoy::files(path).unwrap_or_default())
        .collect()
}

type Snapshot = Vec<(PathBuf, Option<Vec<u8>>)>;

fn snapshot(paths: Vec<PathBuf>) -> Snapshot {
    let content = |path: &PathBuf| path.is_file().then(|| fs::read(path).ok()).flatten();
    paths
        .into_iter()
        .map(|path| (path.clone(), content(&path)))
        .collect()
}

async fn on_change(
    what: &str,
    engine: &Engine,
    mut loaded: Snapshot,
    files: fn(&Config) -> Vec<PathBuf>,
    reload: impl Fn() -> Result<()>,
) {
    let look = || snapshot(files(&engine.config));
    loop {
        sleep(LOOK_EVERY).await;
        let seen = look();
        // With no descriptor to spare every file looks unreadable, and every client revoked.
        if seen == loaded || fs::File::open("/").is_err() {
            continue;
        }
        sleep(SETTLE).await;
        if look() != seen {
            continue;
        }
        loaded = seen;
        match reload() {
            Ok(()) => tracing::info!("reloaded the {what}"),
            Err(error) => {
                engine.metrics.reload_failures.inc();
                tracing::error!(error = format!("{error:#}"), "could not reload the {what}");
            }
        }
    }
}
