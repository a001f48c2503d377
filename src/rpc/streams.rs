//! The two streaming RPCs.

use std::{future::pending, mem, pin::pin, sync::Arc};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use hyper::body::Incoming;
use tokio::{select, sync::mpsc, task::yield_now};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    inbound::Inbound,
    outbound::{self, Response},
};
use crate::{
    capacity::Charge,
    engine::{Call, Chunk, Rpc},
    error::{Error, Result},
    pb::{self, subscribe_response::Event},
};

pub const PIPELINE: &str = "tallybox.v1.CacheService/Pipeline";

/// A chunk takes no further message once it holds this many bytes of them.
const CHUNK_BYTES: usize = 4 << 20;

type Messages = Inbound<pb::PipelineRequest>;
type Answers = mpsc::Sender<Result<(Vec<pb::PipelineResponse>, Charge)>>;

pub async fn pipeline(call: Call, body: Incoming) -> Result<Response> {
    let (inbound, account) = (Inbound::new(&call, body), call.session.account.clone());
    let (answers, answered) = mpsc::channel(1);
    tokio::spawn(async move {
        let outcome = select! {
            biased;
            outcome = answer_all(&call, inbound, &answers) => outcome,
            () = answers.closed() => return,
        };
        if let Err(error) = outcome {
            _ = answers.send(Err(error)).await;
        }
    });
    let one_by_one = ReceiverStream::new(answered)
        .map_ok(|(answers, charge)| {
            // The charge lasts until the last of these answers has been taken.
            stream::iter(answers).map(move |answer| {
                let _kept = &charge;
                Ok(answer)
            })
        })
        .try_flatten();
    Ok(outbound::replies(one_by_one, account))
}

/// Stops only between chunks, so a message that got no answer was not run.
async fn answer_all(call: &Call, mut inbound: Messages, answers: &Answers) -> Result<()> {
    let rpc = Rpc::new(PIPELINE, &call.engine().metrics);
    let mut interrupted = pin!(call.interrupted());
    let mut closing = pin!(call.session.closing.cancelled());
    let mut next = Intake::new(call, &rpc);
    loop {
        select! {
            biased;
            error = &mut interrupted => return Err(error),
            () = &mut closing => return Err(Error::ShuttingDown),
            () = next.wait_for_first(&mut inbound) => {}
        }
        next.fill(&mut inbound).now_or_never();

        let mut current = mem::replace(&mut next, Intake::new(call, &rpc));
        let run = async {
            while let Some(ready) = current.chunk.answers().await {
                _ = answers.send(Ok(ready)).await;
            }
        };
        // Once this chunk is on its way, the next is read and planned while Redis works.
        let read_ahead = async {
            yield_now().await;
            next.fill(&mut inbound).await;
            pending().await
        };
        select! {
            biased;
            () = run => {}
            () = read_ahead, if current.end.is_none() => {}
        }
        inbound.release(current.bytes);
        if let Some(end) = current.end {
            return end;
        }
    }
}

/// A chunk, as its messages come in.
struct Intake<'a> {
    chunk: Chunk<'a>,
    bytes: usize,
    /// How the stream ends after this chunk, if it does.
    end: Option<Result<()>>,
}

impl<'a> Intake<'a> {
    fn new(call: &'a Call, rpc: &'a Rpc) -> Self {
        Self {
            chunk: Chunk::new(call, rpc),
            bytes: 0,
            end: None,
        }
    }

    async fn wait_for_first(&mut self, inbound: &mut Messages) {
        if self.bytes == 0 && self.end.is_none() {
            self.take_one(inbound).await;
        }
    }

    /// Cancel safe.
    async fn fill(&mut self, inbound: &mut Messages) {
        while self.end.is_none() && !self.chunk.is_full() && self.bytes < CHUNK_BYTES {
            self.take_one(inbound).await;
        }
    }

    async fn take_one(&mut self, inbound: &mut Messages) {
        self.end = match inbound.next().await {
            Ok(Some((size, message))) => {
                self.bytes += size;
                self.chunk.add(message).err().map(Err)
            }
            last => Some(last.map(drop)),
        };
    }
}

pub async fn subscribe(call: Call, body: Incoming) -> Result<Response> {
    let request = super::receive(&call, &mut Inbound::new(&call, body)).await?;
    let subscription = call.subscribe(request).await?;
    let account = call.session.account.clone();
    let call = Arc::new(call);
    let watched = call.clone();

    let ready = pb::SubscribeResponse {
        event: Some(Event::Ready(pb::SubscriptionReady {})),
    };
    let events = stream::unfold((call, subscription), async |(call, subscription)| {
        Some((call.hear(&subscription).await, (call, subscription)))
    });
    // Shared, because the same interruption both stops the events and says why they stopped.
    let interrupted = async move { watched.interrupted().await }.shared();
    let events = stream::iter([ready])
        .chain(events)
        .take_until(interrupted.clone())
        .map(Ok);
    Ok(outbound::replies(
        events.chain(interrupted.map(Err).into_stream()),
        account,
    ))
}
