//! The settings of a client, and the connection that they describe.

use std::{fmt, sync::Arc, time::Duration};

use tonic::{
    metadata::{AsciiMetadataValue, MetadataMap},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::{Client, Connection, Error, Pipeline, Result, Shared, error::causes};

/// A silent connection is pinged after this long, and given up after as long again.
const KEEPALIVE: Duration = Duration::from_secs(10);

/// The most that HTTP/2 allows. Each stream has its own window, and with a small one for the whole
/// connection a few subscriptions that nobody reads would use it up and stall every call.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// The settings of a [`Client`].
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use std::fs;
///
/// let client = tallybox::client::Client::builder("https://tallybox.example:50051")
///     .namespace("sessions")
///     .token(fs::read_to_string("/run/secrets/checkout")?)
///     .ca_certificate(fs::read("ca.pem")?)
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a builder does nothing until it connects"]
pub struct Builder {
    address: String,
    namespace: Option<String>,
    token: Option<String>,
    authority: Option<Certificate>,
    identity: Option<Identity>,
    server_name: Option<String>,
    timeout: Duration,
    retries: usize,
    pipelining: bool,
}

impl Builder {
    pub(super) fn new(address: String) -> Self {
        Self {
            address,
            namespace: None,
            token: None,
            authority: None,
            identity: None,
            server_name: None,
            timeout: Duration::from_secs(5),
            retries: 4,
            pipelining: true,
        }
    }

    /// The namespace of every call. By default the server chooses it.
    pub fn namespace(mut self, name: impl Into<String>) -> Self {
        self.namespace = Some(name.into());
        self
    }

    /// The bearer token of every call. White space around it, as a file leaves, is dropped.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Uses TLS, and trusts these PEM certificates instead of the system's roots.
    pub fn ca_certificate(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.authority = Some(Certificate::from_pem(pem));
        self
    }

    /// Uses mutual TLS, and presents this PEM certificate chain and key.
    pub fn identity(mut self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        self.identity = Some(Identity::from_pem(certificate, key));
        self
    }

    /// Uses TLS, and expects this name in the server's certificate instead of the address's host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// How long a call may take, its retries included. The default is 5 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How often a call is repeated after a passing failure, where that is safe. The default is 4.
    ///
    /// With retries, each counter and rate limit call carries a `request_id`, which costs Redis a
    /// script call and a little memory for a while. Zero turns both off.
    pub fn retries(mut self, retries: usize) -> Self {
        self.retries = retries;
        self
    }

    /// Whether concurrent calls share one Pipeline stream, as they do by default. Without, each is
    /// a gRPC call of its own: slower, but a proxy can route and count them one by one.
    pub fn pipelining(mut self, enabled: bool) -> Self {
        self.pipelining = enabled;
        self
    }

    /// Connects now, and fails if the server cannot be reached.
    pub async fn connect(self) -> Result<Client> {
        let headers = self.headers()?;
        let channel = self.endpoint()?.connect().await;
        let channel = channel.map_err(|error| Error::unreachable(causes(&error)))?;
        Ok(self.client(channel, headers))
    }

    /// Connects at the first call, so that a service can start while Tallybox is away.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn connect_lazy(self) -> Result<Client> {
        Ok(self.client(self.endpoint()?.connect_lazy(), self.headers()?))
    }

    fn client(&self, channel: Channel, headers: MetadataMap) -> Client {
        let connection = Connection::new(channel, headers);
        Client(Arc::new(Shared {
            pipeline: self.pipelining.then(|| Pipeline::spawn(connection.clone())),
            connection,
            timeout: self.timeout,
            retries: self.retries,
        }))
    }

    fn headers(&self) -> Result<MetadataMap> {
        let mut headers = MetadataMap::new();
        if let Some(namespace) = &self.namespace {
            headers.insert("tallybox-namespace", header("namespace", namespace)?);
        }
        if let Some(token) = &self.token {
            let mut bearer = header("token", &format!("Bearer {}", token.trim()))?;
            bearer.set_sensitive(true);
            headers.insert("authorization", bearer);
        }
        Ok(headers)
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let url = self.url()?;
        let secure = url.starts_with("https:");
        let mut endpoint = Endpoint::from_shared(url)
            .map_err(|error| Error::invalid("address", causes(&error)))?;
        if secure {
            endpoint = endpoint
                .tls_config(self.tls())
                .map_err(|error| Error::invalid("TLS settings", causes(&error)))?;
        }
        Ok(endpoint
            .connect_timeout(self.timeout)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .initial_connection_window_size(CONNECTION_WINDOW))
    }

    fn url(&self) -> Result<String> {
        let address = &self.address;
        let wants_tls =
            self.authority.is_some() || self.identity.is_some() || self.server_name.is_some();
        let plain = address.starts_with("http://") || address.starts_with("unix:");
        if plain && wants_tls {
            Err(Error::invalid("address", "TLS settings need https://"))
        } else if plain || address.starts_with("https://") {
            Ok(address.clone())
        } else if address.contains("://") {
            Err(Error::invalid(
                "address",
                "use http://, https:// or unix://",
            ))
        } else if wants_tls {
            Ok(format!("https://{address}"))
        } else {
            Ok(format!("http://{address}"))
        }
    }

    fn tls(&self) -> ClientTlsConfig {
        let mut tls = ClientTlsConfig::new().timeout(self.timeout);
        tls = match &self.authority {
            Some(authority) => tls.ca_certificate(authority.clone()),
            None => tls.with_native_roots(),
        };
        if let Some(identity) = &self.identity {
            tls = tls.identity(identity.clone());
        }
        if let Some(name) = &self.server_name {
            tls = tls.domain_name(name);
        }
        tls
    }
}

/// Leaves out the token and the private key.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("address", &self.address)
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}

fn header(setting: &str, text: &str) -> Result<AsciiMetadataValue> {
    text.parse()
        .map_err(|_| Error::invalid(setting, "it holds a character that a header cannot"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_without_a_scheme_uses_tls_only_if_that_is_set_up() {
        let builder = Client::builder("cache:50051");

        assert_eq!(builder.url().unwrap(), "http://cache:50051");
        assert_eq!(
            builder.server_name("a").url().unwrap(),
            "https://cache:50051"
        );
    }

    #[test]
    fn tls_settings_are_never_silently_ignored() {
        for address in ["http://cache:50051", "unix:///run/tallybox.sock"] {
            assert!(Client::builder(address).ca_certificate("").url().is_err());
        }
    }

    #[test]
    fn an_unknown_scheme_is_refused() {
        assert!(Client::builder("redis://cache:6379").url().is_err());
    }

    #[test]
    fn a_token_cannot_add_a_header_and_is_never_shown() {
        let builder = Client::builder("cache:50051").token("secret\r\nother: header");

        let error = builder.headers().unwrap_err();

        assert!(!format!("{builder:?} {error:?}").contains("secret"));
    }
}
