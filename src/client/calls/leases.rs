//! The calls that a read-through is made of.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    client::{
        Call, Client,
        convert::{from_wire, strings, to_wire, unsigned},
    },
    pb,
};

/// An entry, a lease, or both. With neither, the last load failed or the wait ran out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The value, on a hit.
    pub value: Option<Bytes>,
    /// If set, this caller is to load the entry, and then fill it or release the lease.
    pub lease: Option<String>,
    /// Whether the hit has less TTL left than `refresh_before`.
    pub stale: bool,
    /// Why the last load failed, if no other may start yet.
    pub failure: Option<LoadFailure>,
}

/// A failure that the holder of a lease has shared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadFailure {
    /// What it said.
    pub message: String,
    /// The time until another load may start.
    pub retry_after: Duration,
}

/// # Leases
/// [`Cache::get_or_load`](crate::client::Cache::get_or_load) makes these calls for you.
impl Client {
    /// Reads an entry, or on a miss gets the lease to load it. If another caller has the lease,
    /// this waits for its value, by default until shortly before the timeout.
    pub fn get_or_lease(&self, key: impl Into<String>) -> Call<'_, pb::GetOrLeaseRequest, Lookup> {
        let request = pb::GetOrLeaseRequest {
            key: key.into(),
            ..Default::default()
        };
        // At worst, a repeat waits out the lease that a lost answer held.
        let mut call = self.read(request, |response| Lookup {
            value: response.found.then_some(response.value),
            lease: Some(response.lease).filter(|lease| !lease.is_empty()),
            stale: response.stale,
            failure: response.failure.map(|failure| LoadFailure {
                message: failure.message,
                retry_after: from_wire(failure.retry_after),
            }),
        });
        // Nothing waits on the shared stream.
        call.alone = true;
        call
    }

    /// Stores what was loaded under a lease, and tells whether the lease still held.
    pub fn fill(
        &self,
        key: impl Into<String>,
        lease: impl Into<String>,
        value: impl Into<Bytes>,
    ) -> Call<'_, pb::FillRequest, bool> {
        let (key, lease, value) = (key.into(), lease.into(), value.into());
        let request = pb::FillRequest {
            key,
            lease,
            value,
            ..Default::default()
        };
        self.write(request, |response| response.stored)
    }

    /// Gives up a lease, so that a waiting caller takes over at once.
    pub fn release_lease(
        &self,
        key: impl Into<String>,
        lease: impl Into<String>,
    ) -> Call<'_, pb::ReleaseLeaseRequest, ()> {
        // A repeat finds the lease gone, and leaves any later one alone.
        self.read(
            pb::ReleaseLeaseRequest {
                key: key.into(),
                lease: lease.into(),
                ..Default::default()
            },
            drop,
        )
    }

    /// Gives a slow loader more time, and tells whether its lease still held.
    pub fn renew_lease(
        &self,
        key: impl Into<String>,
        lease: impl Into<String>,
    ) -> Call<'_, pb::RenewLeaseRequest, bool> {
        let request = pb::RenewLeaseRequest {
            key: key.into(),
            lease: lease.into(),
            ..Default::default()
        };
        self.read(request, |response| response.renewed)
    }

    /// Removes every entry that was loaded under one of the tags, and tells how many there were.
    /// No load that began before this can store its value afterwards.
    pub fn invalidate_tags(
        &self,
        tags: impl IntoIterator<Item: Into<String>>,
    ) -> Call<'_, pb::InvalidateTagsRequest, u64> {
        // A repeat goes on from where the first stopped.
        let request = pb::InvalidateTagsRequest {
            tags: strings(tags),
        };
        self.read(request, |response| unsigned(response.deleted))
    }
}

impl Call<'_, pb::ReleaseLeaseRequest, ()> {
    /// Tells the other callers that the load failed, and keeps them from loading for `retry_after`.
    /// The message is cut to 1 KiB.
    pub fn failure(mut self, message: &str, retry_after: Duration) -> Self {
        self.request.failure = Some(pb::LoadFailure {
            message: message[..message.floor_char_boundary(1024)].into(),
            retry_after: to_wire(retry_after),
        });
        self
    }
}

impl Call<'_, pb::GetOrLeaseRequest, Lookup> {
    /// Gives one hit a lease as well, once the key has less TTL left than this.
    pub fn refresh_before(mut self, ttl_left: impl Into<Option<Duration>>) -> Self {
        self.request.refresh_before = ttl_left.into().and_then(to_wire);
        self
    }
}
