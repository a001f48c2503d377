//! Opens connections to the nodes of one deployment, through deadpool-redis.

use std::{fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use deadpool_redis::{Connection, Manager, Pool, PoolError};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ErrorKind, ProtocolVersion,
    PushInfo, RedisConnectionInfo, RedisError, TlsCertificates, io::tcp::TcpSettings,
};
use secrecy::ExposeSecret;

use super::password::Password;
use crate::{config::BackendConfig, error::Error, telemetry::metrics::Metrics};

/// Short, so that an attempt lost in a dead network does not delay recovery.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Why Redis could not be used.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub text: Arc<str>,
    pub trouble: Trouble,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Passing,
    /// Waiting cannot help: a wrong password, say, or a Redis that is too old.
    Lasting,
    /// It answers reads, and refuses writes.
    ReadOnly,
}

impl Cause {
    pub fn passing(text: impl Into<Arc<str>>) -> Self {
        Self {
            text: text.into(),
            trouble: Trouble::Passing,
        }
    }

    pub fn lasting(text: impl Into<Arc<str>>) -> Self {
        Self {
            text: text.into(),
            trouble: Trouble::Lasting,
        }
    }

    pub fn read_only(text: impl Into<Arc<str>>) -> Self {
        Self {
            text: text.into(),
            trouble: Trouble::ReadOnly,
        }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::RedisUnavailable(cause.text)
    }
}

#[derive(Clone)]
pub struct Connector {
    config: BackendConfig,
    login: RedisConnectionInfo,
    password: Option<Password>,
    /// The longest wait for a reply.
    pub timeout: Duration,
    pub workers: usize,
    pub metrics: Arc<Metrics>,
}

impl Connector {
    pub async fn new(
        config: &BackendConfig,
        timeout: Duration,
        workers: usize,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let login = config.url.info.redis_settings().clone();
        let password = match config.password.clone() {
            Some(source) => Some(Password::load(source, login.username()).await?),
            None => None,
        };
        let connector = Self {
            config: config.clone(),
            login,
            password,
            timeout,
            workers,
            metrics,
        };
        // Finds unreadable certificates now, rather than at the first connection.
        connector.pool(config.url.info.addr(), |_| {})?;
        Ok(connector)
    }

    /// The same transport, with the Sentinels' own credentials.
    pub fn for_sentinels(&self) -> Self {
        let mut login = RedisConnectionInfo::default();
        if let Some(username) = &self.config.sentinel_username {
            login = login.set_username(username);
        }
        if let Some(password) = &self.config.sentinel_password {
            login = login.set_password(password.expose_secret());
        }
        Self {
            login,
            password: None,
            ..self.clone()
        }
    }

    pub fn password(&self) -> Option<&Password> {
        self.password.as_ref()
    }

    /// The address of a node that Redis named, over the same transport as the URL's.
    pub fn address(&self, host: &str, port: u16) -> ConnectionAddr {
        let host = host.into();
        if self.config.url.is_tls() {
            ConnectionAddr::TcpTls {
                host,
                port,
                insecure: false,
                tls_params: None,
            }
        } else {
            ConnectionAddr::Tcp(host, port)
        }
    }

    /// A multiplexed connection. `on_push` hears its pub/sub messages, and of its closing.
    pub async fn connect(
        &self,
        address: &ConnectionAddr,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Connection, Cause> {
        let pool = self
            .pool(address, on_push)
            .map_err(|error| Cause::lasting(format!("{error:#}")))?;
        let mut connection = pool.get().await;
        if let (Err(PoolError::Backend(error)), Some(password)) = (&connection, &self.password)
            && refuses_login(error)
        {
            password.refused().await;
            connection = pool.get().await;
        }
        connection.map_err(|error| match error {
            PoolError::Backend(error) => explain(address, &error),
            other => Cause::passing(format!("cannot connect to {address}: {other}")),
        })
    }

    /// A pool of one, built anew for each connection so that renewed certificates are picked up.
    fn pool(
        &self,
        address: &ConnectionAddr,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Pool> {
        // RESP3, because only then does the library report that an idle connection was closed.
        let login = self
            .login
            .clone()
            .set_protocol(ProtocolVersion::RESP3)
            .set_skip_set_lib_name();
        let mut info = self.config.url.info.clone();
        info = info.set_addr(address.clone()).set_redis_settings(login);
        info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if self.config.url.is_tls() {
            let client = Client::build_with_tls(info, self.certificates()?);
            info = client
                .context("cannot use the certificates for Redis")?
                .get_connection_info()
                .clone();
        }

        let mut settings = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT.max(self.timeout / 2)))
            .set_response_timeout(Some(self.timeout))
            .set_write_backpressure_boundary(1 << 20)
            .set_push_sender(move |push| {
                on_push(push);
                Ok::<_, ()>(())
            });
        if let Some(password) = self.password.clone() {
            settings = settings.set_credentials_provider(password);
        }
        Ok(Pool::builder(Manager::new_with_config(info, settings)?)
            .max_size(1)
            .build()?)
    }

    fn certificates(&self) -> Result<TlsCertificates> {
        let read =
            |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let client_tls = match &self.config.identity {
            Some((cert, key)) => Some(ClientTlsConfig {
                client_cert: read(cert)?,
                client_key: read(key)?,
            }),
            None => None,
        };
        Ok(TlsCertificates {
            client_tls,
            root_cert: self.config.ca.as_deref().map(read).transpose()?,
        })
    }
}

fn refuses_login(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("WRONGPASS" | "NOAUTH"))
}

fn explain(address: &ConnectionAddr, error: &RedisError) -> Cause {
    let text = error.to_string();
    if refuses_login(error) {
        let code = error.code().unwrap_or("WRONGPASS");
        Cause::lasting(format!(
            "{address} refused the user name or password ({code})"
        ))
    } else if error.kind() == ErrorKind::RESP3NotSupported || text.contains("unknown command") {
        // Not quoted: Redis repeats the arguments of a command that it does not know.
        Cause::lasting(format!(
            "{address} does not know HELLO; Redis 7.0 or newer is needed"
        ))
    } else if text.contains("refused to switch database") {
        Cause::lasting(format!("{address}: {text}"))
    } else {
        Cause::passing(format!("cannot connect to {address}: {text}"))
    }
}
