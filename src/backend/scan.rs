//! Walks the keys of every primary with SCAN.

use std::{hash::Hasher, time::SystemTime};

use bytes::Bytes;
use opentelemetry::trace::SpanContext;
use redis::cmd;

use super::{
    Caller,
    link::{Fault, Parcel, Weight},
    node::{Lane, Node},
};
use crate::{command::Reply, error::Result, telemetry::traces::Trip};

/// The most keys that Redis examines per step. With the longest keys, its reply stays near 4 MiB.
pub const KEYS_PER_STEP: usize = 500;

/// A place in the walk, which any replica can continue from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    /// The lowest slot of the shard being walked.
    pub shard: u16,
    /// Which node gave the cursor. It means nothing to another, which starts the shard again.
    pub node: u64,
    pub cursor: u64,
}

pub struct Step {
    pub keys: Vec<Vec<u8>>,
    /// Where this step really began.
    pub from: Position,
    /// `None` at the end of the walk.
    pub next: Option<Position>,
}

impl Caller<'_> {
    /// Has Redis examine about `reach` keys.
    pub async fn scan(
        &self,
        at: Position,
        pattern: &Bytes,
        reach: usize,
        span: Option<&SpanContext>,
    ) -> Result<Step> {
        let topology = self.backends.active().1.current_topology()?;
        let primaries = topology.primaries();
        let index = primaries
            .iter()
            .rposition(|primary| primary.first_slot <= at.shard)
            .unwrap_or(0);
        let node = &primaries[index].node;

        let identity = stable_hash(node.address.to_string().as_bytes());
        let from = Position {
            shard: primaries[index].first_slot,
            node: identity,
            cursor: if at.node == identity { at.cursor } else { 0 },
        };
        let (cursor, keys) = self
            .scan_node(node, from.cursor, pattern, reach, span)
            .await?;
        let next = match cursor {
            0 => primaries.get(index + 1).map(|primary| Position {
                shard: primary.first_slot,
                ..Position::default()
            }),
            cursor => Some(Position { cursor, ..from }),
        };
        Ok(Step { keys, from, next })
    }

    /// One SCAN: the next cursor, and the keys found.
    pub async fn scan_node(
        &self,
        node: &Node,
        cursor: u64,
        pattern: &Bytes,
        reach: usize,
        span: Option<&SpanContext>,
    ) -> Result<(u64, Vec<Vec<u8>>)> {
        let mut scan = cmd("SCAN");
        scan.arg((cursor, "MATCH", &pattern[..], "COUNT", reach));
        let weight = Weight {
            worst: reach * self.backends.settings.limits.max_key_size / 8,
            likely: 0,
        };
        let link = node.link(self.worker, Lane::Bulk);
        let send = || {
            link.submit(Parcel {
                weight,
                ..scan.clone().into()
            })
            .answer()
        };

        let started = SystemTime::now();
        // A read, so one whose connection broke is simply sent again.
        let answer = match send().await {
            Err(_) => send().await,
            answer => answer,
        };
        if let (Some(traces), Some(span)) = (self.traces, span) {
            let trip = Trip {
                operation: "SCAN",
                commands: 1,
                server: &node.attributes,
                started,
                failure: answer.is_err().then_some("reply lost"),
            };
            traces.trip(span, trip);
        }

        let mut replies = answer.map_err(Fault::into_cause)?;
        let [cursor, keys] = Reply::new(replies.pop().unwrap_or_default())?.fields()?;
        let keys = keys.items()?.map(|key| key?.vec()).collect::<Result<_>>()?;
        Ok((cursor.text("cursor")?.parse().unwrap_or(0), keys))
    }
}

/// The same in every process of one build, as page tokens need.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}
