//! How the replicas of Tallybox agree on a group's active backend.
//!
//! The active backend holds a record with a number, its term. A replica that switches writes a
//! higher term on the backend that it switches to, and every replica follows the highest that it can
//! see. A backend that returns with old data returns with an old term too.

use std::time::{Duration, SystemTime};

use super::{
    connection::{Lane, Node},
    deployment::Deployment,
};
use crate::{
    command::{Command, Script},
    error::Result,
    namespace::Key,
};

/// The record outlives the last replica by this long.
const RETENTION: Duration = Duration::from_secs(7 * 86_400);

static TERM: Script = Script::new("term", &[include_str!("term.lua")]);

/// A term that is higher than `known`, and than any on a backend that is out of reach.
pub fn next_term(known: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (known + 1).max(now.as_millis() as u64)
}

/// The term that a backend holds, once it has been raised to `least`. Zero if it holds none.
pub async fn term_of(backend: &Deployment, record: &Key, least: u64) -> Result<u64> {
    let topology = backend.current_topology()?;
    let node: &Node = topology.owner(record).ok_or_else(|| backend.unreached())?;
    // A plain read first, because a script would block while Redis has its writes paused.
    let read = Command::read("GET", record.clone());
    let held = node.ask::<Option<u64>>(read).await?.unwrap_or(0);
    let left = || node.ask::<i64>(Command::read("PTTL", record.clone()));
    let is_fresh = |left: i64| left as u128 > RETENTION.as_millis() - 60_000;
    if least == 0 || held > least || (held == least && is_fresh(left().await?)) {
        return Ok(held);
    }
    let raise = Command::write(&TERM, record.clone());
    let raise = raise.arg(least.to_string()).arg(RETENTION);
    Ok(node.ask_on(Lane::Bulk, [raise]).await?)
}
