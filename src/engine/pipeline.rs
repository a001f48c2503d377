//! The messages of a Pipeline stream that are run together.
//!
//! A stream runs one chunk at a time, which keeps the order on a key across messages. Whatever
//! arrives meanwhile makes the next chunk, so a busier stream makes fewer, larger trips.

use std::collections::VecDeque;

use futures_util::future::join_all;

use super::{Call, Observation, Rpc};
use crate::{
    backend::Exchange, capacity::Charge, error::Result, ops::Batch, pb, telemetry::traces::Parent,
};

/// In messages, and in commands.
const FULL: usize = 1024;

pub struct Chunk<'a> {
    call: &'a Call,
    rpc: &'a Rpc,
    exchange: Exchange<'a>,
    messages: VecDeque<Message>,
}

struct Message {
    id: u64,
    batch: Batch,
    group: usize,
    traceparent: String,
    observation: Observation,
}

impl<'a> Chunk<'a> {
    pub fn new(call: &'a Call, rpc: &'a Rpc) -> Self {
        Self {
            call,
            rpc,
            exchange: Exchange::new(call.caller()),
            messages: VecDeque::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.messages.len().max(self.exchange.commands()) >= FULL
    }

    pub fn add(&mut self, request: pb::PipelineRequest) -> Result<()> {
        let pb::PipelineRequest {
            id,
            operations,
            traceparent,
        } = request;
        let engine = self.call.engine();
        let parent = parent(&traceparent, self.call);
        let observation = Observation::start(engine, self.rpc, parent);
        let planned = Batch::plan(operations, &self.call.scope()).and_then(|(batch, commands)| {
            Ok((
                self.exchange
                    .add(commands, batch.overhead(), observation.span())?,
                batch,
            ))
        });
        match planned {
            Ok((group, batch)) => self.messages.push_back(Message {
                id,
                batch,
                group,
                traceparent,
                observation,
            }),
            Err(error) => {
                observation.finish(engine, self.rpc, parent, Some(&error));
                return Err(error);
            }
        }
        Ok(())
    }

    /// The next few answers, in order, and their bytes; `None` after the last. Nothing more is asked
    /// of Redis until this is called again, so a slow reader holds back the work.
    pub async fn answers(&mut self) -> Option<(Vec<pb::PipelineResponse>, Charge)> {
        self.exchange.finish(self.messages.front()?.group).await;
        let ready = self
            .messages
            .iter()
            .take_while(|message| self.exchange.is_finished(message.group))
            .count();
        let groups = self
            .messages
            .iter()
            .take(ready)
            .map(|message| message.group);
        let charge = self.exchange.charge_for(groups);
        let messages: Vec<_> = self.call.tallying(|tally, failed| {
            let decode = |message: Message| {
                let progress =
                    message
                        .batch
                        .decode(self.exchange.results(message.group), tally, failed);
                (
                    message.id,
                    progress,
                    message.traceparent,
                    message.observation,
                )
            };
            self.messages.drain(..ready).map(decode).collect()
        });
        let (call, rpc) = (self.call, self.rpc);
        let answer =
            async |(id, progress, traceparent, observation): (_, _, String, Observation)| {
                // A batch fails only in its operations.
                let results = call.complete(progress).await.unwrap_or_default();
                observation.finish(call.engine(), rpc, parent(&traceparent, call), None);
                pb::PipelineResponse { id, results }
            };
        let answers = join_all(messages.into_iter().map(answer)).await;
        Some((answers, charge))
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
