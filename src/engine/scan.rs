//! Scan, a page at a time over every node that holds keys.

use super::{Call, page_token::PageToken};
use crate::{
    backend::{Layout, Sweep, digest::stable_hash, scan::KEYS_PER_STEP},
    command::ITEM_OVERHEAD,
    config::Access,
    error::{Error, Result},
    pb,
};

const DEFAULT_PAGE_SIZE: usize = 1000;
/// A rare prefix in a large keyspace gives short pages rather than slow ones.
const STEPS_PER_PAGE: usize = 200;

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
        let (layout, mut token) = self.resume(&request.page_token).await?;
        let mut page = Page {
            keys: Vec::new(),
            size: page_size,
            room: scope
                .limits()
                .max_reply_size
                .saturating_sub(PageToken::LONGEST),
        };
        let mut reach = match token.first_rank {
            0 => page.next_reach(1, 1),
            _ => 1,
        };

        for _ in 0..STEPS_PER_PAGE {
            let at = layout.nodes.partition_point(|node| node.id < token.node);
            let (end, keys) = self
                .caller()
                .scan(
                    &layout.nodes[at],
                    token.cursor,
                    &pattern,
                    reach,
                    self.span.as_deref(),
                )
                .await?;
            let names = keys.iter().filter_map(|key| self.namespace.shortest(key));
            let mut ranked: Vec<_> = names.map(|name| (stable_hash(name), name)).collect();
            ranked.retain(|(rank, _)| end != token.end || *rank >= token.first_rank);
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
                        (token.end, token.first_rank) = (end, first_rank);
                    }
                }
                break;
            }
            page.extend(&ranked);
            token = match (end, layout.nodes.get(at + 1)) {
                (0, None) => return Ok(page.followed_by(self.after(token.sweep).await?)),
                (0, Some(next)) => PageToken::at(token.sweep, next.id, 0),
                (cursor, _) => PageToken::at(token.sweep, token.node, cursor),
            };
            if page.is_nearly_full() {
                break;
            }
            reach = page.next_reach(reach, ranked.len());
        }
        Ok(page.followed_by(Some(token)))
    }

    /// The nodes to walk, and a place on one of them.
    async fn resume(&self, page_token: &str) -> Result<(Layout, PageToken)> {
        let backends = &self.engine().backends;
        let token = (!page_token.is_empty())
            .then(|| page_token.parse::<PageToken>())
            .transpose()?;
        // If the first sweep's layout was out of date, its end will show that.
        let layout = match &token {
            Some(token) if token.sweep.earlier > 0 => Layout::fresh(backends).await?,
            _ => Layout::known(backends)?,
        };
        let token = match token {
            None => start(Sweep::first(&layout), &layout),
            Some(token) if layout.nodes.iter().any(|node| node.id == token.node) => token,
            // A cursor means nothing to the node that has taken over.
            Some(token) => start(token.sweep.repeat(&layout)?, &layout),
        };
        Ok((layout, token))
    }

    async fn after(&self, sweep: Sweep) -> Result<Option<PageToken>> {
        let layout = Layout::fresh(&self.engine().backends).await?;
        Ok(sweep.next(&layout)?.map(|next| start(next, &layout)))
    }
}

fn start(sweep: Sweep, layout: &Layout) -> PageToken {
    PageToken::at(sweep, layout.nodes[0].id, 0)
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

    fn followed_by(self, next: Option<PageToken>) -> pb::ScanResponse {
        pb::ScanResponse {
            keys: self.keys,
            next_page_token: next.map(|token| token.to_string()).unwrap_or_default(),
        }
    }
}
