//! A lease that is given back however its holder ends.

use std::time::Duration;

use bytes::Bytes;
use opentelemetry::context::FutureExt;
use tokio::runtime::Handle;
use tracing::warn;

use super::{Client, ErrorReason, Result};

/// The duty to load an entry. Dropping it releases it in the background.
pub struct Lease {
    grant: Grant,
    settled: bool,
}

#[derive(Clone)]
struct Grant {
    client: Client,
    key: String,
    field: Option<String>,
    token: String,
}

impl Lease {
    pub fn new(client: &Client, key: &str, field: Option<&str>, token: String) -> Self {
        let (client, key, field) = (client.clone(), key.into(), field.map(Into::into));
        Self {
            grant: Grant {
                client,
                key,
                field,
                token,
            },
            settled: false,
        }
    }

    /// Fails only on the caller's own mistake, such as a zero `ttl`. Anything else just leaves the
    /// entry uncached, which is no reason to throw away a value that was loaded.
    pub async fn fill(mut self, value: Bytes, ttl: Option<Duration>) -> Result<()> {
        let Grant {
            client,
            key,
            field,
            token,
        } = &self.grant;
        match client
            .fill(key, token, value)
            .field(field.as_deref())
            .ttl(ttl)
            .await
        {
            Ok(_) => self.settled = true,
            Err(error) if error.reason() == ErrorReason::InvalidField => return Err(error),
            Err(error) => warn!(?key, ?field, %error, "could not store a loaded value"),
        }
        Ok(())
    }

    pub async fn release(mut self) {
        self.grant.clone().release().await;
        self.settled = true;
    }
}

impl Grant {
    async fn release(self) {
        let Self {
            client,
            key,
            field,
            token,
        } = &self;
        if let Err(error) = client
            .release_lease(key, token)
            .field(field.as_deref())
            .await
        {
            warn!(?key, ?field, %error, "could not release a lease, which is left to run out");
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.settled
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(self.grant.clone().release().with_current_context());
        }
    }
}
