//! The two streaming RPCs.

use std::{pin::pin, sync::Arc};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use hyper::body::Incoming;
use tokio::{select, sync::mpsc};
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
async fn answer_all(
    call: &Call,
    mut inbound: Inbound<pb::PipelineRequest>,
    answers: &Answers,
) -> Result<()> {
    let rpc = Rpc::new(PIPELINE, &call.engine().metrics);
    let mut interrupted = pin!(call.interrupted());
    let mut closing = pin!(call.session.closing.cancelled());
    loop {
        let mut next = select! {
            biased;
            error = &mut interrupted => return Err(error),
            () = &mut closing => return Err(Error::ShuttingDown),
            next = inbound.next() => Some(next),
        };

        let mut chunk = Chunk::new(call, &rpc);
        let mut end = None;
        while let Some(message) = next.take() {
            match message.and_then(|message| message.map(|message| chunk.add(message)).transpose())
            {
                Ok(Some(())) if chunk.is_full() || inbound.held() >= CHUNK_BYTES => {}
                Ok(Some(())) => next = inbound.next().now_or_never(),
                last => end = Some(last.map(drop)),
            }
        }

        while let Some(ready) = chunk.answers().await {
            _ = answers.send(Ok(ready)).await;
        }
        inbound.release();
        if let Some(end) = end {
            return end;
        }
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
