//! Conversions between plain Rust types and their protobuf forms.
//!
//! A number too large for the wire becomes the largest that fits, for the server to refuse by name.

use std::time::Duration;

pub fn to_wire(duration: Duration) -> Option<prost_types::Duration> {
    Some(prost_types::Duration {
        seconds: signed(duration.as_secs()),
        nanos: duration.subsec_nanos().cast_signed(),
    })
}

pub fn from_wire(duration: Option<prost_types::Duration>) -> Duration {
    duration
        .and_then(|wire| wire.try_into().ok())
        .unwrap_or_default()
}

pub fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

pub fn unsigned(count: i64) -> u64 {
    count.try_into().unwrap_or(0)
}

pub fn strings(items: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}
