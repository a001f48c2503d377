//! Removing, expiring, describing and listing keys.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};

use crate::{
    client::{
        Call, Client, Result,
        convert::{from_wire, strings, to_wire, unsigned},
        retry::Repeat,
    },
    pb::{self, TtlState, del_request, expire_request},
};

/// How long a key has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ttl {
    /// The key does not exist.
    Missing,
    /// The key exists, and does not expire.
    NoExpiry,
    /// The key expires after this long.
    Expires(Duration),
}

/// What a key holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    /// The type as Redis names it, such as `string`, `hash` or `zset`.
    pub kind: String,
    /// The bytes of a string, or the entries of a collection.
    pub length: u64,
    /// The time left, if the key expires.
    pub ttl: Option<Duration>,
}

/// One page of keys, which may be short or empty before the end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    /// The keys, in no order.
    pub keys: Vec<String>,
    /// The token for the next page, if there is one.
    pub next: Option<String>,
}

/// # Keys
impl Client {
    /// Removes keys of any type, and tells how many existed.
    pub fn del(
        &self,
        keys: impl IntoIterator<Item: Into<String>>,
    ) -> Call<'_, pb::DelRequest, u64> {
        let request = pb::DelRequest {
            keys: strings(keys),
            condition: None,
        };
        self.write(request, |response| unsigned(response.deleted))
    }

    /// Sets the TTL of a key, and tells whether it exists.
    pub fn expire(
        &self,
        key: impl Into<String>,
        ttl: Duration,
    ) -> Call<'_, pb::ExpireRequest, bool> {
        let request = pb::ExpireRequest {
            key: key.into(),
            ttl: to_wire(ttl),
            ..Default::default()
        };
        self.write(request, |response| response.applied)
    }

    /// Clears the TTL of a key, and tells whether it exists.
    pub fn persist(&self, key: impl Into<String>) -> Call<'_, pb::ExpireRequest, bool> {
        let request = pb::ExpireRequest {
            key: key.into(),
            no_expiry: true,
            ..Default::default()
        };
        self.write(request, |response| response.applied)
    }

    /// Tells how long a key has left.
    pub fn ttl(&self, key: impl Into<String>) -> Call<'_, pb::TtlRequest, Ttl> {
        self.read(
            pb::TtlRequest { key: key.into() },
            |response| match response.state() {
                TtlState::Missing | TtlState::Unspecified => Ttl::Missing,
                TtlState::NoExpiry => Ttl::NoExpiry,
                TtlState::Expires => Ttl::Expires(from_wire(response.ttl)),
            },
        )
    }

    /// Describes a key without reading its content.
    pub fn inspect(&self, key: impl Into<String>) -> Call<'_, pb::InspectRequest, Option<KeyInfo>> {
        self.read(pb::InspectRequest { key: key.into() }, |response| {
            response.found.then(|| KeyInfo {
                kind: response.r#type,
                length: unsigned(response.length),
                ttl: response.ttl.map(|ttl| from_wire(Some(ttl))),
            })
        })
    }

    /// Lists every key under a prefix, fetching pages as they are needed. A key may come twice if
    /// Redis resizes its keyspace meanwhile.
    ///
    /// ```no_run
    /// # async fn example(client: tallybox::client::Client) -> tallybox::client::Result<()> {
    /// use futures_util::TryStreamExt;
    ///
    /// let sessions: Vec<String> = client.scan("session:").try_collect().await?;
    /// # Ok(()) }
    /// ```
    pub fn scan(&self, prefix: &str) -> impl Stream<Item = Result<String>> + Send + Unpin + use<> {
        let first = (self.clone(), prefix.to_owned(), Some(String::new()));
        let pages = stream::try_unfold(first, |(client, prefix, token)| async move {
            let Some(token) = token else {
                return Result::<_>::Ok(None);
            };
            let Page { keys, next } = client.scan_page(&prefix).token(token).await?;
            Ok(Some((
                stream::iter(keys.into_iter().map(Ok)),
                (client, prefix, next),
            )))
        });
        Box::pin(pages.try_flatten())
    }

    /// Lists one page of the keys under a prefix: the first, unless given a `token`.
    pub fn scan_page(&self, prefix: impl Into<String>) -> Call<'_, pb::ScanRequest, Page> {
        let request = pb::ScanRequest {
            prefix: prefix.into(),
            ..Default::default()
        };
        self.read(request, |response| Page {
            keys: response.keys,
            next: Some(response.next_page_token).filter(|token| !token.is_empty()),
        })
    }

    /// Removes every key under a prefix, and tells how many there were. It walks all the keys in
    /// Redis, so give it a longer `timeout` if those are many.
    pub fn remove_prefix(
        &self,
        prefix: impl Into<String>,
    ) -> Call<'_, pb::RemovePrefixRequest, u64> {
        let request = pb::RemovePrefixRequest {
            prefix: prefix.into(),
            ..Default::default()
        };
        self.write(request, |response| unsigned(response.deleted))
    }

    /// As [`remove_prefix`](Self::remove_prefix), for the whole namespace. It needs admin access.
    pub fn remove_all(&self) -> Call<'_, pb::RemovePrefixRequest, u64> {
        let mut call = self.remove_prefix("");
        call.request.all = true;
        call
    }
}

impl Call<'_, pb::DelRequest, u64> {
    /// Removes the key, of which there must be one, only if it holds this value.
    pub fn if_value(mut self, expected: impl Into<Bytes>) -> Self {
        self.request.condition = Some(del_request::Condition::IfValue(expected.into()));
        self
    }
}

impl Call<'_, pb::ExpireRequest, bool> {
    /// Changes the expiry only if the key holds this value.
    pub fn if_value(mut self, expected: impl Into<Bytes>) -> Self {
        self.request.condition = Some(expire_request::Condition::IfValue(expected.into()));
        self
    }
}

impl Call<'_, pb::ScanRequest, Page> {
    /// The most keys that the page may hold. The default is 1000.
    pub fn size(mut self, keys: u32) -> Self {
        self.request.page_size = keys.try_into().unwrap_or(i32::MAX);
        self
    }

    /// Goes on from the [`Page::next`] of the page before.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.request.page_token = token.into();
        self
    }
}

impl Call<'_, pb::RemovePrefixRequest, u64> {
    /// Counts the keys, and removes none.
    pub fn dry_run(mut self) -> Self {
        self.request.dry_run = true;
        self.repeat = Repeat::Harmless;
        self
    }
}
