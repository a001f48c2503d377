//! Runs commands to their end: routed, in order, within bounds, and repeated only where safe.
//!
//! An exchange goes in rounds. Each round picks the commands that may be sent now (`dispatch`),
//! makes one trip to each node concerned, and then finishes each command or keeps it for another
//! round (`settle`), after a pause if Redis asked for patience (`retry`).

mod dispatch;
mod retry;
mod settle;

use std::{hash::BuildHasher, ops::Range, sync::Arc};

use foldhash::fast::FixedState;
use opentelemetry::trace::SpanContext;
use tokio::time::Instant;

use self::retry::Retries;
use super::{
    Backends,
    node::Node,
    sizing::{Form, Sizing},
};
use crate::{
    capacity::{Account, Charge},
    command::{Command, Effect, Reply},
    error::{Error, Result},
    telemetry::traces::Traces,
};

/// Room for what a reply holds besides its results, such as a Pipeline message's id.
const ENVELOPE: usize = 16;

/// On whose behalf commands are run.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub backends: &'a Backends,
    pub traces: Option<&'a Traces>,
    pub account: &'a Arc<Account>,
    pub worker: usize,
    pub deadline: Option<Instant>,
}

pub struct Exchange<'a> {
    caller: Caller<'a>,
    steps: Vec<Step>,
    groups: Vec<Group>,
    /// Every step before this one is finished.
    finished: usize,
    writes: bool,
    /// No later than the first sending of any write with a request id.
    first_id_at: Option<Instant>,
    retries: Retries,
    /// For the replies.
    charge: Charge,
    /// For the commands, which take many times the memory of the request that they came from.
    upkeep: Charge,
}

/// The commands whose results go into one gRPC reply.
struct Group {
    steps: Range<usize>,
    /// What stored data may still take of that reply.
    room: usize,
    /// What stored data has taken of it.
    held: usize,
    /// How many reads have turned out too large.
    overflows: u32,
    span: Option<Box<SpanContext>>,
}

struct Step {
    command: Command,
    group: usize,
    sizing: Sizing,
    /// How it was last sent.
    form: Form,
    /// Present only once something has gone wrong.
    history: Option<Box<History>>,
    result: Option<Result<Reply>>,
}

#[derive(Default)]
struct History {
    redirect: Option<Redirect>,
    script_missing: bool,
    /// The deployment that may have applied this write, and so the only one it may go to again.
    bound_to: Option<usize>,
}

/// The node to go to next, whatever the slot map says.
struct Redirect {
    node: Arc<Node>,
    asking: bool,
    /// The deployment that said so. Once another is active, this no longer holds.
    deployment: usize,
}

impl Step {
    /// Whether this is a write with a request id that lost a reply.
    fn is_in_doubt(&self) -> bool {
        self.history
            .as_ref()
            .is_some_and(|history| history.bound_to.is_some())
    }

    fn writes(&self) -> bool {
        self.command.effect != Effect::Read
    }

    /// Roughly what it takes beside its values: as an operation, as a step, and encoded for Redis.
    fn memory(&self) -> usize {
        768 + 96 * self.command.args.len()
            + self
                .command
                .keys()
                .map(|key| key.as_bytes().len())
                .sum::<usize>()
    }

    /// A collision only orders two commands that did not need it.
    fn key_hash(&self) -> u64 {
        FixedState::default().hash_one(self.command.key.as_bytes())
    }
}

impl<'a> Exchange<'a> {
    pub fn new(caller: Caller<'a>) -> Self {
        let charge = caller.account.charge();
        Self {
            caller,
            steps: Vec::new(),
            groups: Vec::new(),
            finished: 0,
            writes: false,
            first_id_at: None,
            retries: Retries::default(),
            charge,
            upkeep: caller.account.charge(),
        }
    }

    /// Adds the commands of one reply, and returns their group's number. Of the commands on one
    /// key, in any group, those that succeed apply in the order in which they were added.
    ///
    /// `taken` is how much of the reply is already spoken for.
    pub fn add(
        &mut self,
        commands: impl IntoIterator<Item = Command>,
        taken: usize,
        span: Option<&SpanContext>,
    ) -> Result<usize> {
        let (group, first) = (self.groups.len(), self.steps.len());
        let step = |command| Step {
            command,
            group,
            sizing: Sizing::default(),
            form: Form::default(),
            history: None,
            result: None,
        };
        self.steps.extend(commands.into_iter().map(step));

        let added = &self.steps[first..];
        let overhead: usize = added.iter().map(|step| step.command.overhead).sum();
        let limit = self.caller.backends.settings.limits.max_reply_size;
        let room = limit.checked_sub(ENVELOPE + taken + overhead);
        let memory = taken + added.iter().map(Step::memory).sum::<usize>();
        let room = (room.ok_or(Error::ReplyTooLarge))
            .and_then(|room| self.upkeep.try_add(memory).map(|()| room))
            .inspect_err(|_| self.steps.truncate(first))?;
        let added = &self.steps[first..];
        if added
            .iter()
            .any(|step| step.command.effect == Effect::Deduplicated)
        {
            self.first_id_at.get_or_insert_with(Instant::now);
        }
        self.writes |= added.iter().any(Step::writes);
        self.groups.push(Group {
            steps: first..self.steps.len(),
            room,
            held: 0,
            overflows: 0,
            span: span.cloned().map(Box::new),
        });
        Ok(group)
    }

    /// How many commands were added.
    pub fn commands(&self) -> usize {
        self.steps.len()
    }

    pub fn is_finished(&self, group: usize) -> bool {
        self.finished >= self.groups[group].steps.end
    }

    /// Runs rounds until a group, and every group before it, is finished.
    pub async fn finish(&mut self, group: usize) {
        while !self.is_finished(group) {
            self.retries.pause().await;
            let round = self.dispatch();
            self.settle(round).await;
            self.finished += self.steps[self.finished..]
                .iter()
                .take_while(|step| step.result.is_some())
                .count();
        }
    }

    /// Takes over the counting of these groups' replies, to keep them beyond the exchange.
    pub fn charge_for(&mut self, groups: impl Iterator<Item = usize>) -> Charge {
        let held = groups.map(|group| std::mem::take(&mut self.groups[group].held));
        self.charge.split_off(held.sum())
    }

    /// Takes a finished group's results: one for each command that is not preparatory.
    pub fn results(&mut self, group: usize) -> impl Iterator<Item = Result<Reply>> {
        let mut unprepared = None;
        self.steps[self.groups[group].steps.clone()]
            .iter_mut()
            .filter_map(move |step| {
                let result = step.result.take()?;
                if step.command.preparatory {
                    unprepared = result.err();
                    return None;
                }
                Some(match (unprepared.take(), result) {
                    (Some(error), Ok(_)) => Err(error),
                    (_, result) => result,
                })
            })
    }
}
