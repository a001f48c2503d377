//! Tests of the real binary against real Redis servers, a file per topic.
//!
//! The Redis is `$TALLYBOX_TEST_REDIS`, or else `valkey-server` or `redis-server` from `PATH`.

mod api;
mod backend;
mod client;
mod deploy;
mod envoy;
mod faults;
mod load;
mod operating;
mod properties;
mod reference;
mod security;
mod support;
