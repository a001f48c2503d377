//! Scan, a page at a time over every primary.

use std::{fmt, str::FromStr};

use super::Call;
use crate::{
    backend::scan::{KEYS_PER_STEP, Position, stable_hash},
    command::ITEM_OVERHEAD,
    error::{Error, Result},
    pb,
};

const DEFAULT_PAGE_SIZE: usize = 1000;
/// A rare prefix in a large keyspace gives short pages rather than slow ones.
const STEPS_PER_PAGE: usize = 200;
/// Room in a reply for the page token.
const TOKEN_SIZE: usize = 128;

impl Call {
    pub async fn scan(&self, request: pb::ScanRequest) -> Result<pb::ScanResponse> {
        let scope = self.scope();
        let pattern = scope.prefix("prefix", &request.prefix)?.pattern();
        let page_size = match usize::try_from(request.page_size) {
            Ok(0) => DEFAULT_PAGE_SIZE.min(scope.limits().max_items),
            Ok(size) => scope.count("page_size", size).map(|()| size)?,
            Err(_) => return Err(Error::invalid("page_size", "must not be negative")),
        };
        let mut token: PageToken = request.page_token.parse()?;
        let mut page = Page {
            keys: Vec::new(),
            size: page_size,
            room: scope.limits().max_reply_size.saturating_sub(TOKEN_SIZE),
        };
        let mut reach = match token.first_rank {
            0 => page.next_reach(1, 1),
            _ => 1,
        };

        for _ in 0..STEPS_PER_PAGE {
            let step = self
                .caller()
                .scan(token.at, &pattern, reach, self.span.as_deref())
                .await?;
            let end = step.next.map_or(0, |next| next.cursor);
            let same_step = step.from == token.at && end == token.end;
            let names = step
                .keys
                .iter()
                .filter_map(|key| self.namespace.shortest(key));
            let mut ranked: Vec<_> = names
                .map(|name| (stable_hash(name.as_bytes()), name))
                .collect();
            ranked.retain(|(rank, _)| !same_step || *rank >= token.first_rank);
            ranked.sort_unstable();

            let fitting = page.fitting(&ranked);
            if let Some(&(first_rank, _)) = ranked.get(fitting) {
                match (page.keys.is_empty(), reach, fitting) {
                    (false, _, _) => {}
                    (true, 2.., _) => {
                        reach /= 2;
                        continue;
                    }
                    (true, _, 0) => return Err(Error::ReplyTooLarge),
                    (true, _, _) => {
                        page.extend(&ranked[..fitting]);
                        token = PageToken {
                            at: step.from,
                            end,
                            first_rank,
                        };
                    }
                }
                break;
            }
            page.extend(&ranked);
            let Some(at) = step.next else {
                return Ok(page.followed_by(String::new()));
            };
            token = PageToken {
                at,
                ..PageToken::default()
            };
            if page.is_nearly_full() {
                break;
            }
            reach = page.next_reach(reach, ranked.len());
        }
        Ok(page.followed_by(token.to_string()))
    }
}

/// A key's rank within its step, and its name.
type Ranked<'a> = (u64, &'a str);

struct Page {
    keys: Vec<String>,
    /// The most keys that it may hold.
    size: usize,
    /// The bytes that further keys may take.
    room: usize,
}

impl Page {
    /// How many of these keys, from the first on, still fit.
    fn fitting(&self, keys: &[Ranked<'_>]) -> usize {
        let rooms_left = keys.iter().scan(self.room, |room, (_, name)| {
            *room = room.checked_sub(name.len() + ITEM_OVERHEAD)?;
            Some(())
        });
        rooms_left.take(self.size - self.keys.len()).count()
    }

    fn extend(&mut self, keys: &[Ranked<'_>]) {
        for (_, name) in keys {
            self.room -= name.len() + ITEM_OVERHEAD;
            self.keys.push((*name).to_owned());
        }
    }

    /// The last few places are not worth the trips that filling them would take.
    fn is_nearly_full(&self) -> bool {
        self.keys.len() >= self.size - self.size / 10
    }

    /// How many keys Redis should examine next, if `matched` of the last `examined` were wanted.
    /// It aims at three quarters of the free places, so that a step seldom brings too many.
    fn next_reach(&self, examined: usize, matched: usize) -> usize {
        let free = self.size - self.keys.len();
        (3 * examined * (free + 1))
            .div_ceil(4 * (matched + 1))
            .min(KEYS_PER_STEP)
    }

    fn followed_by(self, next_page_token: String) -> pb::ScanResponse {
        pb::ScanResponse {
            keys: self.keys,
            next_page_token,
        }
    }
}

/// Where a Scan goes on.
///
/// SCAN cannot be told how many keys to return, so a step that does not fit is left to the next
/// page, or tried again with a shorter reach. Only the shortest step is ever split: the next page
/// repeats it, and skips the keys that rank below `first_rank`. If it no longer ends at the same
/// cursor, it covers other keys, and none is skipped. A long step would hardly ever end at the same
/// cursor on a busy Redis, and so would start over on every page.
#[derive(Debug, Default, PartialEq)]
struct PageToken {
    at: Position,
    end: u64,
    first_rank: u64,
}

impl fmt::Display for PageToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            at:
                Position {
                    shard,
                    node,
                    cursor,
                },
            end,
            first_rank,
        } = self;
        write!(
            formatter,
            "{shard:x}.{node:x}.{cursor:x}.{end:x}.{first_rank:x}"
        )
    }
}

impl FromStr for PageToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let numbers: Vec<_> = text
                .splitn(5, '.')
                .map(|number| u64::from_str_radix(number, 16).ok())
                .collect::<Option<_>>()?;
            let [shard, node, cursor, end, first_rank] = numbers.try_into().ok()?;
            Some(Self {
                at: Position {
                    shard: shard.try_into().ok()?,
                    node,
                    cursor,
                },
                end,
                first_rank,
            })
        };
        match text {
            "" => Ok(Self::default()),
            _ => parse().ok_or_else(|| Error::invalid("page_token", "is not one that Scan gave")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_page_token_is_read_as_it_was_written(shard: u16, [node, cursor, end, first_rank]: [u64; 4]) {
            let token = PageToken { at: Position { shard, node, cursor }, end, first_rank };

            prop_assert!(token.to_string().len() < TOKEN_SIZE);
            prop_assert_eq!(token.to_string().parse(), Ok(token));
        }

        #[test]
        fn any_other_text_is_a_page_token_or_is_refused_by_name(
            text in r"([+-]?[0-9a-g]{0,18}\.){3,5}[0-9a-f]{0,18}|.{0,40}",
        ) {
            match text.parse::<PageToken>() {
                Ok(token) => prop_assert_eq!(token.to_string().parse(), Ok(token)),
                Err(error) => prop_assert!(error.to_string().contains("page_token")),
            }
        }
    }
}
