//! Tallybox is a gRPC cache-and-counter service in front of Redis or Valkey.
//!
//! To call it from Rust, see [`client`], and turn off the default features but `client`. The rest
//! of this crate is the server. A request flows down these rows, and a module imports only from
//! the rows below its own:
//!
//! | Module | Job |
//! |---|---|
//! | `cli` | Flags, variables and the settings file; signals |
//! | `server` | Listeners, workers, connections, reloading and shutdown |
//! | `rpc` | gRPC in and out |
//! | `engine` | Permission, admission, records; scans, waits and subscriptions |
//! | `ops`, `envoy` | What each operation means, with no I/O |
//! | `backend` | Redis in any topology: routing, order, retries and failover |
//! | `auth`, `capacity`, `lateness`, `command`, `telemetry` | Clients, memory bounds, overload, commands as data, records |
//! | `config`, `rule`, `duration`, `namespace`, `slot`, `error`, [`pb`] | What everything else is made of |

#[cfg(feature = "client")]
pub mod client;
pub mod pb;

#[cfg(feature = "server")]
mod auth;
#[cfg(feature = "server")]
mod backend;
#[cfg(feature = "server")]
mod capacity;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "server")]
mod command;
#[cfg(feature = "server")]
mod config;
#[cfg(feature = "server")]
mod duration;
#[cfg(feature = "server")]
mod engine;
#[cfg(feature = "server")]
mod envoy;
#[cfg(feature = "server")]
mod error;
#[cfg(feature = "server")]
mod lateness;
#[cfg(feature = "server")]
mod namespace;
#[cfg(feature = "server")]
mod ops;
#[cfg(feature = "server")]
mod rpc;
#[cfg(feature = "server")]
mod rule;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod slot;
#[cfg(feature = "server")]
mod telemetry;

/// Settings under which a property test tries the same cases on every run.
#[cfg(all(test, feature = "server"))]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
