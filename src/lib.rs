#[cfg(feature = "server")]
pub mod envoy;
pub mod pb;
