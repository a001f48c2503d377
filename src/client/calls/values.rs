//! Reading and writing whole values.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    client::{
        Call, Client,
        convert::{strings, to_wire},
    },
    pb::{self, get_response, set_nx_request, set_request, set_xx_request},
};

/// # Values
impl Client {
    /// Reads a value. An empty one is a hit.
    pub fn get(&self, key: impl Into<String>) -> Call<'_, pb::GetRequest, Option<Bytes>> {
        self.read(
            pb::GetRequest {
                key: key.into(),
                as_text: false,
            },
            value,
        )
    }

    /// Reads several values, with one result for each key. It is not atomic.
    pub fn mget(
        &self,
        keys: impl IntoIterator<Item: Into<String>>,
    ) -> Call<'_, pb::MGetRequest, Vec<Option<Bytes>>> {
        let request = pb::MGetRequest {
            keys: strings(keys),
            as_text: false,
        };
        self.read(request, |response| {
            response.results.into_iter().map(value).collect()
        })
    }

    /// Reads a value and renews its TTL, for sliding expiry.
    pub fn get_ex(
        &self,
        key: impl Into<String>,
        ttl: Duration,
    ) -> Call<'_, pb::GetExRequest, Option<Bytes>> {
        let request = pb::GetExRequest {
            key: key.into(),
            ttl: to_wire(ttl),
            as_text: false,
        };
        self.write(request, |response| response.found.then_some(response.value))
    }

    /// Reads a value and removes it. Of many concurrent callers, one gets it.
    pub fn get_del(&self, key: impl Into<String>) -> Call<'_, pb::GetDelRequest, Option<Bytes>> {
        let request = pb::GetDelRequest {
            key: key.into(),
            as_text: false,
        };
        self.write(request, |response| response.found.then_some(response.value))
    }

    /// Stores a value, by default for the namespace's default TTL. The answer is `false` only if an
    /// `if_value` did not hold.
    pub fn set(
        &self,
        key: impl Into<String>,
        value: impl Into<Bytes>,
    ) -> Call<'_, pb::SetRequest, bool> {
        let data = Some(set_request::Data::Value(value.into()));
        let request = pb::SetRequest {
            key: key.into(),
            data,
            ..Default::default()
        };
        self.write(request, |response| response.stored)
    }

    /// Stores a value if the key is free, and tells whether it was.
    pub fn set_nx(
        &self,
        key: impl Into<String>,
        value: impl Into<Bytes>,
    ) -> Call<'_, pb::SetNxRequest, bool> {
        let data = Some(set_nx_request::Data::Value(value.into()));
        let request = pb::SetNxRequest {
            key: key.into(),
            data,
            ..Default::default()
        };
        self.count(request, |response| response.stored)
    }

    /// Stores a value if the key exists, and tells whether it did. By default the TTL is kept.
    pub fn set_xx(
        &self,
        key: impl Into<String>,
        value: impl Into<Bytes>,
    ) -> Call<'_, pb::SetXxRequest, bool> {
        let data = Some(set_xx_request::Data::Value(value.into()));
        let request = pb::SetXxRequest {
            key: key.into(),
            data,
            ..Default::default()
        };
        self.write(request, |response| response.stored)
    }
}

impl Call<'_, pb::SetRequest, bool> {
    /// Stores only in place of this value. By default the TTL is then kept.
    pub fn if_value(mut self, expected: impl Into<Bytes>) -> Self {
        self.request.condition = Some(set_request::Condition::IfValue(expected.into()));
        self
    }
}

fn value(response: pb::GetResponse) -> Option<Bytes> {
    response.found.then(|| match response.data {
        Some(get_response::Data::Value(bytes)) => bytes,
        Some(get_response::Data::Text(text)) => text.into(),
        None => Bytes::new(),
    })
}
