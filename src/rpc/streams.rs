//! The two streaming RPCs.

use std::{pin::pin, sync::Arc};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::{select, sync::mpsc, task::yield_now};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::codec;
use crate::{
    capacity::Charge,
    engine::{Call, Pipeline},
    error::{Error, Result},
    pb::{self, subscribe_response::Event},
};

/// A stream takes in this many commands before it lets Redis begin on them.
const INTAKE: usize = 1024;

type Replies<M> = BoxStream<'static, Result<M, Status>>;
type Answers = mpsc::Sender<Result<(Vec<pb::PipelineResponse>, Charge)>>;

pub fn pipeline(
    call: Arc<Call>,
    requests: Streaming<pb::PipelineRequest>,
) -> Replies<pb::PipelineResponse> {
    let (answers, answered) = mpsc::channel(1);
    tokio::spawn(async move {
        let outcome = select! {
            biased;
            outcome = answer_all(&call, requests, &answers) => outcome,
            () = answers.closed() => return,
        };
        if let Err(error) = outcome {
            _ = answers.send(Err(error)).await;
        }
    });
    let one_by_one = |(answers, charge)| {
        // The charge lasts until the last of these answers has been taken.
        stream::iter(answers).map(move |answer| {
            let _kept = &charge;
            Ok(answer)
        })
    };
    let answers = ReceiverStream::new(answered).map_err(Status::from);
    answers.map_ok(one_by_one).try_flatten().boxed()
}

/// Answers every message that it has taken in before it stops, so one with no answer was not run.
async fn answer_all(
    call: &Call,
    mut requests: Streaming<pb::PipelineRequest>,
    answers: &Answers,
) -> Result<()> {
    let mut interrupted = pin!(async {
        select! {
            biased;
            error = call.stream_interrupted() => error,
            () = call.session.closing.cancelled() => Error::Reconnect("its connection has reached `max_connection_age`"),
        }
    });
    let (mut pipeline, mut end) = (Pipeline::new(call), None);
    loop {
        if pipeline.is_empty()
            && let Some(end) = end
        {
            return end;
        }
        select! {
            biased;
            Ok(place) = answers.reserve(), if pipeline.has_answers() => {
                place.send(Ok(pipeline.answers().await));
            }
            error = &mut interrupted, if end.is_none() => end = Some(Err(error)),
            () = pipeline.advance() => {}
            first = requests.next(), if end.is_none() && pipeline.has_room() => {
                let (mut next, enough) = (Some(first), pipeline.commands() + INTAKE);
                while let Some(request) = next.take() {
                    end = match request {
                        Some(Ok(request)) => pipeline.add(request).err().map(Err),
                        Some(Err(status)) => Some(Err(call.failure().unwrap_or_else(|| codec::explain(&status, call)))),
                        None => Some(Ok(())),
                    };
                    if end.is_none() && pipeline.has_room() && pipeline.commands() < enough {
                        next = requests.next().now_or_never();
                    }
                }
                // The senders run on this thread too.
                pipeline.advance().now_or_never();
                yield_now().await;
            }
        }
    }
}

pub async fn subscribe(
    call: Arc<Call>,
    request: pb::SubscribeRequest,
) -> Result<Replies<pb::SubscribeResponse>> {
    let subscription = call.open_subscription(request).await?;
    let watched = call.clone();

    let ready = pb::SubscribeResponse {
        event: Some(Event::Ready(pb::SubscriptionReady {})),
    };
    let events = stream::unfold((call, subscription), async |(call, subscription)| {
        Some((call.hear(&subscription).await, (call, subscription)))
    });
    // Shared, because the same interruption both stops the events and says why they stopped.
    let interrupted = async move { watched.stream_interrupted().await }.shared();
    let events = stream::iter([ready])
        .chain(events)
        .take_until(interrupted.clone())
        .map(Ok);
    let end = interrupted.map(|error| Err(error.into())).into_stream();
    Ok(events.chain(end).boxed())
}
