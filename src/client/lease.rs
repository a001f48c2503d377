//! A lease that is renewed while its holder loads, and given back however that ends.

use std::time::Duration;

use bytes::Bytes;
use opentelemetry::context::FutureExt;
use tokio::{runtime::Handle, time::sleep};
use tracing::warn;

use super::{Client, ErrorReason, Result};

/// So that a lease outlives one renewal that fails.
const RENEWALS_PER_TTL: u32 = 3;

/// The duty to load an entry. Dropping it releases it in the background.
pub struct Lease {
    pub loading: Loading,
    settled: bool,
}

/// A load that is under way, for a loader that finds out what its entry depends on as it goes.
#[derive(Clone)]
pub struct Loading {
    pub(super) client: Client,
    pub(super) key: String,
    pub(super) field: Option<String>,
    pub(super) token: String,
    pub(super) ttl: Duration,
}

impl Lease {
    pub fn new(loading: Loading) -> Self {
        let settled = false;
        Self { loading, settled }
    }

    /// Returns once the lease no longer holds.
    pub async fn keep(&self) {
        let Loading {
            key, field, ttl, ..
        } = &self.loading;
        loop {
            sleep(*ttl / RENEWALS_PER_TTL).await;
            match self.loading.renew(Vec::new()).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => warn!(?key, ?field, %error, "could not renew a lease"),
            }
        }
    }

    /// Fails only on the caller's own mistake, such as a zero `ttl`. Anything else just leaves the
    /// entry uncached, which is no reason to throw away a value that was loaded.
    pub async fn fill(
        mut self,
        value: Bytes,
        ttl: Option<Duration>,
        jitter: Option<Duration>,
    ) -> Result<()> {
        let Loading {
            client,
            key,
            field,
            token,
            ..
        } = &self.loading;
        let fill = client.fill(key, token, value).field(field.as_deref());
        match fill.ttl(ttl).jitter(jitter).await {
            Ok(_) => self.settled = true,
            Err(error) if error.reason() == ErrorReason::InvalidField => return Err(error),
            Err(error) => warn!(?key, ?field, %error, "could not store a loaded value"),
        }
        Ok(())
    }

    /// A `failure` is what to tell the other callers, and for how long.
    pub async fn release(mut self, failure: Option<&(String, Duration)>) {
        self.loading.release(failure).await;
        self.settled = true;
    }
}

impl Loading {
    /// Gives the entry more tags. Call it before reading what they stand for.
    pub async fn tag(&self, tags: impl IntoIterator<Item: Into<String>>) -> Result<()> {
        // A lease that no longer holds stores nothing, and so needs no tags.
        self.renew(super::convert::strings(tags)).await.map(drop)
    }

    async fn renew(&self, tags: Vec<String>) -> Result<bool> {
        let renewal = self.client.renew_lease(&self.key, &self.token);
        renewal
            .field(self.field.as_deref())
            .lease_ttl(self.ttl)
            .tags(tags)
            .await
    }

    async fn release(&self, failure: Option<&(String, Duration)>) {
        let Self {
            client,
            key,
            field,
            token,
            ..
        } = self;
        let mut release = client.release_lease(key, token).field(field.as_deref());
        if let Some((message, retry_after)) = failure {
            release = release.failure(message, *retry_after);
        }
        if let Err(error) = release.await {
            warn!(?key, ?field, %error, "could not release a lease, which is left to run out");
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.settled
            && let Ok(runtime) = Handle::try_current()
        {
            let loading = self.loading.clone();
            runtime.spawn(async move { loading.release(None).await }.with_current_context());
        }
    }
}
