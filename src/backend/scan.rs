//! One step of a walk over a node's keys.

use std::time::SystemTime;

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

impl Caller<'_> {
    /// Has Redis examine about `reach` keys. Returns the next cursor, and the keys found.
    pub async fn scan(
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
