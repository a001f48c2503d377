//! Where a Scan goes on, in a form that any replica can take up.

use std::{fmt, str::FromStr};

use crate::{
    backend::{Sweep, scan::Cursor},
    error::{Error, Result},
};

/// SCAN cannot be told how many keys to return, so a step that does not fit is left to the next
/// page, or tried again with a shorter reach. Only the shortest step is ever split: the next page
/// repeats it, and skips the keys that rank below `first_rank`. If it no longer ends at the cursor
/// `end`, it covers other keys, and none is skipped. A long step would hardly ever end at the same
/// cursor on a busy Redis, and so would start over on every page.
#[derive(Debug, Default, PartialEq)]
pub struct PageToken {
    pub sweep: Sweep,
    pub node: u64,
    pub cursor: Cursor,
    pub end: u64,
    pub first_rank: u64,
}

impl PageToken {
    /// The room to keep for one in a reply.
    pub const LONGEST: usize = 136;

    pub fn at(sweep: Sweep, node: u64, cursor: Cursor) -> Self {
        Self {
            sweep,
            node,
            cursor,
            ..Self::default()
        }
    }
}

impl fmt::Display for PageToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            sweep,
            node,
            cursor,
            end,
            first_rank,
        } = *self;
        let numbers = [
            sweep.nodes,
            sweep.slots,
            sweep.earlier,
            u64::from(cursor.server) << 1 | u64::from(sweep.is_second),
            node,
            cursor.position,
            end,
            first_rank,
        ];
        formatter.write_str(&numbers.map(|number| format!("{number:x}")).join("."))
    }
}

impl FromStr for PageToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let numbers: Vec<_> = text
                .splitn(8, '.')
                .map(|number| u64::from_str_radix(number, 16).ok())
                .collect::<Option<_>>()?;
            let [
                nodes,
                slots,
                earlier,
                server_and_second,
                node,
                position,
                end,
                first_rank,
            ] = numbers.try_into().ok()?;
            let sweep = Sweep {
                nodes,
                slots,
                earlier,
                is_second: server_and_second & 1 == 1,
            };
            let server = (server_and_second >> 1).try_into().ok()?;
            let cursor = Cursor { position, server };
            Some(Self {
                sweep,
                node,
                cursor,
                end,
                first_rank,
            })
        };
        parse().ok_or_else(|| Error::invalid("page_token", "is not one that an earlier page gave"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_page_token_is_read_as_it_was_written(
            [nodes, slots, node, position, end, first_rank]: [u64; 6],
            server: u32,
            earlier: u8,
            is_second: bool,
        ) {
            let sweep = Sweep { nodes, slots, earlier: earlier.into(), is_second };
            let cursor = Cursor { position, server };
            let token = PageToken { sweep, node, cursor, end, first_rank };

            prop_assert!(token.to_string().len() < PageToken::LONGEST);
            prop_assert_eq!(token.to_string().parse(), Ok(token));
        }

        #[test]
        fn any_other_text_is_a_page_token_or_is_refused_by_name(
            text in r"([+-]?[0-9a-g]{0,18}\.){6,8}[0-9a-f]{0,18}|.{0,40}",
        ) {
            match text.parse::<PageToken>() {
                Ok(token) => prop_assert_eq!(token.to_string().parse(), Ok(token)),
                Err(error) => prop_assert!(error.to_string().contains("page_token")),
            }
        }
    }
}
