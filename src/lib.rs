#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "server")]
pub mod envoy;
pub mod pb;
