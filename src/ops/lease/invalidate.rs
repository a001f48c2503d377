//! InvalidateTags: rounds of taking a page from each tag's index, and deleting its keys as Del does.

use super::{
    tags::{TagId, entry_of},
    voiding_leases,
};
use crate::{
    command::{Arg, CLOCK, Command, DIGITS, Effect, Script},
    config::Access,
    error::Result,
    namespace::{Helper, Namespace},
    ops::{Procedure, Progress, Replies, Scope},
    pb,
    telemetry::metrics::Tally,
};

static INVALIDATE: Script = Script::new(
    "invalidate",
    &[CLOCK, DIGITS, include_str!("invalidate.lua")],
);

/// A page of this many holds Redis for about a millisecond.
const LARGEST_PAGE: usize = 1000;
/// These bound the memory of a round.
const TAGS_PER_ROUND: usize = 256;
const KEYS_PER_ROUND: usize = 4096;

pub struct Invalidation {
    namespace: Namespace,
    untouched: Vec<TagId>,
    draining: Vec<Drain>,
    deleted: i64,
}

/// How far one tag has got, in the terms of `invalidate.lua`.
struct Drain {
    tag: TagId,
    goal: Option<Arg>,
    generation: Option<Arg>,
    page: Vec<Arg>,
}

impl Procedure for pb::InvalidateTagsRequest {
    type Response = pb::InvalidateTagsResponse;
    type Pending = Invalidation;

    fn access(&self, _: &Scope<'_>) -> Access {
        Access::Write
    }

    fn begin(self, scope: &Scope<'_>, commands: &mut Vec<Command>) -> Result<Invalidation> {
        scope.count("tags", self.tags.len())?;
        let tags = self.tags.iter().map(|tag| TagId::new(scope, tag));
        let mut invalidation = Invalidation {
            namespace: scope.namespace.clone(),
            untouched: tags.collect::<Result<_>>()?,
            draining: Vec::new(),
            deleted: 0,
        };
        commands.extend(invalidation.ask_for_pages());
        Ok(invalidation)
    }

    fn resume(
        invalidation: Invalidation,
        replies: Replies<'_>,
        _: &mut Tally,
    ) -> Result<Progress<Self::Response>> {
        invalidation.delete_pages(replies)
    }
}

impl Invalidation {
    fn ask_for_pages(&mut self) -> Vec<Command> {
        while self.draining.len() < TAGS_PER_ROUND
            && let Some(tag) = self.untouched.pop()
        {
            self.draining.push(Drain {
                tag,
                goal: None,
                generation: None,
                page: Vec::new(),
            });
        }
        let size = (KEYS_PER_ROUND / self.draining.len().max(1)).min(LARGEST_PAGE);
        let ask = |drain: &Drain| {
            // With a key that is missing, the script waits for its slot to finish any move.
            let [index, doomed, absent] = [Helper::TagIndex, Helper::DoomedIndex, Helper::Absent]
                .map(|kind| drain.tag.key(&self.namespace, kind));
            (Command::read(&INVALIDATE, index).effect(Effect::Deduplicated))
                .with_keys([doomed, absent])
                .without_overhead()
                .arg(drain.goal.clone())
                .arg(size)
                .arg(drain.generation.clone())
                .args(drain.page.iter().cloned())
        };
        self.draining.iter().map(ask).collect()
    }

    fn delete_pages(
        mut self,
        replies: Replies<'_>,
    ) -> Result<Progress<pb::InvalidateTagsResponse>> {
        let mut deletes = Vec::new();
        for (drain, reply) in std::mem::take(&mut self.draining)
            .into_iter()
            .zip(replies.all()?)
        {
            if reply.is_nil() {
                continue;
            }
            let [goal, generation, members] = reply.fields()?;
            let members: Vec<_> = members
                .items()?
                .map(|member| member?.bytes())
                .collect::<Result<_>>()?;
            let entries = members
                .iter()
                .filter_map(|member| entry_of(&self.namespace, member));
            let delete = |entry| voiding_leases(Command::write("UNLINK", entry).without_overhead());
            deletes.extend(entries.flat_map(delete));
            self.draining.push(Drain {
                goal: Some(goal.bytes()?.into()),
                generation: Some(generation.bytes()?.into()),
                page: members.into_iter().map(Arg::from).collect(),
                ..drain
            });
        }
        if self.draining.is_empty() && self.untouched.is_empty() {
            let deleted = self.deleted;
            return Ok(Progress::Done(pb::InvalidateTagsResponse { deleted }));
        }
        Ok(Progress::after(deletes, |replies| {
            self.deleted += replies.total()?;
            let asks = self.ask_for_pages();
            Ok(Progress::after(asks, |replies| self.delete_pages(replies)))
        }))
    }
}
