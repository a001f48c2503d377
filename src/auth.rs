//! Who is calling, and which namespaces they may use.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, bail, ensure};
use foldhash::HashMap;
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    config::{Access, ClientTable, parse},
    error::{Error, Result},
    namespace::Namespace,
};

/// What a call shows to prove who makes it.
#[derive(Clone)]
pub enum Credential {
    Token(TokenDigest),
    /// The names in the connection's verified certificate: none if it has no certificate.
    Certificate,
    Malformed,
}

impl Credential {
    /// An `authorization` header, if there is one, outranks the connection's certificate.
    pub fn from_header(authorization: Option<&[u8]>) -> Self {
        match authorization.map(|header| header.split_at_checked("bearer ".len())) {
            None => Self::Certificate,
            Some(Some((scheme, token))) if scheme.eq_ignore_ascii_case(b"bearer ") => {
                Self::Token(TokenDigest::of(token.trim_ascii()))
            }
            Some(_) => Self::Malformed,
        }
    }
}

/// Tokens are looked up and compared as SHA-256 digests, so timing says nothing of their bytes.
#[derive(Clone, Eq)]
pub struct TokenDigest([u128; 2]);

impl TokenDigest {
    fn of(token: &[u8]) -> Self {
        let digest = Sha256::digest(token);
        let (halves, _) = digest.as_chunks();
        Self([
            u128::from_le_bytes(halves[0]),
            u128::from_le_bytes(halves[1]),
        ])
    }
}

impl PartialEq for TokenDigest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl std::hash::Hash for TokenDigest {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0[0].hash(state);
    }
}

pub struct Client {
    pub name: String,
    /// `None` stands for every namespace.
    namespaces: Option<Vec<Namespace>>,
    pub access: Access,
}

/// Every caller, on a server with no clients.
static ANONYMOUS: LazyLock<Arc<Client>> = LazyLock::new(|| {
    Arc::new(Client {
        name: "anonymous".into(),
        namespaces: None,
        access: Access::Admin,
    })
});

impl Client {
    pub fn is_anonymous(&self) -> bool {
        std::ptr::eq(self, &**ANONYMOUS)
    }

    /// The namespace of its calls that name none, if it has only one.
    pub fn home(&self) -> Option<&Namespace> {
        match self.namespaces.as_deref() {
            Some([only]) => Some(only),
            _ => None,
        }
    }

    /// Whether its table lists a namespace by name.
    pub fn names(&self, namespace: &Namespace) -> bool {
        self.namespaces.iter().flatten().any(|it| it == namespace)
    }

    pub fn enter(&self, namespace: &Namespace) -> Result<()> {
        if self.namespaces.is_some() && !self.names(namespace) {
            return Err(Error::NamespaceDenied(namespace.to_string()));
        }
        Ok(())
    }
}

/// The configured clients.
#[derive(Default)]
pub struct Clients {
    /// Whether every caller is an admin. Only a start with no clients makes it so, never a reload.
    open: bool,
    by_token: HashMap<TokenDigest, Arc<Client>>,
    by_certificate: HashMap<String, Arc<Client>>,
}

impl Clients {
    pub fn open() -> Self {
        Self {
            open: true,
            ..Self::default()
        }
    }

    /// Admits every client that is well described, and says what is wrong with the others.
    pub fn load(tables: &[ClientTable]) -> (Self, Vec<anyhow::Error>) {
        let mut clients = Self::default();
        let mut names = HashSet::new();
        let mut add = |table: &ClientTable| {
            ensure!(
                names.insert(table.name.clone()),
                "another client has the same name"
            );
            clients.add(table)
        };
        let faults = tables
            .iter()
            .filter_map(|table| {
                add(table)
                    .with_context(|| format!("cannot use the client `{}`", table.name))
                    .err()
            })
            .collect();
        (clients, faults)
    }

    fn add(&mut self, table: &ClientTable) -> anyhow::Result<()> {
        ensure!(
            !table.namespaces.is_empty(),
            "`namespaces` is empty; [\"*\"] allows all"
        );
        let named = table.namespaces.iter().filter(|name| *name != "*");
        let named: Vec<Namespace> = named.map(|name| name.parse()).collect::<Result<_>>()?;
        let namespaces = (named.len() == table.namespaces.len()).then_some(named);
        let client = Arc::new(Client {
            name: table.name.clone(),
            namespaces,
            access: table.access,
        });

        let token = match (&table.token, &table.token_file, &table.certificate_name) {
            (Some(token), None, None) => {
                parse::secret(token.expose_secret()).context("`token` is not valid")?
            }
            (None, Some(path), None) => parse::secret_file(path)?,
            (None, None, Some(name)) => {
                ensure!(
                    !self.by_certificate.contains_key(name),
                    "another client has the same `certificate_name`"
                );
                self.by_certificate.insert(name.clone(), client);
                return Ok(());
            }
            _ => bail!("give exactly one of `token`, `token_file` and `certificate_name`"),
        };
        let token = token.expose_secret().as_bytes();
        ensure!(
            token.iter().all(|byte| (b' '..=b'~').contains(byte)),
            "a token must be printable ASCII"
        );
        let digest = TokenDigest::of(token);
        ensure!(
            !self.by_token.contains_key(&digest),
            "another client has the same token"
        );
        self.by_token.insert(digest, client);
        Ok(())
    }

    pub fn identify(
        &self,
        credential: &Credential,
        certificate_names: &[String],
    ) -> Result<&Arc<Client>> {
        let client = match credential {
            _ if self.open => return Ok(&ANONYMOUS),
            Credential::Token(digest) => self.by_token.get(digest),
            Credential::Certificate => certificate_names
                .iter()
                .find_map(|name| self.by_certificate.get(name)),
            Credential::Malformed => None,
        };
        client.ok_or(Error::InvalidCredential)
    }
}

impl Access {
    pub fn require(self, needed: Access) -> Result<()> {
        match (self, needed) {
            (Access::Read, Access::Limit) => Err(Error::AccessDenied("limit or write")),
            _ if self >= needed => Ok(()),
            (_, Access::Admin) => Err(Error::AccessDenied("admin")),
            (_, Access::Read) => Err(Error::AccessDenied("read")),
            _ => Err(Error::AccessDenied("write")),
        }
    }
}
