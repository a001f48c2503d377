//! The calls that a lock is made of.

use std::time::Duration;

use crate::{
    client::{
        Call, Client,
        convert::{from_wire, signed, to_wire, unsigned},
    },
    pb,
};

/// A place under a key, or when to ask again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// If the holder has a place, a number that rises with each grant under the key.
    pub fence: Option<u64>,
    /// The places taken, this one included.
    pub held: u64,
    /// Without a place, the time until one is due to run out.
    pub retry_after: Duration,
}

/// # Locks
/// [`lock`](Self::lock) makes these calls for you.
impl Client {
    /// Takes a place for `ttl`, or renews the one that `holder` has.
    pub fn acquire(
        &self,
        key: impl Into<String>,
        holder: impl Into<String>,
        ttl: Duration,
    ) -> Call<'_, pb::AcquireRequest, Place> {
        let request = pb::AcquireRequest {
            key: key.into(),
            holder: holder.into(),
            ttl: to_wire(ttl),
            ..Default::default()
        };
        self.read(request, |response| Place {
            fence: response.acquired.then(|| unsigned(response.fence)),
            held: unsigned(response.held.into()),
            retry_after: from_wire(response.retry_after),
        })
    }

    /// Gives up a place, and tells whether `holder` had one. If the answer was lost and the call
    /// repeated, it no longer had.
    pub fn release(
        &self,
        key: impl Into<String>,
        holder: impl Into<String>,
    ) -> Call<'_, pb::ReleaseRequest, bool> {
        let (key, holder) = (key.into(), holder.into());
        self.read(pb::ReleaseRequest { key, holder }, |response| {
            response.released
        })
    }
}

impl Call<'_, pb::AcquireRequest, Place> {
    /// How many may hold a place at once, instead of one.
    pub fn limit(mut self, places: u32) -> Self {
        self.request.limit = Some(places.try_into().unwrap_or(i32::MAX));
        self
    }

    /// Only renews the place that was granted with this fence.
    pub fn fence(mut self, fence: u64) -> Self {
        self.request.fence = signed(fence);
        self
    }
}
