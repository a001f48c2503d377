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

/// As multiples of `max_items`: the fields of a request, and those inside all its operations.
const OWN_FIELDS: usize = 8;
const NESTED_FIELDS: usize = 32;

#[derive(Clone, Copy)]
pub struct Census {
    items: usize,
    /// The number of the request's `operations` field, if it has one.
    operations: Option<u32>,
}

impl Census {
    pub fn new(rpc: &str, limits: &Limits) -> Self {
        let operations = match rpc {
            "Batch" => Some(1),
            "Pipeline" | "Transaction" => Some(2),
            _ => None,
        };
        Self {
            items: limits.max_items.max(limits.max_transaction_operations),
            operations,
        }
    }

    /// A message that cannot be read passes, for its decoder to explain.
    pub fn check(&self, message: &[u8]) -> Result<()> {
        if message.len() <= 2 * OWN_FIELDS * self.items {
            return Ok(());
        }
        let (mut own, mut nested) = (0, 0);
        _ = each_field(message, &mut |number, operation| {
            own += 1;
            if Some(number) == self.operations {
                _ = each_field(operation, &mut |_, request| {
                    _ = each_field(request, &mut |_, _| nested += 1)
                });
            }
        });
        let limit = if own > OWN_FIELDS * self.items {
            self.items
        } else if nested > NESTED_FIELDS * self.items {
            NESTED_FIELDS * self.items
        } else {
            return Ok(());
        };
        Err(Error::PastLimit {
            field: "request",
            setting: "max_items",
            limit,
        })
    }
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
