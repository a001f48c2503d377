//! RemovePrefix, over every node that holds keys.

use bytes::Bytes;

use super::Call;
use crate::{
    backend::{Layout, Sweep, scan::KEYS_PER_STEP},
    command::Command,
    config::Access,
    error::{Error, Result},
    namespace::{Key, Prefix},
    pb,
};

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
        let layout = Layout::fresh(&self.engine().backends).await?;
        let deleted = match request.dry_run {
            true => {
                self.pass(Pass::CountEntries, prefix.pattern(), &layout)
                    .await?
            }
            false => self.remove(&prefix, layout).await?,
        };
        Ok(pb::RemovePrefixResponse { deleted })
    }

    async fn remove(&self, prefix: &Prefix, mut layout: Layout) -> Result<i64> {
        let (mut deleted, mut next) = (0, Some(Sweep::first(&layout)));
        while let Some(sweep) = next {
            // Leases first: a Fill that beats that pass leaves an entry for the next one to find.
            self.pass(Pass::RemoveLeases, prefix.leases_pattern(), &layout)
                .await?;
            deleted += self
                .pass(Pass::RemoveEntries, prefix.pattern(), &layout)
                .await?;
            layout = Layout::fresh(&self.engine().backends).await?;
            next = sweep.next(&layout)?;
        }
        Ok(deleted)
    }

    /// How many keys it counted or removed.
    async fn pass(&self, pass: Pass, pattern: Bytes, layout: &Layout) -> Result<i64> {
        let (caller, span) = (self.caller(), self.span.as_deref());
        let mut total = 0;
        for node in &layout.nodes {
            let mut cursor = Some(0);
            while let Some(at) = cursor {
                let (next, keys) = caller.scan(node, at, &pattern, KEYS_PER_STEP, span).await?;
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
