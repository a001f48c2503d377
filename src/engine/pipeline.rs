//! The messages of a Pipeline stream that have been taken in and not yet answered.
//!
//! They share one executor, which keeps the order on a key across messages, and sends later
//! messages while earlier ones are still in flight.

use std::collections::VecDeque;

use futures_util::future::join_all;
use prost::Message as _;
use tokio::time::Instant;

use super::{Call, Observation};
use crate::{
    backend::Executor, capacity::Charge, error::Result, ops::Batch, pb, telemetry::traces::Parent,
};

/// A stream reads no further while it holds this many commands or messages, or bytes of them.
const MOST_COMMANDS: usize = 16 << 10;
const MOST_BYTES: usize = 8 << 20;
/// Nor while the next message might be refused for lack of room.
const SPARE_BYTES: usize = 8 << 20;

pub struct Pipeline<'a> {
    call: &'a Call,
    executor: Executor<'a>,
    messages: VecDeque<Message<'a>>,
    bytes: usize,
}

struct Message<'a> {
    id: u64,
    batch: Batch,
    size: usize,
    observation: Observation<'a>,
}

impl<'a> Pipeline<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self {
            call,
            executor: Executor::new(call.caller()),
            messages: VecDeque::new(),
            bytes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// A message with no command counts as one.
    pub fn commands(&self) -> usize {
        self.executor.commands().max(self.messages.len())
    }

    pub fn has_room(&self) -> bool {
        self.is_empty()
            || (self.commands() < MOST_COMMANDS
                && self.bytes < MOST_BYTES
                && self.call.account().has_room(SPARE_BYTES))
    }

    pub fn add(&mut self, request: pb::PipelineRequest) -> Result<()> {
        let (call, size) = (self.call, self.call.last_request_size());
        let parent = parent(&request.traceparent, call);
        let mut observation = Observation::start(call.engine(), call.rpc, parent, Instant::now());
        observation.attribute(call.tenancy.tenant.clone(), call.deadline);
        let planned =
            Batch::plan(request.operations, &call.scope()).and_then(|(batch, commands)| {
                (self.executor).add(commands, batch.overhead(), size, observation.span())?;
                Ok(batch)
            });
        match planned {
            Ok(batch) => self.messages.push_back(Message {
                id: request.id,
                batch,
                size,
                observation,
            }),
            Err(error) => {
                observation.finish(Some(&error));
                return Err(error);
            }
        }
        self.bytes += size;
        Ok(())
    }

    /// Sends what it can, and returns once something has come back. Cancel safe.
    pub async fn advance(&mut self) {
        self.executor.advance().await;
    }

    pub fn has_answers(&self) -> bool {
        self.executor.has_results()
    }

    /// The answers that are ready, in order, and their bytes. Until they are taken, the stream reads
    /// little more from Redis, so a slow reader holds back the work.
    pub async fn answers(&mut self) -> (Vec<pb::PipelineResponse>, Charge) {
        let call = self.call;
        let mut decoded = Vec::new();
        call.tallying(|tally, failed| {
            while let Some(message) = self.messages.pop_front_if(|_| self.executor.has_results()) {
                self.bytes -= message.size;
                let progress = message.batch.decode(self.executor.take(), tally, failed);
                decoded.push((message.id, progress, message.observation));
            }
        });
        let mut answers = Vec::with_capacity(decoded.len());
        let mut unfinished = Vec::new();
        for (id, progress, observation) in decoded {
            let results = progress.done().unwrap_or_else(|progress| {
                unfinished.push((answers.len(), progress));
                Vec::new()
            });
            answers.push((pb::PipelineResponse { id, results }, observation));
        }
        // Those that need further round trips take them side by side.
        let completions = unfinished.into_iter();
        let completions =
            completions.map(|(place, it)| async move { (place, call.complete(it).await) });
        for (place, results) in join_all(completions).await {
            // A batch fails only in its operations.
            answers[place].0.results = results.unwrap_or_default();
        }

        let charge = call.account().charge();
        let finish = |(answer, observation): (pb::PipelineResponse, Observation<'_>)| {
            observation.finish(None);
            charge.add(answer.encoded_len());
            answer
        };
        (answers.into_iter().map(finish).collect(), charge)
    }
}

/// A message with no trace parent of its own belongs to the stream's span, if the caller traces the
/// stream. Otherwise it starts a trace, lest a long stream make one of millions of spans.
fn parent<'a>(traceparent: &'a str, call: &'a Call) -> Parent<'a> {
    let traceparent = (!traceparent.is_empty()).then_some(traceparent);
    Parent {
        traceparent,
        tracestate: None,
        enclosing: call.span.as_deref().filter(|_| call.has_trace_parent),
    }
}
