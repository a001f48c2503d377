//! The options that several calls have in common.

use std::time::Duration;

use crate::{
    client::{
        Call,
        convert::{strings, to_wire},
    },
    pb,
};

/// Gives the call of each listed request the same method.
macro_rules! option {
    ([$($request:ident),*] $method:item) => {$(
        impl<T> Call<'_, pb::$request, T> {
            $method
        }
    )*};
}

option! {
    [SetRequest, SetNxRequest, SetXxRequest, FillRequest, ZAddRequest, ZIncrByRequest, HSetRequest]
    /// How long the key lives from now on, set in the same atomic step as the write.
    pub fn ttl(mut self, ttl: impl Into<Option<Duration>>) -> Self {
        self.request.ttl = ttl.into().and_then(to_wire);
        self
    }
}

option! {
    [SetRequest, SetNxRequest, SetXxRequest, FillRequest]
    /// Keeps the key for ever, whatever its TTL or the namespace's default.
    pub fn no_expiry(mut self) -> Self {
        self.request.no_expiry = true;
        self
    }
}

option! {
    [ZRankRequest, ZRangeRequest, ZRangeByScoreRequest]
    /// Starts from the highest score instead of the lowest.
    pub fn reverse(mut self) -> Self {
        self.request.reverse = true;
        self
    }
}

option! {
    [GetOrLeaseRequest, FillRequest, RenewLeaseRequest, ReleaseLeaseRequest]
    /// Means this field of the hash at the key, instead of the whole key.
    pub fn field<'f>(mut self, field: impl Into<Option<&'f str>>) -> Self {
        self.request.field = field.into().map(Into::into);
        self
    }
}

option! {
    [SetRequest, FillRequest]
    /// Shortens the TTL by a random time up to this, so that entries do not expire together.
    pub fn jitter(mut self, jitter: impl Into<Option<Duration>>) -> Self {
        self.request.jitter = jitter.into().and_then(to_wire);
        self
    }
}

option! {
    [GetOrLeaseRequest, RenewLeaseRequest]
    /// How long the holder has to load, from now. The default is 10 seconds.
    pub fn lease_ttl(mut self, ttl: Duration) -> Self {
        self.request.lease_ttl = to_wire(ttl);
        self
    }
}

option! {
    [GetOrLeaseRequest, RenewLeaseRequest]
    /// What the entry depends on, for [`invalidate_tags`](crate::client::Client::invalidate_tags).
    pub fn tags(mut self, tags: impl IntoIterator<Item: Into<String>>) -> Self {
        self.request.tags = strings(tags);
        self
    }
}

option! {
    [GetOrLeaseRequest, AcquireRequest]
    /// How long to wait for another caller, on top of the timeout. Zero does not wait.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait = to_wire(wait);
        self.timeout = self.timeout.saturating_add(wait);
        self.alone = !wait.is_zero();
        self
    }
}

option! {
    [RateLimitRequest, InspectRateLimitRequest, ResetRateLimitRequest]
    /// Means the rules that have this subkey. Of a policy, those are the ones with `per_subkey`.
    pub fn subkey(mut self, subkey: impl Into<String>) -> Self {
        self.request.subkey = subkey.into();
        self
    }
}
