//! What each RPC of `CacheService` promises, on every topology and through every route.

mod batches;
mod counters;
mod errors;
mod expiry;
mod framing;
mod hashes;
mod helper_keys;
mod keys;
mod leases;
mod limiter_state;
mod merging;
mod namespaces;
mod prefixes;
mod pubsub;
mod rate_limits;
mod request_ids;
mod size_limits;
mod sorted_sets;
mod stored_format;
mod transactions;
mod values;
mod waiters;
