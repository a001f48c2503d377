//! What the benchmark and the stress suite share. Each module uses only those above it here, and
//! the support of the integration tests, which starts the servers.
//!
//! - [`usage`] reads what a process costs.
//! - [`load`] decides when calls are made, and tallies them.
//! - [`http2`] carries a call.
//! - [`shot`] is a call encoded beforehand, with the check of its reply.
//! - [`work`] is the keys, values and operations that loads are made of.
//! - [`callers`] sends shots to a server.
//! - [`site`] starts any server binary, near its Redis or far from it.

pub mod callers;
pub mod http2;
pub mod load;
pub mod shot;
pub mod site;
pub mod usage;
pub mod work;
