//! The Pipeline stream that concurrent calls share.
//!
//! Callers queue their operations. One task packs whatever is queued into messages and hands each
//! result back. It never waits for a message to fill, so a lone call leaves at once.

use std::{collections::VecDeque, iter, pin::pin, time::Duration};

use opentelemetry::trace::SpanContext;
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::{Code, Connection, Error, Result, connection::next_message, trace::TraceParent};
use crate::pb;

const PATH: &str = "/tallybox.v1.CacheService/Pipeline";

/// Enough to spread the cost of a message thin, and few enough that client, server and Redis each
/// have a message to work on.
const MESSAGE_OPERATIONS: usize = 128;

/// Past this many unanswered operations, calls queue. Past as many queued, their callers wait.
const BACKLOG: usize = 4096;

/// A stream takes calls for this long. Starting afresh lets a connection that the server has
/// retired close, and leaves no idle stream for a proxy to cut just as a write goes out.
const STREAM_LIFETIME: Duration = Duration::from_secs(10);

/// How long a retired stream is given to answer the rest.
const STREAM_GRACE: Duration = Duration::from_secs(60);

/// `None` means that the operation did not run, and cannot on a shared stream.
type Outcome = Option<Result<pb::OperationResult>>;

struct Queued {
    operation: pb::Operation,
    parent: Option<TraceParent>,
    caller: oneshot::Sender<Outcome>,
}

/// The callers' end. The task stops once this is dropped.
pub struct Pipeline(mpsc::Sender<Queued>);

impl Pipeline {
    pub fn spawn(connection: Connection) -> Self {
        let (sender, queue) = mpsc::channel(BACKLOG);
        let task = Task {
            connection,
            queue,
            gathered: Vec::new(),
            message_operations: MESSAGE_OPERATIONS,
        };
        tokio::spawn(task.run());
        Self(sender)
    }

    pub async fn send(&self, operation: pb::Operation, parent: Option<TraceParent>) -> Outcome {
        let (caller, outcome) = oneshot::channel();
        self.0
            .send(Queued {
                operation,
                parent,
                caller,
            })
            .await
            .ok()?;
        outcome
            .await
            .unwrap_or_else(|_| Some(Err(Error::lost("the stream was abandoned"))))
    }
}

struct Task {
    connection: Connection,
    queue: mpsc::Receiver<Queued>,
    /// Taken from the queue, and not yet sent.
    gathered: Vec<Queued>,
    message_operations: usize,
}

impl Task {
    /// Opens a stream whenever there is a call and none is open.
    async fn run(mut self) {
        while self.queue.recv_many(&mut self.gathered, BACKLOG).await > 0 {
            match Stream::open(&self.connection).await {
                Ok(stream) => self.serve(stream).await,
                Err(error) => {
                    self.gather();
                    let callers = self.gathered.drain(..).map(|queued| queued.caller);
                    tell_all(callers, Some(Err(error.before_sending())));
                }
            }
        }
    }

    async fn serve(&mut self, mut stream: Stream) {
        match self.exchange(&mut stream).await {
            Ok(()) => drop(tokio::spawn(timeout(STREAM_GRACE, stream.finish()))),
            Err(error) => {
                if refuses_message(&error)
                    && let Some(refused) = stream.unanswered.messages.front()
                {
                    self.message_operations = refused.len().div_ceil(2);
                }
                stream.unanswered.fail(error);
            }
        }
    }

    /// Sends calls and delivers answers, until the stream breaks or is due to retire.
    async fn exchange(&mut self, stream: &mut Stream) -> Result<()> {
        let mut retirement = pin!(sleep(STREAM_LIFETIME));
        loop {
            stream.send(self.gathered.drain(..), self.message_operations);
            let has_room = stream.unanswered.operations < BACKLOG;
            tokio::select! {
                // Answers first, so that no write is sent on a stream known to be broken.
                biased;
                answer = next_message(&mut stream.answers) => stream.unanswered.deliver(answer?)?,
                () = &mut retirement => return Ok(()),
                count = self.queue.recv_many(&mut self.gathered, BACKLOG), if has_room => {
                    if count == 0 {
                        return Ok(());
                    }
                    // The first caller woke this task. Let those that are ready to run join it.
                    yield_now().await;
                    self.gather();
                }
            }
        }
    }

