//! RemovePrefix, over every node that holds keys.
//!
//! It takes two passes, leases first: a Fill that beats the first leaves an entry for the second.

use std::time::Duration;

use tokio::time::Instant;

use super::{Call, walk::Walk};
use crate::{
    backend::scan::FIRST_REACH,
    command::Command,
    config::Access,
    error::{Error, Result},
    namespace::Key,
    pb,
};

/// A page begins no step after this long, nor after a quarter of its deadline.
const PAGE_TIME: Duration = Duration::from_millis(250);

/// The letters begin its page tokens.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Pass {
    Leases = b'l',
    Entries = b'e',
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
        let first_pass = if request.dry_run {
            Pass::Entries
        } else {
            Pass::Leases
        };
        let (mut pass, place) = match request.page_token.split_at_checked(1) {
            _ if request.page_token.is_empty() => (first_pass, None),
            Some(("l", place)) if !request.dry_run => (Pass::Leases, Some(place.parse()?)),
            Some(("e", place)) => (Pass::Entries, Some(place.parse()?)),
            _ => {
                return Err(Error::invalid(
                    "page_token",
                    "is not one that an earlier page gave",
                ));
            }
        };
        let page_ends = request.paged.then(|| self.end_of_page());
        let mut walk = match place {
            None => Walk::begin_afresh(self).await?,
            place => Walk::resume(self, place).await?,
        };

        let (mut response, mut reach) = (pb::RemovePrefixResponse::default(), FIRST_REACH);
        let mut has_stepped = false;
        loop {
            if walk.has_started_over() {
                pass = first_pass;
            }
            if has_stepped && page_ends.is_some_and(|end| Instant::now() >= end) {
                response.next_page_token = format!("{}{}", pass as u8 as char, walk.place);
                return Ok(response);
            }
            has_stepped = true;
            let pattern = match pass {
                Pass::Leases => prefix.leases_pattern(),
                Pass::Entries => prefix.pattern(),
            };
            if let Some(step) = walk.step(&pattern, reach).await? {
                let keys = step
                    .keys
                    .into_iter()
                    .filter_map(|key| self.namespace().adopt(key));
                let keys: Vec<_> = keys
                    .filter(|key| key.is_helper() == (pass == Pass::Leases))
                    .collect();
                let count = match request.dry_run {
                    true => keys.len() as i64,
                    false => self.unlink(keys).await?,
                };
                response.deleted += if pass == Pass::Entries { count } else { 0 };
                reach = step.safe_reach;

                if !walk.advance(step.next) {
                    reach = FIRST_REACH;
                    if pass == Pass::Leases {
                        pass = Pass::Entries;
                    } else if request.dry_run || !walk.sweep_again().await? {
                        return Ok(response);
                    }
                }
            }
        }
    }

    fn end_of_page(&self) -> Instant {
        let now = Instant::now();
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(now));
        now + left.map_or(PAGE_TIME, |left| PAGE_TIME.min(left / 4))
    }

    async fn unlink(&self, keys: Vec<Key>) -> Result<i64> {
        let unlink = |key| Command::write("UNLINK", key).without_overhead();
        let mut executor = self.execute(keys.into_iter().map(unlink).collect()).await?;
        executor.take().map(|reply| reply?.integer()).sum()
    }
}
