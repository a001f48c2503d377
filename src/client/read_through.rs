//! Loading a missing entry just once, across all processes.

use std::{any::type_name, convert::Infallible, future::pending, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::{select, time::Instant};
use tracing::warn;

use super::{
    Cache, Error, Loading, Result,
    cache::{Entry, Failures},
    lease::Lease,
};

/// How often one read-through asks for an entry that keeps coming back as another type.
const MAX_LOOKUPS: usize = 3;

/// The entry, the duty to load it, or both. With neither, another caller is loading it.
type Found<T> = (Option<T>, Option<Lease>);

impl<T, F> Cache<T, F> {
    /// Reads a key, and on a miss runs `loader` and stores what it returns.
    ///
    /// Of all who miss together, in any process, one loads and the rest wait for its value. If the
    /// loader fails, panics or is cancelled, one of them takes over at once, unless failures are
    /// [shared](Self::share_failures). A loaded value is returned even if it cannot be stored, as
    /// when the key was deleted during the load.
    pub async fn get_or_load<E: From<Error>, L: Future<Output = Result<T, E>>>(
        &self,
        key: &str,
        ttl: impl Into<Option<Duration>>,
        loader: impl FnOnce() -> L,
    ) -> Result<T, E>
    where
        F: Failures<E>,
    {
        self.get_or_load_with(key, ttl, |_| loader()).await
    }

    /// As [`get_or_load`](Self::get_or_load), for a loader that [tags](Loading::tag) its entry.
    pub async fn get_or_load_with<E: From<Error>, L: Future<Output = Result<T, E>>>(
        &self,
        key: &str,
        ttl: impl Into<Option<Duration>>,
        loader: impl FnOnce(Loading) -> L,
    ) -> Result<T, E>
    where
        F: Failures<E>,
    {
        let ttl = self.with_stale_period(ttl.into());
        self.read_through(Entry::key(key), ttl, loader).await
    }

    /// As [`get_or_load`](Self::get_or_load), for one field of a hash. `ttl` is the whole hash's,
    /// and only ever shortens it. A field is not refreshed, and cannot have tags.
    pub async fn hget_or_load<E: From<Error>, L: Future<Output = Result<T, E>>>(
        &self,
        key: &str,
        field: &str,
        ttl: impl Into<Option<Duration>>,
        loader: impl FnOnce() -> L,
    ) -> Result<T, E>
    where
        F: Failures<E>,
    {
        self.read_through(Entry::field(key, field), ttl.into(), |_| loader())
            .await
    }

    /// As [`get_or_load`](Self::get_or_load), with one value for each key.
    ///
    /// `loader` gets all the keys that fell to this caller, and returns their values in that order.
    /// It runs again only for keys that another caller was loading and gave up.
    pub async fn get_many_or_load<E: From<Error>, L: Future<Output = Result<Vec<T>, E>>>(
        &self,
        keys: &[impl AsRef<str>],
        ttl: impl Into<Option<Duration>>,
        mut loader: impl FnMut(Vec<String>) -> L,
    ) -> Result<Vec<T>, E>
    where
        F: Failures<E>,
    {
        let (ttl, began) = (self.with_stale_period(ttl.into()), Instant::now());
        let entry = |index: usize| Entry::key(keys[index].as_ref());
        let mut values: Vec<_> = keys.iter().map(|_| None).collect();
        // It waits only while it holds no lease, so two callers never wait for each other.
        let mut awaited: Option<(usize, Found<T>)> = None;
        loop {
            let waited_for = awaited.as_ref().map(|(index, _)| *index);
            let missing = (0..keys.len()).filter(|index| values[*index].is_none());
            let lookups =
                missing
                    .filter(|index| Some(*index) != waited_for)
                    .map(|index| async move {
                        Result::<_>::Ok((
                            index,
                            self.value_or_lease(entry(index), Duration::ZERO).await?,
                        ))
                    });
            let found = try_join_all(lookups).await?;

            let (mut leased, mut leases) = (Vec::new(), Vec::new());
            for (index, (value, lease)) in awaited.take().into_iter().chain(found) {
                values[index] = value;
                leased.extend(lease.is_some().then_some(index));
                leases.extend(lease);
            }
            if !leases.is_empty() {
                let names = leased.iter().map(|index| entry(*index).key.to_owned());
                let load = loader(names.collect());
                match self.load(leases, ttl, load).await? {
                    Ok(loaded) => (leased.iter().zip(loaded))
                        .for_each(|(index, value)| values[*index] = Some(value)),
                    Err(error) if leased.iter().any(|index| values[*index].is_none()) => {
                        return Err(error);
                    }
                    Err(_) => warn!("a refresh failed, so the cached values stand"),
                }
            }

            let Some(index) = values.iter().position(Option::is_none) else {
                return Ok(values.into_iter().flatten().collect());
            };
            let wait = self.options.wait.saturating_sub(began.elapsed());
            match self.value_or_lease(entry(index), wait).await? {
                (None, None) => return Err(still_loading().into()),
                found => awaited = Some((index, found)),
            }
        }
    }

    async fn read_through<E: From<Error>, L: Future<Output = Result<T, E>>>(
        &self,
        entry: Entry<'_>,
        ttl: Option<Duration>,
        loader: impl FnOnce(Loading) -> L,
    ) -> Result<T, E>
    where
        F: Failures<E>,
    {
        let (cached, lease) = self.value_or_lease(entry, self.options.wait).await?;
        let Some(lease) = lease else {
            return cached.ok_or_else(|| still_loading().into());
        };
        let load = loader(lease.loading.clone());
        match self
            .load(vec![lease], ttl, async { Ok(vec![load.await?]) })
            .await?
        {
            Ok(mut loaded) => Ok(loaded.swap_remove(0)),
            Err(error) => {
                let value = cached.ok_or(error)?;
                warn!(key = ?entry.key, "a refresh failed, so the cached value stands");
                Ok(value)
            }
        }
    }

    /// Keeps the leases for as long as `load` takes, and then fills or releases them. The inner
    /// result is the loader's.
    async fn load<E>(
        &self,
        leases: Vec<Lease>,
        ttl: Option<Duration>,
        load: impl Future<Output = Result<Vec<T>, E>>,
    ) -> Result<Result<Vec<T>, E>>
    where
        F: Failures<E>,
    {
        let renewals = async {
            join_all(leases.iter().map(Lease::keep)).await;
            pending::<Infallible>().await
        };
        let outcome = select! {
            outcome = load => outcome,
            never = renewals => match never {},
        };
        let values = match outcome {
            Ok(values) => values,
            Err(error) => {
                let failure = self.failures.share(&error);
                join_all(
                    leases
                        .into_iter()
                        .map(|lease| lease.release(failure.as_ref())),
                )
                .await;
                return Ok(Err(error));
            }
        };
        if values.len() != leases.len() {
            let problem = format!(
                "it returned {} values for {} keys",
                values.len(),
                leases.len()
            );
            return Err(Error::invalid("loader", problem));
        }
        let encoded: Vec<_> = values
            .iter()
            .map(|value| self.encode(value))
            .collect::<Result<_>>()?;
        let jitter = self.options.jitter;
        let fills = leases.into_iter().zip(encoded);
        try_join_all(fills.map(|(lease, value)| lease.fill(value, ttl, jitter))).await?;
        Ok(Ok(values))
    }

    async fn value_or_lease(&self, entry: Entry<'_>, longest_wait: Duration) -> Result<Found<T>> {
        let options = &self.options;
        let refresh_before = options
            .refresh_before
            .unwrap_or_default()
            .saturating_add(options.stale_for);
        let refresh_before =
            Some(refresh_before).filter(|time| !time.is_zero() && entry.field.is_none());
        let tags = options
            .tags
            .as_ref()
            .map(|tags| tags(entry.key))
            .unwrap_or_default();
        // Most lookups are hits, which a plain read serves at a fraction of the cost.
        let is_plain = refresh_before.is_none() && tags.is_empty();
        if is_plain && let Some(value) = self.read(entry).await? {
            return Ok((Some(value), None));
        }
        // A lookup that does not wait can share the stream, so start with one if a hit is likely.
        let mut wait = if is_plain {
            longest_wait
        } else {
            Duration::ZERO
        };
        for _ in 0..MAX_LOOKUPS {
            let lookup = self
                .client
                .get_or_lease(entry.key)
                .field(entry.field)
                .tags(&tags);
            let lookup = lookup
                .lease_ttl(options.lease_ttl)
                .refresh_before(refresh_before);
            let lookup = lookup.wait(wait).await?;
            let lease = lookup.lease.map(|token| {
                Lease::new(Loading {
                    client: self.client.clone(),
                    key: entry.key.into(),
                    field: entry.field.map(Into::into),
                    token,
                    ttl: options.lease_ttl,
                })
            });
            if lookup.value.is_none() {
                if let Some(failure) = lookup.failure {
                    return Err(Error::load_failed(&failure.message, failure.retry_after));
                }
                if lease.is_some() || wait == longest_wait {
                    return Ok((None, lease));
                }
            }
            if let Some(value) = self.decode(entry, lookup.value).await {
                return Ok((Some(value), lease));
            }
            wait = longest_wait;
        }
        Err(Error::undecodable(type_name::<T>()))
    }

    fn with_stale_period(&self, ttl: Option<Duration>) -> Option<Duration> {
        ttl.map(|ttl| ttl.saturating_add(self.options.stale_for))
    }
}

fn still_loading() -> Error {
    Error::timed_out("another caller is still loading the entry")
}
