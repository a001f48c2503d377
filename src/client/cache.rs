//! Typed entries, and loading a missing one just once.

use std::{any::type_name, time::Duration};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

use super::{Client, Error, Lookup, Result, codec::Codec, lease::Lease};

/// How often one read-through asks for an entry that keeps coming back as another type.
const MAX_LOOKUPS: usize = 3;

/// Values of one type. Strings and integers are stored as plain text, and the rest as JSON.
///
/// An entry that does not decode as `T`, such as one from an older version of a program, is logged
/// at warn level, removed unless it has changed meanwhile, and read as a miss.
///
/// A `ttl` of `None` leaves the expiry to the server, as the RPC of the same name describes.
///
/// ```no_run
/// # use std::time::Duration;
/// # use tallybox::client::Client;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct User {
///     name: String,
/// }
///
/// # type Failure = Box<dyn std::error::Error>;
/// # async fn query_database(_: u64) -> Result<User, Failure> { Ok(User { name: "Ada".into() }) }
/// # async fn example(client: Client) -> Result<(), Failure> {
/// let users = client.cache::<User>();
/// let user = users.get_or_load("user:7", Duration::from_secs(300), || query_database(7)).await?;
/// # Ok(()) }
/// ```
pub struct Cache<T> {
    client: Client,
    codec: Codec<T>,
    lease_ttl: Duration,
    wait: Duration,
    refresh_before: Option<Duration>,
}

/// A key, or one field of a hash.
#[derive(Clone, Copy)]
struct Entry<'a> {
    key: &'a str,
    field: Option<&'a str>,
}

impl<'a> Entry<'a> {
    fn key(key: &'a str) -> Self {
        Self { key, field: None }
    }

    fn field(key: &'a str, field: &'a str) -> Self {
        Self {
            key,
            field: Some(field),
        }
    }
}

impl Client {
    /// A view of this client's entries as values of `T`.
    pub fn cache<T: Serialize + DeserializeOwned>(&self) -> Cache<T> {
        Cache::new(self, Codec::for_type())
    }

    /// A view of this client's entries as they are stored, to read bytes through.
    pub fn raw_cache(&self) -> Cache<Bytes> {
        Cache::new(self, Codec::RAW)
    }
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            codec: self.codec.clone(),
            ..*self
        }
    }
}

impl<T> Cache<T> {
    fn new(client: &Client, codec: Codec<T>) -> Self {
        Self {
            client: client.clone(),
            codec,
            lease_ttl: Duration::from_secs(10),
            wait: Duration::from_secs(30),
            refresh_before: None,
        }
    }

    /// How long a loader may run before another caller takes over. The default is 10 seconds.
    #[must_use]
    pub fn lease_ttl(self, lease_ttl: Duration) -> Self {
        Self { lease_ttl, ..self }
    }

    /// How long to wait for other callers' loaders before failing with `DeadlineExceeded`. The
    /// default is 30 seconds.
    #[must_use]
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Has one caller of [`get_or_load`](Self::get_or_load) reload a key with less TTL left than
    /// this, while the others keep reading it. If that loader fails, its caller gets the old value.
    #[must_use]
    pub fn refresh_before(self, ttl_left: Duration) -> Self {
        Self {
            refresh_before: Some(ttl_left),
            ..self
        }
    }

    /// Reads a key.
    pub async fn get(&self, key: &str) -> Result<Option<T>> {
        self.read(Entry::key(key)).await
    }

    /// Reads one field of a hash.
    pub async fn hget(&self, key: &str, field: &str) -> Result<Option<T>> {
        self.read(Entry::field(key, field)).await
    }

    /// Reads several keys, with one result for each.
    pub async fn mget(&self, keys: &[impl AsRef<str>]) -> Result<Vec<Option<T>>> {
        let stored = self.client.mget(keys.iter().map(AsRef::as_ref)).await?;
        let mut values = Vec::with_capacity(keys.len());
        for (key, stored) in keys.iter().zip(stored) {
            values.push(self.decode(Entry::key(key.as_ref()), stored).await);
        }
        Ok(values)
    }

    /// Writes a key.
    pub async fn set(&self, key: &str, value: &T, ttl: impl Into<Option<Duration>>) -> Result<()> {
        self.client
            .set(key, self.encode(value)?)
            .ttl(ttl)
            .await
            .map(drop)
    }

