//! Seeded property tests. A failure prints its seed, and repeats on every run.

mod any_request;
mod generator;
mod limiter;
mod model;
mod rate_limit_script;
mod sequences;
mod settlements;
