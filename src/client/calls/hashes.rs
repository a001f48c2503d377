//! Fields under one key.

use std::collections::HashMap;

use bytes::Bytes;

use crate::{
    client::{
        Call, Client,
        convert::{strings, unsigned},
    },
    pb,
};

/// # Hashes
impl Client {
    /// Reads one field. An empty value is a hit.
    pub fn hget(
        &self,
        key: impl Into<String>,
        field: impl Into<String>,
    ) -> Call<'_, pb::HGetRequest, Option<Bytes>> {
        let request = pb::HGetRequest {
            key: key.into(),
            field: field.into(),
            as_text: false,
        };
        self.read(request, |response| response.found.then_some(response.value))
    }

    /// Reads every field. A missing hash has none.
    pub fn hget_all(
        &self,
        key: impl Into<String>,
    ) -> Call<'_, pb::HGetAllRequest, HashMap<String, Bytes>> {
        self.read(pb::HGetAllRequest { key: key.into() }, |response| {
            response.fields
        })
    }

    /// Writes fields, and tells how many are new.
    pub fn hset(
        &self,
        key: impl Into<String>,
        fields: impl IntoIterator<Item = (impl Into<String>, impl Into<Bytes>)>,
    ) -> Call<'_, pb::HSetRequest, u64> {
        let fields = fields
            .into_iter()
            .map(|(field, value)| (field.into(), value.into()))
            .collect();
        let request = pb::HSetRequest {
            key: key.into(),
            fields,
            ttl: None,
        };
        self.write(request, |response| unsigned(response.added))
    }

    /// Removes fields, and tells how many there were.
    pub fn hdel(
        &self,
        key: impl Into<String>,
        fields: impl IntoIterator<Item: Into<String>>,
    ) -> Call<'_, pb::HDelRequest, u64> {
        let request = pb::HDelRequest {
            key: key.into(),
            fields: strings(fields),
            ..Default::default()
        };
        self.write(request, |response| unsigned(response.removed))
    }
}

impl Call<'_, pb::HDelRequest, u64> {
    /// Removes the field, of which there must be one, only if it holds this value.
    pub fn if_value(mut self, expected: impl Into<Bytes>) -> Self {
        self.request.if_value = Some(expected.into());
        self
    }
}