    /// Writes one field of a hash. A `ttl` renews the whole hash's.
    pub async fn hset(
        &self,
        key: &str,
        field: &str,
        value: &T,
        ttl: impl Into<Option<Duration>>,
    ) -> Result<()> {
        self.client
            .hset(key, [(field, self.encode(value)?)])
            .ttl(ttl)
            .await
            .map(drop)
    }

    /// Reads a key, and on a miss runs `loader` and stores what it returns.
    ///
    /// Of all who miss together, in any process, one loads and the rest wait for its value. If the
    /// loader fails, panics or is cancelled, one of them takes over at once. A loaded value is
    /// returned even if it cannot be stored, as when the key was deleted during the load.
    pub async fn get_or_load<E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        key: &str,
        ttl: impl Into<Option<Duration>>,
        loader: impl FnOnce() -> F,
    ) -> Result<T, E> {
        self.read_through(Entry::key(key), ttl.into(), loader).await
    }

    /// As [`get_or_load`](Self::get_or_load), for one field of a hash. `ttl` is the whole hash's,
    /// and only ever shortens it.
    pub async fn hget_or_load<E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        key: &str,
        field: &str,
        ttl: impl Into<Option<Duration>>,
        loader: impl FnOnce() -> F,
    ) -> Result<T, E> {
        self.read_through(Entry::field(key, field), ttl.into(), loader)
            .await
    }

    async fn read_through<E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        entry: Entry<'_>,
        ttl: Option<Duration>,
        loader: impl FnOnce() -> F,
    ) -> Result<T, E> {
        let (cached, lease) = self.value_or_lease(entry).await?;
        let Some(lease) = lease else {
            let late = || Error::timed_out("another caller is still loading the entry").into();
            return cached.ok_or_else(late);
        };
        match loader().await {
            Ok(value) => {
                lease.fill(self.encode(&value)?, ttl).await?;
                Ok(value)
            }
            Err(error) => {
                lease.release().await;
                let value = cached.ok_or(error)?;
                warn!(key = ?entry.key, "a refresh failed, so the cached value stands");
                Ok(value)
            }
        }
    }

    /// The entry, the duty to load it, or both. With neither, the wait ran out.
    async fn value_or_lease(&self, entry: Entry<'_>) -> Result<(Option<T>, Option<Lease>)> {
        let refresh_before = self.refresh_before.filter(|_| entry.field.is_none());
        // Most lookups are hits, which a plain read serves at a fraction of the cost.
        if refresh_before.is_none()
            && let Some(value) = self.read(entry).await?
        {
            return Ok((Some(value), None));
        }
        // A lookup that does not wait can share the stream, so start with one if a hit is likely.
        let mut wait = if refresh_before.is_some() {
            Duration::ZERO
        } else {
            self.wait
        };
        for _ in 0..MAX_LOOKUPS {
            let lookup = self.client.get_or_lease(entry.key).field(entry.field);
            let lookup = lookup
                .lease_ttl(self.lease_ttl)
                .refresh_before(refresh_before);
            let Lookup {
                value: stored,
                lease,
            } = lookup.wait(wait).await?;
            let lease = lease.map(|token| Lease::new(&self.client, entry.key, entry.field, token));
            if stored.is_none() && (lease.is_some() || wait == self.wait) {
                return Ok((None, lease));
            }
            if let Some(value) = self.decode(entry, stored).await {
                return Ok((Some(value), lease));
            }
            wait = self.wait;
        }
        Err(Error::undecodable(type_name::<T>()))
    }

    async fn read(&self, entry: Entry<'_>) -> Result<Option<T>> {
        let stored = match entry.field {
            Some(field) => self.client.hget(entry.key, field).await?,
            None => self.client.get(entry.key).await?,
        };
        Ok(self.decode(entry, stored).await)
    }

    fn encode(&self, value: &T) -> Result<Bytes> {
        (self.codec.encode)(value).map_err(|error| Error::invalid("value", error))
    }

    async fn decode(&self, entry: Entry<'_>, stored: Option<Bytes>) -> Option<T> {
        let stored = stored?;
        if let Some(value) = (self.codec.decode)(&stored) {
            return Some(value);
        }
        let Entry { key, field } = entry;
        warn!(
            ?key,
            ?field,
            expected = type_name::<T>(),
            "removing an entry that does not decode"
        );
        let removal = match field {
            Some(field) => self.client.hdel(key, [field]).if_value(stored).await,
            None => self.client.del([key]).if_value(stored).await,
        };
        if let Err(error) = removal {
            warn!(?key, ?field, %error, "could not remove the entry");
        }
        None
    }
}
