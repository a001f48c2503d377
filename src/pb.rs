//! The messages and clients generated from `proto/`.

#[allow(clippy::all, missing_docs)]
mod packages {
    include!(concat!(env!("OUT_DIR"), "/packages.rs"));
}

pub use packages::{envoy, tallybox::v1::*};

/// Every file of `proto/` and its imports, as an encoded `FileDescriptorSet` with comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
