//! The way of every call: a span, a deadline, then attempts on the shared stream or alone.

use std::time::Duration;

use futures_util::future::BoxFuture;
use opentelemetry::trace::SpanContext;
use tokio::time::{Instant, timeout_at};

use super::{
    Client, Error, ErrorReason, Result,
    convert::to_wire,
    retry::{self, Repeat},
    rpc::{Counted, IdFields, Rpc},
    trace::{CallSpan, TraceParent},
};

/// A larger request goes alone, so that it does not hold up the small ones on the shared stream.
const MAX_SHARED_SIZE: usize = 16 * 1024;

/// An id that the client made up is kept for the call's timeout and this, for a repeat on its way.
const ID_MARGIN: Duration = Duration::from_secs(1);
const LONGEST_ID_TTL: Duration = Duration::from_hours(24);

/// A request `R` that is not yet sent, and whose answer is a `T`.
///
/// Set its options, then await it or add it to a [`Batch`](super::Batch) or a
/// [`Transaction`](super::Transaction). Where a `Future` is required, call `into_future`.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<'a, R: Rpc, T> {
    client: &'a Client,
    pub(super) request: R,
    pub(super) answer: fn(R::Response) -> T,
    pub(super) timeout: Duration,
    /// Keeps the call off the shared stream.
    pub(super) alone: bool,
    pub(super) repeat: Repeat,
    /// The answer to give when Tallybox cannot be reached, instead of an error.
    pub(super) fallback: Option<fn() -> R::Response>,
    request_id: Option<fn(&mut R) -> IdFields<'_>>,
}

impl Client {
    /// A call that must not run twice.
    pub(super) fn write<R: Rpc, T>(
        &self,
        request: R,
        answer: fn(R::Response) -> T,
    ) -> Call<'_, R, T> {
        Call {
            client: self,
            request,
            answer,
            timeout: self.0.timeout,
            alone: false,
            repeat: Repeat::Harmful,
            fallback: None,
            request_id: None,
        }
    }

    /// A call that does no harm if it runs twice.
    pub(super) fn read<R: Rpc, T>(
        &self,
        request: R,
        answer: fn(R::Response) -> T,
    ) -> Call<'_, R, T> {
        Call {
            repeat: Repeat::Harmless,
            ..self.write(request, answer)
        }
    }

    /// A write that a `request_id` makes safe to retry.
    pub(super) fn count<R: Counted, T>(
        &self,
        request: R,
        answer: fn(R::Response) -> T,
    ) -> Call<'_, R, T> {
        Call {
            request_id: Some(R::request_id),
            ..self.write(request, answer)
        }
    }
}

impl<R: Counted, T> Call<'_, R, T> {
    /// Names this call, so that making it again, from any process, counts nothing and returns the
    /// first answer. Without this, the client makes up an id for its own retries.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        *self.request.request_id().0 = id.into();
        self
    }

    /// How long the server remembers the `request_id`, instead of its `request_id_retention`.
    pub fn request_id_ttl(mut self, ttl: Duration) -> Self {
        *self.request.request_id().1 = to_wire(ttl);
        self
    }
}

impl<'a, R: Rpc, T> Call<'a, R, T> {
    /// Answers with the whole protobuf response, for a field such as `replayed`.
    pub fn raw(self) -> Call<'a, R, R::Response> {
        self.answering(|response| response)
    }

    pub(super) fn answering<U>(self, answer: fn(R::Response) -> U) -> Call<'a, R, U> {
        Call {
            client: self.client,
            request: self.request,
            answer,
            timeout: self.timeout,
            alone: self.alone,
            repeat: self.repeat,
            fallback: self.fallback,
            request_id: self.request_id,
        }
    }

    /// How long this call may take, instead of the client's timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    async fn run(mut self) -> Result<T> {
        self.identify();
        let span = CallSpan::start(R::PATH);
        let deadline = retry::deadline(self.timeout);
        let result = timeout_at(deadline, self.attempts(span.context(), deadline)).await;
        let result = result.unwrap_or_else(|_| Err(Error::deadline_passed()));
        span.finish(result.as_ref().err());
        match (result, self.fallback) {
            (Err(error), Some(fallback)) if error.is_outage() => Ok(fallback()),
            (result, _) => result,
        }
        .map(self.answer)
    }

    /// Gives a counting call the id that its retries need.
    fn identify(&mut self) {
        let (Some(request_id), Repeat::Harmful) = (self.request_id, self.repeat) else {
            return;
        };
        let (id, kept_for) = request_id(&mut self.request);
        if !id.is_empty() {
            self.repeat = Repeat::Harmless;
        } else if self.client.0.retries > 0 {
            *id = format!("{:032x}", rand::random::<u128>());
            *kept_for = to_wire(self.timeout.min(LONGEST_ID_TTL) + ID_MARGIN);
            self.repeat = Repeat::HarmlessHere;
        }
    }

    // The rarer paths are boxed here and in `attempt`, which keeps the common future small.
    async fn attempts(&self, trace: &SpanContext, deadline: Instant) -> Result<R::Response> {
        let attempt = || self.attempt(trace, deadline);
        match attempt().await {
            Ok(response) => Ok(response),
            Err(error) => {
                let retries = self.client.0.retries;
                Box::pin(retry::after(error, self.repeat, retries, deadline, attempt)).await
            }
        }
    }

    async fn attempt(&self, trace: &SpanContext, deadline: Instant) -> Result<R::Response> {
        if let Some(result) = self.attempt_shared(trace).await {
            return result;
        }
        Box::pin(
            self.client
                .0
                .connection
                .unary(self.request.clone(), trace, deadline),
        )
        .await
    }

    /// `None` if the call has changed nothing, and has to go alone.
    async fn attempt_shared(&self, trace: &SpanContext) -> Option<Result<R::Response>> {
        let (pipeline, sharing) = (self.client.0.pipeline.as_ref()?, R::SHARING?);
        if self.alone || self.request.encoded_len() > MAX_SHARED_SIZE {
            return None;
        }
        let operation = (sharing.pack)(self.request.clone());
        let result = pipeline.send(operation, TraceParent::of(trace)).await?;
        match result.and_then(sharing.unpack) {
            // The operations of a message share one reply limit, which others may have used up.
            Err(error) if error.reason() == ErrorReason::ReplyTooLarge => None,
            result => Some(result),
        }
    }
}

impl<'a, R: Rpc, T: 'a> IntoFuture for Call<'a, R, T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'a, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
