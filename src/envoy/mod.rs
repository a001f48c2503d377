//! Decides Envoy's `ShouldRateLimit` calls from limit files in the format of envoyproxy/ratelimit.
//!
//! Nothing here talks to Redis. [`Limits::resolve`] finds the limit of each descriptor of a call,
//! the server adds each of [`Resolved::increments`] to its counter, and [`Resolved::respond`] turns
//! the counts into the answer.

mod counter;
mod decision;
mod folder;
mod limits;
mod wildcard;
mod yaml;

pub use decision::{Count, Invalid, Resolved};
pub use folder::files;
pub use limits::Limits;
