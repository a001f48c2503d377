//! How to reach one Redis deployment, checked for sense.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use secrecy::{ExposeSecret, SecretString};

use super::{RedisUrl, file::BackendTable, settings::Redis};

pub const DEFAULT_GROUP: &str = "default";

#[derive(Clone)]
pub struct BackendConfig {
    pub name: String,
    pub url: RedisUrl,
    pub weight: u32,
    pub group: String,
    pub allow_eviction: bool,
    pub tls_name: Option<String>,
    pub password: Option<PasswordSource>,
    pub ca: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub sentinel_username: Option<String>,
    pub sentinel_password: Option<SecretString>,
}

#[derive(Clone)]
pub enum PasswordSource {
    File(PathBuf),
    Command {
        program: String,
        arguments: Vec<String>,
    },
}

impl BackendConfig {
    /// The one backend of a server with no `[[backends]]`.
    pub fn sole(url: SecretString, settings: &Redis) -> Result<Self> {
        Self::new(
            BackendTable {
                name: "default".into(),
                url,
                ..Default::default()
            },
            settings,
        )
    }

    /// Whatever the table leaves out comes from the scalar setting of the same meaning.
    pub(super) fn new(table: BackendTable, settings: &Redis) -> Result<Self> {
        let settings = settings.clone();
        let url: RedisUrl = table
            .url
            .expose_secret()
            .parse()
            .context("the Redis URL is not valid")?;

        let password = match password_source(table.password_file, table.password_command)? {
            None => password_source(
                settings.redis_password_file,
                settings.redis_password_command,
            )?,
            own => own,
        };
        ensure!(
            password.is_none() || url.info.redis_settings().password().is_none(),
            "the Redis URL has a password, and so does a password file or command; keep one"
        );

        let ca = table.ca.or(settings.redis_ca);
        let identity = match (
            table.cert.or(settings.redis_cert),
            table.key.or(settings.redis_key),
        ) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => bail!("`redis_cert` and `redis_key` go together"),
        };
        ensure!(
            url.is_tls() || (ca.is_none() && identity.is_none()),
            "`redis_ca` and `redis_cert` need a rediss:// URL"
        );

        Ok(Self {
            name: table.name,
            url,
            weight: table.weight,
            group: table.group.unwrap_or_else(|| DEFAULT_GROUP.into()),
            allow_eviction: table.allow_eviction.unwrap_or(settings.allow_eviction),
            tls_name: table.tls_name.or(settings.redis_tls_name),
            password,
            ca,
            identity,
            sentinel_username: table.sentinel_username.or(settings.sentinel_username),
            sentinel_password: table.sentinel_password.or(settings.sentinel_password),
        })
    }
}

fn password_source(
    file: Option<PathBuf>,
    command: Option<SecretString>,
) -> Result<Option<PasswordSource>> {
    Ok(match (file, command) {
        (Some(_), Some(_)) => {
            bail!("give `redis_password_file` or `redis_password_command`, not both")
        }
        (Some(path), None) => Some(PasswordSource::File(path)),
        (None, Some(command)) => {
            let words = shell_words::split(command.expose_secret())
                .context("`redis_password_command` is not valid")?;
            let mut words = words.into_iter();
            let program = words.next().context("`redis_password_command` is empty")?;
            Some(PasswordSource::Command {
                program,
                arguments: words.collect(),
            })
        }
        (None, None) => None,
    })
}
