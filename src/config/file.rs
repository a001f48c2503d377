//! The TOML file: scalar settings, and the tables that have no flag.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use secrecy::SecretString;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use super::{parse, policy::RuleTable};
use crate::namespace::Namespace;

#[derive(Default)]
pub struct File {
    /// Each scalar setting by name, spelled as it would be after its flag.
    pub scalars: Vec<(String, String)>,
    pub namespaces: HashMap<Namespace, NamespaceTable>,
    pub clients: Vec<ClientTable>,
    pub backends: Vec<BackendTable>,
    /// Everything but the clients and the policies, which alone can change while the server runs.
    pub fixed: toml::Table,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct NamespaceTable {
    /// `Some(None)` for "never".
    #[serde(default, deserialize_with = "duration_or_never")]
    pub default_ttl: Option<Option<Duration>>,
    pub backend_group: Option<String>,
    #[serde(default, deserialize_with = "count_or_all")]
    pub confirm_replicas: Option<usize>,
    #[serde(default)]
    pub policies: HashMap<String, Vec<RuleTable>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct ClientTable {
    pub name: String,
    pub token: Option<SecretString>,
    pub token_file: Option<PathBuf>,
    pub certificate_name: Option<String>,
    pub namespaces: Vec<String>,
    pub access: Access,
}

/// What a client may do. Each level includes those before it, except that `Read` lacks `Limit`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Being charged against limits that the settings give.
    Limit,
    Read,
    Write,
    Admin,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct BackendTable {
    pub name: String,
    pub url: SecretString,
    #[serde(default)]
    pub weight: u32,
    pub group: Option<String>,
    pub allow_eviction: Option<bool>,
    pub tls_name: Option<String>,
    pub password_file: Option<PathBuf>,
    pub password_command: Option<SecretString>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub sentinel_username: Option<String>,
    pub sentinel_password: Option<SecretString>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&fs::read_to_string(path)?);
        read().with_context(|| format!("cannot load {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        // The parser's own report quotes the line, which may hold a secret.
        let mut table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            anyhow!(
                "line {}: {}",
                before.split(|&byte| byte == b'\n').count(),
                error.message()
            )
        })?;
        Ok(Self {
            clients: take(&mut table, "clients")?,
            fixed: without_policies(table.clone()),
            namespaces: take(&mut table, "namespaces")?,
            backends: take(&mut table, "backends")?,
            scalars: table.into_iter().map(scalar).collect::<Result<_>>()?,
        })
    }
}

fn without_policies(mut table: toml::Table) -> toml::Table {
    if let Some(toml::Value::Table(mut namespaces)) = table.remove("namespaces") {
        namespaces.retain(|_, namespace| {
            namespace.as_table_mut().is_none_or(|settings| {
                settings.remove("policies");
                !settings.is_empty()
            })
        });
        table.extend((!namespaces.is_empty()).then(|| ("namespaces".into(), namespaces.into())));
    }
    table
}

fn take<T: DeserializeOwned + Default>(table: &mut toml::Table, name: &str) -> Result<T> {
    let Some(value) = table.remove(name) else {
        return Ok(T::default());
    };
    value.try_into().map_err(|error: toml::de::Error| {
        let report = error.to_string().trim().replace('\n', " ");
        // A value of the wrong type is quoted in the report, and may be a secret.
        match report.rsplit_once(", expected ") {
            Some((_, wanted)) if report.starts_with("invalid type") => {
                anyhow!("in `{name}`: expected {wanted}")
            }
            _ => anyhow!("in `{name}`: {report}"),
        }
    })
}

fn scalar((name, value): (String, toml::Value)) -> Result<(String, String)> {
    match value {
        toml::Value::String(text) => Ok((name, text)),
        toml::Value::Array(_) | toml::Value::Table(_) => {
            bail!("`{name}` is not a table or list that Tallybox knows")
        }
        other => Ok((name, other.to_string())),
    }
}

fn duration_or_never<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Option<Duration>>, D::Error> {
    let text = String::deserialize(input)?;
    let duration = (text != "never").then(|| parse::duration(&text));
    duration
        .transpose()
        .map(Some)
        .map_err(serde::de::Error::custom)
}

fn count_or_all<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    let count = scalar(("confirm_replicas".into(), toml::Value::deserialize(input)?));
    let count = count.and_then(|(_, text)| parse::count_or_all(&text));
    count.map(Some).map_err(serde::de::Error::custom)
}
