//! The calls that a read-through is made of.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    client::{Call, Client, convert::to_wire},
    pb,
};

/// An entry, a lease, or both. With neither, the wait for another caller ran out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The value, on a hit.
    pub value: Option<Bytes>,
    /// If set, this caller is to load the entry, and then fill it or release the lease.
    pub lease: Option<String>,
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
                field: None,
                lease: lease.into(),
            },
            drop,
        )
    }
}

impl Call<'_, pb::GetOrLeaseRequest, Lookup> {
    /// How long the holder has to load. The default is 10 seconds.
    pub fn lease_ttl(mut self, ttl: Duration) -> Self {
        self.request.lease_ttl = to_wire(ttl);
        self
    }

    /// How long to wait for another caller's value, on top of the timeout. Zero does not wait.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait = to_wire(wait);
        self.timeout = self.timeout.saturating_add(wait);
        self.alone = !wait.is_zero();
        self
    }

    /// Gives one hit a lease as well, once the key has less TTL left than this.
    pub fn refresh_before(mut self, ttl_left: impl Into<Option<Duration>>) -> Self {
        self.request.refresh_before = ttl_left.into().and_then(to_wire);
        self
    }
}
