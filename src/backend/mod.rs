//! Redis, in any topology, behind one interface: an [`Exchange`] takes commands and gives replies.
//!
//! ```text
//! exchange     rounds of commands: routing, order, retries; `sizing` bounds their replies
//! failover     which deployment is active
//! deployment   its health, and its `topology` as `discovery` finds it
//! node         one server, with two links for each worker
//! link         one shared connection from the `connector`, which packs jobs into a `trip`
//! ```

mod connector;
mod deployment;
pub mod digest;
mod discovery;
mod embedded;
mod exchange;
mod failover;
mod health;
mod layout;
mod link;
mod node;
mod password;
pub mod pubsub;
pub mod scan;
mod sizing;
mod topology;
mod trip;
mod wire;

pub use self::{
    embedded::Embedded,
    exchange::{Caller, Exchange},
    failover::Backends,
    layout::{Layout, Sweep},
};
