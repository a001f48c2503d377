//! Walks the keys of every primary with SCAN.

use std::{hash::Hasher, sync::Arc, time::SystemTime};

use bytes::Bytes;
use redis::{Value, cmd};

use super::{Caller, link::Weight, node::Lane, topology::Topology};
use crate::{
    command::Reply,
    error::{Error, Result},
    telemetry::traces::Trip,
};
use opentelemetry::trace::SpanContext;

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

/// The topology at some moment, to tell whether keys have changed nodes since.
#[derive(PartialEq)]
pub struct Layout(usize, Option<Arc<Topology>>);

impl Caller<'_> {
    /// The layout as it is now, asked afresh if this is a cluster.
    pub async fn layout(&self) -> Layout {
        let (index, deployment) = self.backends.active();
        if deployment
            .topology()
            .as_ref()
            .is_some_and(|topology| topology.is_cluster())
        {
            deployment.rediscover().await;
        }
        Layout(index, deployment.topology().clone())
    }

    /// Has Redis examine about `reach` keys.
    pub async fn scan(
        &self,
        at: Position,
        pattern: &Bytes,
        reach: usize,
        span: Option<&SpanContext>,
    ) -> Result<Step> {
        let deployment = self.backends.active().1;
        let topology = deployment.topology_for_calls().clone();
        let topology =
            topology.ok_or_else(|| Error::RedisUnavailable(deployment.unreached().text))?;
        let primaries = topology.primaries();
        let index = primaries
            .iter()
            .rposition(|primary| primary.first_slot <= at.shard)
            .unwrap_or(0);
        let node = &primaries[index].node;

        let identity = stable_hash(node.address.to_string().as_bytes());
        let cursor = if at.node == identity { at.cursor } else { 0 };
        let from = Position {
            shard: primaries[index].first_slot,
            node: identity,
            cursor,
        };
        let scan = cmd("SCAN")
            .arg(cursor)
            .arg("MATCH")
            .arg(&pattern[..])
            .arg("COUNT")
            .arg(reach)
            .take();

        let started = SystemTime::now();
        let weight = reach * self.backends.settings.limits.max_key_size / 8;
        let send = || {
            node.link(self.worker, Lane::Bulk)
                .submit(
                    vec![scan.clone().into()],
                    Weight {
                        worst: weight,
                        likely: 0,
                    },
                )
                .answer()
        };
        // A read, so one whose connection broke is simply sent again.
        let answer = match send().await {
            Err(_) => send().await,
            answer => answer,
        };
        if let (Some(traces), Some(span)) = (self.traces, span) {
            let failure = answer.is_err().then_some("reply lost");
            traces.trip(
                span,
                Trip {
                    operation: "SCAN",
                    commands: 1,
                    server: &node.attributes,
                    started,
                    failure,
                },
            );
        }

        let reply: Value = answer
            .map_err(|fault| Error::RedisUnavailable(fault.into_cause().text))?
            .pop()
            .unwrap_or_default();
        let [cursor, keys] = Reply::new(reply)?.fields()?;
        let next = match cursor.text("cursor")?.parse().unwrap_or(0) {
            0 => primaries.get(index + 1).map(|primary| Position {
                shard: primary.first_slot,
                ..Position::default()
            }),
            cursor => Some(Position { cursor, ..from }),
        };
        Ok(Step {
            keys: keys.items()?.map(|key| key?.vec()).collect::<Result<_>>()?,
            from,
            next,
        })
    }
}

/// The same in every process of one build, as page tokens need.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}
