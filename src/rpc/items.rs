//! Refuses a request with far too many items, before it is decoded.
//!
//! Two bytes on the wire make an empty operation or rule, which takes up to a hundred times that
//! in memory. A list that is only somewhat too long is left to its operation, whose error names it.

use prost::{
    DecodeError,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};

use crate::{
    config::Limits,
    error::{Error, Result},
};

/// As multiples of `max_items`: the fields of a request, and those inside all of its list's items.
const OWN_FIELDS: usize = 8;
const NESTED_FIELDS: usize = 32;

/// The number of a request's field whose items hold lists, and how deep in an item those lie.
fn list_of_lists(rpc: &str) -> Option<(u32, usize)> {
    match rpc {
        "Batch" => Some((1, 2)),
        "Pipeline" | "Transaction" => Some((2, 2)),
        "ShouldRateLimit" => Some((2, 1)),
        _ => None,
    }
}

/// A message that cannot be read passes, for its decoder to explain.
pub fn check(rpc: &str, limits: &Limits, message: &[u8]) -> Result<()> {
    let items = limits.max_items.max(limits.max_transaction_operations);
    if message.len() <= 2 * OWN_FIELDS * items {
        return Ok(());
    }
    let (list, mut own, mut nested) = (list_of_lists(rpc), 0, 0);
    _ = each_field(message, &mut |number, item| {
        own += 1;
        if let Some((_, depth)) = list.filter(|(list, _)| *list == number) {
            nested += count_fields(item, depth);
        }
    });
    let limit = if own > OWN_FIELDS * items {
        items
    } else if nested > NESTED_FIELDS * items {
        NESTED_FIELDS * items
    } else {
        return Ok(());
    };
    Err(Error::PastLimit {
        field: "request",
        setting: "max_items",
        limit,
    })
}

fn count_fields(message: &[u8], depth: usize) -> usize {
    let mut count = 0;
    _ = each_field(message, &mut |_, field| {
        count += if depth > 1 {
            count_fields(field, depth - 1)
        } else {
            1
        }
    });
    count
}

/// Visits each field's number and, if it is a message or a string, its content.
fn each_field(mut message: &[u8], visit: &mut dyn FnMut(u32, &[u8])) -> Result<(), DecodeError> {
    while !message.is_empty() {
        let (number, wire_type) = decode_key(&mut message)?;
        let mut field = message;
        skip_field(wire_type, number, &mut message, DecodeContext::default())?;
        let length = match wire_type {
            WireType::LengthDelimited => decode_varint(&mut field)? as usize,
            _ => 0,
        };
        visit(number, &field[..length]);
    }
    Ok(())
}
