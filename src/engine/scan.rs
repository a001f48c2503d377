//! Scan, a page at a time over every node that holds keys.

use super::{Call, page_token::PageToken, walk::Walk};
use crate::{
    backend::{
        digest::stable_hash,
        scan::{FIRST_REACH, Step},
    },
    command::ITEM_OVERHEAD,
    config::Access,
    error::{Error, Result},
    pb,
};

const DEFAULT_PAGE_SIZE: usize = 1000;
/// A rare prefix in a large keyspace gives short pages rather than slow ones.
const KEYS_PER_PAGE: usize = 100_000;

impl Call {
    pub async fn scan(&self, request: pb::ScanRequest) -> Result<pb::ScanResponse> {
        let scope = self.scope();
        scope.access.require(Access::Read)?;
        let pattern = scope.prefix("prefix", &request.prefix)?.pattern();
        let page_size = match usize::try_from(request.page_size) {
            Ok(0) => DEFAULT_PAGE_SIZE.min(scope.limits().max_items),
            Ok(size) => scope.count("page_size", size).map(|()| size)?,
            Err(_) => return Err(Error::invalid("page_size", "must not be negative")),
        };
        let place = Some(&request.page_token).filter(|token| !token.is_empty());
        let mut walk = Walk::resume(self, place.map(|token| token.parse()).transpose()?).await?;
        let mut page = Page {
            keys: Vec::new(),
            size: page_size,
            room: scope
                .limits()
                .max_reply_size
                .saturating_sub(PageToken::LONGEST),
        };
        let mut reach = match walk.place.first_rank {
            0 => page.next_reach(1, 1).min(FIRST_REACH),
            _ => 1,
        };

        let mut examined = 0;
        while examined < KEYS_PER_PAGE {
            examined += reach.max(FIRST_REACH);
            let Some(Step {
                keys,
                next,
                safe_reach,
            }) = walk.step(&pattern, reach).await?
            else {
                continue;
            };
            let end = next.position;
            let names = keys.iter().filter_map(|key| self.namespace().shortest(key));
            let mut ranked: Vec<_> = names.map(|name| (stable_hash(name), name)).collect();
            ranked.retain(|(rank, _)| end != walk.place.end || *rank >= walk.place.first_rank);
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
                        (walk.place.end, walk.place.first_rank) = (end, first_rank);
                    }
                }
                break;
            }
            page.extend(&ranked);
            if !walk.advance(next) {
                let sweeps_again = walk.sweep_again().await?;
                return Ok(page.followed_by(sweeps_again.then_some(walk.place)));
            }
            if page.is_nearly_full() {
                break;
            }
            reach = page.next_reach(reach, ranked.len()).min(safe_reach);
        }
        Ok(page.followed_by(Some(walk.place)))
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
        (3 * examined * (free + 1)).div_ceil(4 * (matched + 1))
    }

    fn followed_by(self, next: Option<PageToken>) -> pb::ScanResponse {
        pb::ScanResponse {
            keys: self.keys,
            next_page_token: next.map(|token| token.to_string()).unwrap_or_default(),
        }
    }
}
