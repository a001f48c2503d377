//! A walk over every node that holds keys, which any replica can take up from a page token.

use bytes::Bytes;

use super::{Call, page_token::PageToken};
use crate::{
    backend::{
        Layout, Sweep,
        scan::{Cursor, Step},
    },
    error::Result,
};

pub struct Walk<'a> {
    call: &'a Call,
    layout: Layout,
    pub place: PageToken,
    /// The number of the sweep, when last asked.
    known_sweep: u64,
}

impl<'a> Walk<'a> {
    /// Begins with the nodes as they are now, rather than as last discovered.
    pub async fn begin_afresh(call: &'a Call) -> Result<Self> {
        let layout = Layout::fresh(call.group()).await?;
        Ok(Self {
            call,
            place: start(Sweep::first(&layout), &layout),
            layout,
            known_sweep: 0,
        })
    }

    pub async fn resume(call: &'a Call, place: Option<PageToken>) -> Result<Self> {
        let known_sweep = place.as_ref().map_or(0, |place| place.sweep.earlier);
        // If the first sweep's layout was out of date, its end will show that.
        let layout = match &place {
            Some(place) if place.sweep.earlier > 0 => Layout::fresh(call.group()).await?,
            _ => Layout::known(call.group())?,
        };
        let place = match place {
            None => start(Sweep::first(&layout), &layout),
            Some(place) if layout.nodes.iter().any(|node| node.id == place.node) => place,
            // A cursor means nothing to the node that has taken over.
            Some(place) => start(place.sweep.repeat(&layout)?, &layout),
        };
        Ok(Self {
            call,
            layout,
            place,
            known_sweep,
        })
    }

    /// Has Redis examine about `reach` keys from here. `None` if the node turns out to be another
    /// server than before; the sweep has then started over.
    pub async fn step(&mut self, pattern: &Bytes, reach: usize) -> Result<Option<Step>> {
        let (caller, node) = (self.call.caller(), &self.layout.nodes[self.node_number()]);
        let span = self.call.span.as_deref();
        let step = caller
            .scan(node, self.place.cursor, pattern, reach, span)
            .await?;
        if step.is_none() {
            self.place = start(self.place.sweep.repeat(&self.layout)?, &self.layout);
        }
        Ok(step)
    }

    /// Moves on past a step. False at the end of the last node, where it returns to the first.
    pub fn advance(&mut self, cursor: Cursor) -> bool {
        let number = self.node_number() + usize::from(cursor.position == 0);
        let node = &self.layout.nodes[number % self.layout.nodes.len()];
        self.place = PageToken::at(self.place.sweep, node.id, cursor);
        number < self.layout.nodes.len()
    }

    /// At the end of a sweep, begins another if keys may have moved behind it. False if none has.
    pub async fn sweep_again(&mut self) -> Result<bool> {
        self.layout = Layout::fresh(self.call.group()).await?;
        let Some(sweep) = self.place.sweep.next(&self.layout)? else {
            return Ok(false);
        };
        self.place = start(sweep, &self.layout);
        Ok(true)
    }

    /// Whether a new sweep has begun since this was last asked.
    pub fn has_started_over(&mut self) -> bool {
        let sweep = self.place.sweep.earlier;
        std::mem::replace(&mut self.known_sweep, sweep) != sweep
    }

    fn node_number(&self) -> usize {
        (self.layout.nodes).partition_point(|node| node.id < self.place.node)
    }
}

fn start(sweep: Sweep, layout: &Layout) -> PageToken {
    PageToken::at(sweep, layout.nodes[0].id, Cursor::default())
}
