//! A client for Tallybox, with plain Rust types.
//!
//! ```no_run
//! use std::time::Duration;
//! use tallybox::client::{Client, Rule};
//!
//! # async fn example() -> tallybox::client::Result<()> {
//! let minute = Duration::from_secs(60);
//! let client = Client::builder("127.0.0.1:50051").namespace("shop").connect().await?;
//!
//! client.set("greeting", "hello").ttl(minute).await?;
//! assert_eq!(client.get("greeting").await?.unwrap(), "hello");
//!
//! let login = client.rate_limit("login:ada", [Rule::sliding_window(5, minute)]).await?;
//! if !login.allowed {
//!     println!("try again in {:?}", login.retry_after);
//! }
//! # Ok(()) }
//! ```
//!
//! - Each RPC is a method of [`Client`] that returns a [`Call`]. Await it, or add it to a [`Batch`]
//!   or a [`Transaction`].
//! - [`Cache`] stores serde types, and loads a missing entry once across all processes.
//! - [`Lock`] holds a lock, or a place of a semaphore, and renews it.
//! - [`Builder`] sets the namespace, credentials, timeout, retries and pipelining.
//! - [`Error`] tells whether a failed call may be repeated.
//!
//! Every call runs under a client span of the global OpenTelemetry tracer, below the current
//! context, and sends that span to the server as a W3C `traceparent`.

mod builder;
mod cache;
mod call;
mod calls;
mod codec;
mod connection;
mod convert;
mod error;
mod lease;
mod lock;
mod pipeline;
mod read_through;
mod retry;
mod rpc;
mod trace;

use std::{fmt, sync::Arc, time::Duration};

pub use bytes::Bytes;
pub use tonic::Code;

pub use self::{
    builder::Builder,
    cache::{Cache, PrivateFailures, SharedFailures},
    call::Call,
    calls::{
        admin::{Backend, Status},
        batch::{Answers, Batch, Ticket, Transaction},
        counters::{Bounded, Window},
        keys::{KeyInfo, Page, Ttl},
        leases::{LoadFailure, Lookup},
        locks::Place,
        pubsub::{Event, Subscription, Topic},
        rate_limits::{Decision, RuleStatus, Usage},
        rules::{Calendar, Rule},
        sorted_sets::Rank,
    },
    error::{Error, Result},
    lease::Loading,
    lock::{Lock, LockBuilder},
};
use self::{connection::Connection, pipeline::Pipeline};
pub use crate::pb::{Algorithm, ErrorReason};

/// Compiles the manual's example with the doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-client.md")]
struct Manual;

/// A handle to one Tallybox address and namespace.
///
/// Make one and clone it freely: the clones share a connection, which is replaced when it breaks.
/// Calls that are in flight together travel together, and may apply in any order.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    connection: Connection,
    pipeline: Option<Pipeline>,
    timeout: Duration,
    retries: usize,
}

impl Client {
    /// Connects with the default settings. See [`Client::builder`] for the forms of `address`.
    pub async fn connect(address: impl Into<String>) -> Result<Self> {
        Self::builder(address).connect().await
    }

    /// Starts on the settings for `host:port`, `http://host:port`, `https://host:port` or
    /// `unix:///path/to/socket`.
    pub fn builder(address: impl Into<String>) -> Builder {
        Builder::new(address.into())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("timeout", &self.0.timeout)
            .field("retries", &self.0.retries)
            .field("pipelining", &self.0.pipeline.is_some())
            .finish_non_exhaustive()
    }
}
