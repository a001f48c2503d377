//! Typed entries, and the options for loading a missing one.

use std::{any::type_name, fmt::Display, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

use super::{Client, Error, Result, codec::Codec, convert::strings};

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
pub struct Cache<T, F = PrivateFailures> {
    pub(super) client: Client,
    codec: Codec<T>,
    pub(super) options: LoadOptions,
    pub(super) failures: F,
}

type TagsOfKey = dyn Fn(&str) -> Vec<String> + Send + Sync;

#[derive(Clone)]
pub(super) struct LoadOptions {
    pub lease_ttl: Duration,
    pub wait: Duration,
    pub refresh_before: Option<Duration>,
    /// Added to each TTL.
    pub stale_for: Duration,
    pub jitter: Option<Duration>,
    pub tags: Option<Arc<TagsOfKey>>,
}

/// A [`Cache`] whose loaders' errors stay with their callers. Another caller then loads at once.
#[derive(Clone, Copy)]
pub struct PrivateFailures;

/// A [`Cache`] after [`share_failures`](Cache::share_failures).
#[derive(Clone, Copy)]
pub struct SharedFailures(Duration);

/// What the other callers hear of a loader's error, and for how long.
pub trait Failures<E> {
    fn share(&self, error: &E) -> Option<(String, Duration)>;
}

impl<E> Failures<E> for PrivateFailures {
    fn share(&self, _: &E) -> Option<(String, Duration)> {
        None
    }
}

impl<E: Display> Failures<E> for SharedFailures {
    fn share(&self, error: &E) -> Option<(String, Duration)> {
        Some((error.to_string(), self.0))
    }
}

/// A key, or one field of a hash.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub key: &'a str,
    pub field: Option<&'a str>,
}

impl<'a> Entry<'a> {
    pub fn key(key: &'a str) -> Self {
        Self { key, field: None }
    }

    pub fn field(key: &'a str, field: &'a str) -> Self {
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

impl<T, F: Copy> Clone for Cache<T, F> {
    fn clone(&self) -> Self {
        self.with_failures(self.failures)
    }
}

impl<T> Cache<T> {
    fn new(client: &Client, codec: Codec<T>) -> Self {
        Self {
            client: client.clone(),
            codec,
            options: LoadOptions {
                lease_ttl: Duration::from_secs(10),
                wait: Duration::from_secs(30),
                refresh_before: None,
                stale_for: Duration::ZERO,
                jitter: None,
                tags: None,
            },
            failures: PrivateFailures,
        }
    }
}

impl<T, F> Cache<T, F> {
    /// How long after a loader's process has died another caller takes over. While a loader runs,
    /// its lease is renewed. The default is 10 seconds.
    #[must_use]
    pub fn lease_ttl(mut self, lease_ttl: Duration) -> Self {
        self.options.lease_ttl = lease_ttl;
        self
    }

    /// How long to wait for other callers' loaders before failing with `DeadlineExceeded`. The
    /// default is 30 seconds.
    #[must_use]
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = wait;
        self
    }

    /// Has one caller of [`get_or_load`](Self::get_or_load) reload a key with less TTL left than
    /// this, while the others keep reading it. If that loader fails, its caller gets the old value.
    #[must_use]
    pub fn refresh_before(mut self, ttl_left: Duration) -> Self {
        self.options.refresh_before = Some(ttl_left);
        self
    }

    /// Keeps a loaded key this much longer than its `ttl`. In that time it is reloaded as with
    /// [`refresh_before`](Self::refresh_before), and goes on being served if that fails.
    #[must_use]
    pub fn stale_for(mut self, period: Duration) -> Self {
        self.options.stale_for = period;
        self
    }

    /// Shortens the TTL of each loaded entry by a random time up to this.
    #[must_use]
    pub fn jitter(mut self, jitter: Duration) -> Self {
        self.options.jitter = Some(jitter);
        self
    }

    /// What the keys that it loads depend on, for [`Client::invalidate_tags`]. A key that was not
    /// loaded under them all is loaded again.
    #[must_use]
    pub fn tags(self, tags: impl IntoIterator<Item: Into<String>>) -> Self {
        let tags = strings(tags);
        self.tags_by_key(move |_| tags.clone())
    }

    /// As [`tags`](Self::tags), where they differ from key to key.
    #[must_use]
    pub fn tags_by_key(
        mut self,
        tags: impl Fn(&str) -> Vec<String> + Send + Sync + 'static,
    ) -> Self {
        self.options.tags = Some(Arc::new(tags));
        self
    }

    /// Has a loader's error fail the callers that wait for it, and those that miss within
    /// `retry_after`, instead of each loading in turn. They get its text in an [`Error`].
    #[must_use]
    pub fn share_failures(self, retry_after: Duration) -> Cache<T, SharedFailures> {
        self.with_failures(SharedFailures(retry_after))
    }

    fn with_failures<G>(&self, failures: G) -> Cache<T, G> {
        Cache {
            client: self.client.clone(),
            codec: self.codec.clone(),
            options: self.options.clone(),
            failures,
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

    pub(super) async fn read(&self, entry: Entry<'_>) -> Result<Option<T>> {
        let stored = match entry.field {
            Some(field) => self.client.hget(entry.key, field).await?,
            None => self.client.get(entry.key).await?,
        };
        Ok(self.decode(entry, stored).await)
    }

    pub(super) fn encode(&self, value: &T) -> Result<Bytes> {
        (self.codec.encode)(value).map_err(|error| Error::invalid("value", error))
    }

    pub(super) async fn decode(&self, entry: Entry<'_>, stored: Option<Bytes>) -> Option<T> {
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
