//! The methods of [`Client`](super::Client), one file per family of RPCs.

pub mod admin;
pub mod batch;
pub mod counters;
mod hashes;
pub mod keys;
pub mod leases;
pub mod locks;
mod options;
pub mod pubsub;
pub mod rate_limits;
pub mod rules;
pub mod sorted_sets;
mod values;
