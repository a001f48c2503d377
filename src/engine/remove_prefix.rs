//! RemovePrefix, over every node that holds keys.

use bytes::Bytes;

use super::Call;
use crate::{
    backend::{Layout, scan::KEYS_PER_STEP},
    command::Command,
    config::Access,
    error::{Error, Result},
    namespace::{Key, Prefix},
    pb,
};

const MOST_SWEEPS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    CountEntries,
    RemoveLeases,
    RemoveEntries,
}

impl Call {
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
        let layout = Layout::of(&self.engine().backends).await?;
        let deleted = match request.dry_run {
            true => {
                self.pass(Pass::CountEntries, prefix.pattern(), &layout)
                    .await?
            }
            false => self.remove(&prefix, layout).await?,
        };
        Ok(pb::RemovePrefixResponse { deleted })
    }

    /// A sweep misses a key that moves to a node already swept. A reshard moves each key once, so
    /// a second sweep of the same nodes finds it.
    async fn remove(&self, prefix: &Prefix, mut before: Layout) -> Result<i64> {
        let (mut deleted, mut whole_sweeps) = (0, 0);
        for _ in 0..MOST_SWEEPS {
            // Leases first: a Fill that beats that pass leaves an entry for the next one to find.
            self.pass(Pass::RemoveLeases, prefix.leases_pattern(), &before)
                .await?;
            deleted += self
                .pass(Pass::RemoveEntries, prefix.pattern(), &before)
                .await?;

            let after = Layout::of(&self.engine().backends).await?;
            whole_sweeps = if after.is_covered_by(&before) {
                whole_sweeps + 1
            } else {
                0
            };
            if whole_sweeps == 2 || after.is_unmoved_since(&before) {
                return Ok(deleted);
            }
            before = after;
        }
        Err(Error::RedisUnavailable(
            "the nodes kept changing, so some keys may remain; repeat the call".into(),
        ))
    }

    /// How many keys it counted or removed.
    async fn pass(&self, pass: Pass, pattern: Bytes, layout: &Layout) -> Result<i64> {
        let (caller, span) = (self.caller(), self.span.as_deref());
        let mut total = 0;
        for node in &layout.nodes {
            let mut cursor = Some(0);
            while let Some(at) = cursor {
                let (next, keys) = caller
                    .scan_node(node, at, &pattern, KEYS_PER_STEP, span)
                    .await?;
                let keys = keys.into_iter().filter_map(|key| self.namespace.adopt(key));
                let keys: Vec<_> = keys
                    .filter(|key| key.is_helper() == (pass == Pass::RemoveLeases))
                    .collect();
                total += match pass {
                    Pass::CountEntries => keys.len() as i64,
                    Pass::RemoveLeases | Pass::RemoveEntries => self.unlink(keys).await?,
                };
                cursor = (next != 0).then_some(next);
            }
        }
        Ok(total)
    }

    async fn unlink(&self, keys: Vec<Key>) -> Result<i64> {
        let unlink = |key| Command::write("UNLINK", key).without_overhead();
        let commands: Vec<_> = keys.into_iter().map(unlink).collect();
        let mut exchange = self.exchange(commands, 0).await?;
        exchange.results(0).map(|reply| reply?.integer()).sum()
    }
}