    fn gather(&mut self) {
        let queued = iter::from_fn(|| self.queue.try_recv().ok());
        self.gathered.extend(queued.take(BACKLOG));
    }
}

struct Stream {
    /// Bounded all the same, by the cap on unanswered operations.
    requests: mpsc::UnboundedSender<pb::PipelineRequest>,
    answers: Streaming<pb::PipelineResponse>,
    unanswered: Unanswered,
}

impl Stream {
    /// Nothing is sent until the server has accepted the stream, so a failure leaves no doubt.
    async fn open(connection: &Connection) -> Result<Self> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        let outgoing = UnboundedReceiverStream::new(outgoing);
        let answers = connection.open(PATH, outgoing, &SpanContext::NONE).await?;
        Ok(Self {
            requests,
            answers,
            unanswered: Unanswered::default(),
        })
    }

    /// Packs calls into as few messages as their trace parents allow, leaving out cancelled ones.
    fn send(&mut self, calls: impl Iterator<Item = Queued>, message_operations: usize) {
        let mut calls = calls.filter(|call| !call.caller.is_closed()).peekable();
        while let Some(parent) = calls.peek().map(|first| first.parent) {
            let joins = |call: &Queued| TraceParent::interchangeable(parent, call.parent);
            let (operations, callers) = iter::from_fn(|| calls.next_if(joins))
                .take(message_operations)
                .map(|call| (call.operation, call.caller))
                .unzip();
            // If the stream has broken, reading its answers reports that.
            let _ = self.requests.send(pb::PipelineRequest {
                id: self.unanswered.push(callers),
                operations,
                traceparent: parent.map(|parent| parent.to_string()).unwrap_or_default(),
            });
        }
    }

    /// Ends the requests, and delivers the answers that are still due.
    async fn finish(mut self) {
        drop(self.requests);
        let end = loop {
            let answer = next_message(&mut self.answers).await;
            if let Err(error) = answer.and_then(|answer| self.unanswered.deliver(answer)) {
                break error;
            }
        };
        self.unanswered.fail(end);
    }
}

/// The callers of each message that was sent, oldest first.
#[derive(Default)]
struct Unanswered {
    messages: VecDeque<Vec<oneshot::Sender<Outcome>>>,
    oldest_id: u64,
    operations: usize,
}

impl Unanswered {
    /// Returns the id for their message.
    fn push(&mut self, callers: Vec<oneshot::Sender<Outcome>>) -> u64 {
        let id = self.oldest_id + self.messages.len() as u64;
        self.operations += callers.len();
        self.messages.push_back(callers);
        id
    }

    fn deliver(&mut self, answer: pb::PipelineResponse) -> Result<()> {
        let callers = self
            .messages
            .pop_front_if(|callers| {
                answer.id == self.oldest_id && answer.results.len() == callers.len()
            })
            .ok_or_else(Error::mismatched_answer)?;
        self.oldest_id += 1;
        self.operations -= callers.len();
        for (caller, result) in callers.into_iter().zip(answer.results) {
            let _ = caller.send(Some(Ok(result)));
        }
        Ok(())
    }

    fn fail(self, error: Error) {
        let outcome = (!refuses_message(&error)).then_some(Err(error));
        tell_all(self.messages.into_iter().flatten(), outcome);
    }
}

/// Whether the server's limits are too low for a message. It then ran neither that nor later ones.
fn refuses_message(error: &Error) -> bool {
    matches!(error.code(), Code::InvalidArgument | Code::OutOfRange)
}

fn tell_all(callers: impl Iterator<Item = oneshot::Sender<Outcome>>, outcome: Outcome) {
    for caller in callers {
        let _ = caller.send(outcome.clone());
    }
}
