//! The options that several calls have in common.

use std::time::Duration;

use crate::{
    client::{Call, convert::to_wire},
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
    [GetOrLeaseRequest, FillRequest, ReleaseLeaseRequest]
    /// Means this field of the hash at the key, instead of the whole key.
    pub fn field<'f>(mut self, field: impl Into<Option<&'f str>>) -> Self {
        self.request.field = field.into().map(Into::into);
        self
    }
}
