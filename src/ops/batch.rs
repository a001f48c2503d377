//! Many operations in one request, each with a result of its own.

use prost::Message;

use super::{Scope, decode, operations, plan};
use crate::{
    command::{Command, RESULT_OVERHEAD, Reply},
    error::{Error, Result},
    pb::{self, operation::Request, operation_result::Response},
    telemetry::metrics::Tally,
};

/// How many keys a batch may name in all, as a multiple of `max_items`.
const KEYS_PER_ITEM: usize = 4;

macro_rules! dispatch {
    ($($rpc:literal $case:ident $request:ident,)*) => {
        fn plan_any(request: &Request, scope: &Scope<'_>, commands: &mut Vec<Command>) -> Result<()> {
            match request {
                $(Request::$case(op) => commands.extend(plan(op, scope)?),)*
            }
            Ok(())
        }

        fn decode_any(request: Request, replies: &mut dyn Iterator<Item = Result<Reply>>, tally: &mut Tally) -> Result<Response> {
            match request {
                $(Request::$case(op) => decode(op, replies, tally).map(Response::$case),)*
            }
        }
    };
}
operations!(dispatch);

pub struct Batch {
    operations: Vec<pb::Operation>,
    /// For each operation, how many replies it awaits, or why it was refused.
    awaited: Vec<Result<usize, Box<Error>>>,
    reply_limit: usize,
}

impl Batch {
    /// An operation that is refused has no commands. Only too many of them refuse the whole.
    pub fn plan(operations: Vec<pb::Operation>, scope: &Scope<'_>) -> Result<(Self, Vec<Command>)> {
        scope.count("operations", operations.len())?;
        let most_keys = scope.limits().max_items * KEYS_PER_ITEM;
        let mut commands = Vec::with_capacity(operations.len());
        let mut awaited = Vec::with_capacity(operations.len());
        let mut keys = 0;
        for operation in &operations {
            let first = commands.len();
            let request = operation.request.as_ref().ok_or_else(no_request);
            let planned = request.and_then(|request| plan_any(request, scope, &mut commands));
            let replies = commands[first..]
                .iter()
                .filter(|command| !command.preparatory)
                .count();
            awaited.push(planned.map(|()| replies).map_err(Box::new));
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
                operations,
                awaited,
                reply_limit: scope.limits().max_reply_size,
            },
            commands,
        ))
    }

    pub fn first_refusal(&self) -> Option<Error> {
        let mut refusals = self.awaited.iter().enumerate();
        refusals
            .find_map(|(index, awaited)| Some(awaited.clone().err()?.in_item("operations", index)))
    }

    /// How much of the reply goes to the operations that have no command.
    pub fn overhead(&self) -> usize {
        self.awaited
            .iter()
            .filter(|awaited| !matches!(awaited, Ok(1..)))
            .count()
            * RESULT_OVERHEAD
    }

    pub fn decode(
        self,
        mut replies: impl Iterator<Item = Result<Reply>>,
        tally: &mut Tally,
        mut on_error: impl FnMut(&Error),
    ) -> Vec<pb::OperationResult> {
        let mut failed = false;
        let mut result = |(operation, awaited): (pb::Operation, Result<usize, Box<Error>>)| {
            let mut own = replies.by_ref().take(awaited.map_err(|error| *error)?);
            let response = decode_any(operation.request.ok_or_else(no_request)?, &mut own, tally);
            own.for_each(drop);
            response
        };
        let mut results: Vec<_> = (self.operations.into_iter().zip(self.awaited))
            .map(|planned| {
                let response = result(planned).unwrap_or_else(|error| {
                    failed = true;
                    on_error(&error);
                    Response::Error(error.into())
                });
                pb::OperationResult {
                    response: Some(response),
                }
            })
            .collect();
        if failed {
            drop_messages_to_fit(&mut results, self.reply_limit);
        }
        results
    }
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
            size -= std::mem::take(&mut error.message).len();
        }
    }
}
