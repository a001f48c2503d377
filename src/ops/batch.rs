//! Many operations in one request, each with a result of its own.

use std::mem::take;

use prost::Message;

use super::{Procedure, Progress, Scope, decode, operations, plan, procedure::Continuation};
use crate::{
    command::{Command, RESULT_OVERHEAD, Reply},
    error::{Error, Result},
    pb::{self, operation::Request, operation_result::Response},
    telemetry::metrics::Tally,
};

/// How many keys a batch may name in all, as a multiple of `max_items`.
const KEYS_PER_ITEM: usize = 4;

macro_rules! dispatch {
    ($($method:ident $case:ident $request:ident $($waits:ident)?,)*) => {
        enum Pending {
            $($case(<pb::$request as Procedure>::Pending),)*
        }

        fn plan_any(request: Request, scope: &Scope<'_>, commands: &mut Vec<Command>) -> Result<Pending> {
            match request {
                $(Request::$case(op) => plan(op, scope, commands).map(Pending::$case),)*
            }
        }

        fn decode_any(pending: Pending, replies: &mut dyn Iterator<Item = Result<Reply>>, tally: &mut Tally) -> Result<Progress<Response>> {
            match pending {
                $(Pending::$case(pending) => Ok(decode::<pb::$request>(pending, replies, tally)?.map(Response::$case)),)*
            }
        }
    };
}
operations!(dispatch);

pub struct Batch {
    /// Each operation and how many replies it awaits, or why it was refused.
    operations: Vec<Result<(Pending, usize), Box<Error>>>,
    reply_limit: usize,
}

impl Batch {
    /// An operation that is refused has no commands. Only too many of them refuse the whole.
    pub fn plan(operations: Vec<pb::Operation>, scope: &Scope<'_>) -> Result<(Self, Vec<Command>)> {
        scope.count("operations", operations.len())?;
        let most_keys = scope.limits().max_items * KEYS_PER_ITEM;
        let mut commands = Vec::with_capacity(operations.len());
        let mut planned = Vec::with_capacity(operations.len());
        let mut keys = 0;
        for operation in operations {
            let first = commands.len();
            let request = operation.request.ok_or_else(no_request);
            let pending = request.and_then(|request| plan_any(request, scope, &mut commands));
            let replies = awaited(&commands[first..]);
            planned.push(pending.map(|pending| (pending, replies)).map_err(Box::new));
            keys += replies;
            if keys > most_keys {
                return Err(Error::PastLimit {
                    field: "keys",
                    setting: "max_items",
                    limit: most_keys,
                });
            }
        }
        Ok((
            Self {
                operations: planned,
                reply_limit: scope.limits().max_reply_size,
            },
            commands,
        ))
    }

    pub fn first_refusal(&self) -> Option<Error> {
        let mut operations = self.operations.iter().enumerate();
        operations.find_map(|(index, planned)| {
            Some(planned.as_ref().err()?.clone().in_item("operations", index))
        })
    }

    /// How much of the reply goes to the operations that have no command.
    pub fn overhead(&self) -> usize {
        let operations = self.operations.iter();
        operations
            .filter(|planned| !matches!(planned, Ok((_, 1..))))
            .count()
            * RESULT_OVERHEAD
    }

    /// The operations that need more round trips take them together.
    pub fn decode(
        self,
        replies: impl Iterator<Item = Result<Reply>>,
        tally: &mut Tally,
        on_error: &dyn Fn(&Error),
    ) -> Progress<Vec<pb::OperationResult>> {
        self.outcomes(replies, tally, on_error, Ok).progress()
    }

    /// For a Transaction, which has no further round trip.
    pub(super) fn decode_at_once(
        self,
        replies: impl Iterator<Item = Result<Reply>>,
        tally: &mut Tally,
        on_error: &dyn Fn(&Error),
    ) -> Vec<pb::OperationResult> {
        let finished = |progress| match progress {
            Progress::Done(_) => Ok(progress),
            Progress::Continue(..) => Err(tags_in_transaction("lease")),
        };
        self.outcomes(replies, tally, on_error, finished).finish()
    }

