//! Tests of the real binary against real Redis servers, a file per topic.
//!
//! The Redis is `$TALLYBOX_TEST_REDIS`, or else `valkey-server` or `redis-server` from `PATH`.

mod operating;
mod security;
#[allow(dead_code, unused_imports, unused_macros)]
mod support;

mod api;
mod backend;
mod client;
mod deploy;
mod envoy;
mod faults;
mod properties;
mod reference;
