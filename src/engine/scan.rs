//! Scan and RemovePrefix, over every primary.

use std::{fmt, str::FromStr};

use bytes::Bytes;

use super::Call;
use crate::{
    backend::scan::{Position, stable_hash},
    command::{Command, ITEM_OVERHEAD},
    config::Access,
    error::{Error, Result},
    namespace::{Key, Prefix},
    pb,
};

const DEFAULT_PAGE_SIZE: usize = 1000;
/// A rare prefix in a large keyspace gives short pages rather than slow ones.
const STEPS_PER_PAGE: usize = 200;
/// Room in a reply for the page token.
const TOKEN_SIZE: usize = 128;
const SWEEPS_DURING_RESHARD: usize = 8;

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
        let (mut keys, mut room) = (Vec::new(), scope.limits().max_reply_size - TOKEN_SIZE);

        'page: for _ in 0..STEPS_PER_PAGE {
            let step = self
                .caller()
                .scan(token.at, &pattern, self.span.as_deref())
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

            for (rank, name) in ranked {
                let size = name.len() + ITEM_OVERHEAD;
                if keys.is_empty() && size > room {
                    return Err(Error::ReplyTooLarge);
                } else if keys.len() == page_size || size > room {
                    token = PageToken {
                        at: step.from,
                        end,
                        first_rank: rank,
                    };
                    break 'page;
                }
                room -= size;
                keys.push(name.to_owned());
            }
            let Some(at) = step.next else {
                return Ok(pb::ScanResponse {
                    keys,
                    next_page_token: String::new(),
                });
            };
            token = PageToken {
                at,
                ..PageToken::default()
            };
        }
        Ok(pb::ScanResponse {
            keys,
            next_page_token: token.to_string(),
        })
    }

    pub async fn remove_prefix(
        &self,
        request: pb::RemovePrefixRequest,
    ) -> Result<pb::RemovePrefixResponse> {
        let scope = self.scope();
        scope.access.require(if request.all {
            Access::Admin
        } else {
            Access::Write
        })?;
        let prefix = scope.prefix("prefix", &request.prefix)?;
        if prefix.covers_namespace() && !request.all {
            return Err(Error::invalid(
                "prefix",
                "covers the whole namespace; set `all` if that is meant",
            ));
        }
        let deleted = match request.dry_run {
            true => {
                self.sweep(
                    prefix.pattern(),
                    |key| !key.is_helper(),
                    async |keys| Ok(keys.len() as i64),
                )
                .await?
            }
            false => self.remove(&prefix).await?,
        };
        Ok(pb::RemovePrefixResponse { deleted })
    }

    /// A key that moves to a node already swept is missed, so this repeats until none has moved.
    async fn remove(&self, prefix: &Prefix) -> Result<i64> {
        let mut layout = self.caller().layout().await;
        let mut deleted = 0;
        for _ in 0..SWEEPS_DURING_RESHARD {
            // Leases first: a Fill that beats that pass leaves an entry for the next one to find.
            self.sweep(prefix.leases_pattern(), Key::is_helper, |keys| {
                self.unlink(keys)
            })
            .await?;
            deleted += self
                .sweep(
                    prefix.pattern(),
                    |key| !key.is_helper(),
                    |keys| self.unlink(keys),
                )
                .await?;
            let after = self.caller().layout().await;
            if after == layout {
                return Ok(deleted);
            }
            layout = after;
        }
        Err(Error::RedisUnavailable(
            "slots kept moving, so some keys may remain; repeat the call".into(),
        ))
    }

    /// Hands the wanted keys that match to `take`, a few at a time, and adds up what it returns.
    async fn sweep<F>(
        &self,
        pattern: Bytes,
        wanted: fn(&Key) -> bool,
        take: impl Fn(Vec<Key>) -> F,
    ) -> Result<i64>
    where
        F: Future<Output = Result<i64>>,
    {
        let (mut position, mut total) = (Some(Position::default()), 0);
        while let Some(at) = position {
            let step = self
                .caller()
                .scan(at, &pattern, self.span.as_deref())
                .await?;
            total += take(
                step.keys
                    .into_iter()
                    .filter_map(|key| self.namespace.adopt(key))
                    .filter(wanted)
                    .collect(),
            )
            .await?;
            position = step.next;
        }
        Ok(total)
    }

    async fn unlink(&self, keys: Vec<Key>) -> Result<i64> {
        let commands: Vec<_> = keys
            .into_iter()
            .map(|key| Command::write("UNLINK", key).without_overhead())
            .collect();
        self.exchange(commands, 0)
            .await?
            .results(0)
            .map(|reply| reply?.integer())
            .sum()
    }
}

/// Where a Scan goes on.
///
/// SCAN cannot be told how many keys to return, so a page may end in the middle of a step. The
/// next page then repeats that step, and skips the keys that rank below `first_rank`. If the step
/// no longer ends at the same cursor, it covers other keys, and none is skipped.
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