    fn outcomes(
        self,
        mut replies: impl Iterator<Item = Result<Reply>>,
        tally: &mut Tally,
        on_error: &dyn Fn(&Error),
        check: fn(Progress<Response>) -> Result<Progress<Response>>,
    ) -> Outcomes {
        let mut outcomes = Outcomes {
            results: vec![pb::OperationResult::default(); self.operations.len()],
            reply_limit: self.reply_limit,
            ..Outcomes::default()
        };
        for (index, planned) in self.operations.into_iter().enumerate() {
            let outcome = planned
                .map_err(|error| *error)
                .and_then(|(pending, count)| {
                    on_next(count, &mut replies, |own| decode_any(pending, own, tally))
                });
            outcomes.note(index, outcome.and_then(check), on_error);
        }
        outcomes
    }
}

/// The results of a batch so far.
#[derive(Default)]
struct Outcomes {
    results: Vec<pb::OperationResult>,
    /// The next round trip, and for each operation in it: its place, and its number of replies.
    commands: Vec<Command>,
    unfinished: Vec<(usize, usize, Continuation<Response>)>,
    any_failed: bool,
    reply_limit: usize,
}

impl Outcomes {
    fn note(
        &mut self,
        index: usize,
        outcome: Result<Progress<Response>>,
        on_error: &dyn Fn(&Error),
    ) {
        match outcome {
            Ok(Progress::Done(response)) => self.results[index].response = Some(response),
            Ok(Progress::Continue(commands, next)) => {
                self.unfinished.push((index, awaited(&commands), next));
                self.commands.extend(commands);
            }
            Err(error) => {
                self.any_failed = true;
                on_error(&error);
                self.results[index].response = Some(Response::Error(error.into()));
            }
        }
    }

    fn progress(mut self) -> Progress<Vec<pb::OperationResult>> {
        if self.unfinished.is_empty() {
            return Progress::Done(self.finish());
        }
        let commands = take(&mut self.commands);
        let next = Continuation(Box::new(move |mut replies, on_error| {
            for (index, count, next) in take(&mut self.unfinished) {
                let outcome = on_next(count, &mut replies, |own| next.resume(own, on_error));
                self.note(index, outcome, on_error);
            }
            Ok(self.progress())
        }));
        Progress::Continue(commands, next)
    }

    fn finish(mut self) -> Vec<pb::OperationResult> {
        if self.any_failed {
            drop_messages_to_fit(&mut self.results, self.reply_limit);
        }
        self.results
    }
}

/// How many replies these commands give.
fn awaited(commands: &[Command]) -> usize {
    commands
        .iter()
        .filter(|command| !command.preparatory)
        .count()
}

/// Uses up the next `count` replies, however many of them `read` takes.
fn on_next<T>(
    count: usize,
    replies: &mut impl Iterator<Item = Result<Reply>>,
    read: impl FnOnce(&mut dyn Iterator<Item = Result<Reply>>) -> T,
) -> T {
    let mut own = replies.take(count);
    let outcome = read(&mut own);
    own.for_each(drop);
    outcome
}

/// A tag's index lies in a slot of its own, out of one script's reach.
pub fn tags_in_transaction(field: &'static str) -> Error {
    Error::invalid(
        field,
        "cannot be used in a Transaction, which takes no tags",
    )
}

fn no_request() -> Error {
    Error::invalid(
        "request",
        "must be set, to an operation that this server knows",
    )
}

/// Room was kept for every error's code and reason, but not for its message.
fn drop_messages_to_fit(results: &mut [pb::OperationResult], limit: usize) {
    const FRAMING: usize = 16;
    let mut size = FRAMING
        + results
            .iter()
            .map(|result| result.encoded_len() + FRAMING / 2)
            .sum::<usize>();
    for result in results.iter_mut().rev() {
        if let (Some(Response::Error(error)), true) = (&mut result.response, size > limit) {
            size -= take(&mut error.message).len();
        }
    }
}
