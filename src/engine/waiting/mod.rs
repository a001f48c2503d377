//! Calls that wait: GetOrLease for another caller's Fill, and Acquire for a place.

mod rooms;

use std::{future::pending, pin::pin, time::Duration};

use prost::Message;
use sha2::{Digest, Sha256};
use tokio::{
    select,
    time::{Instant, sleep_until, timeout_at},
};

use self::rooms::Room;
pub use self::rooms::WaitingRooms;
use super::Call;
use crate::{
    duration::non_negative,
    error::{Error, Result},
    ops::{LeaseAttempt, Procedure, lease_signal, lock_signal},
    pb::{AcquireRequest, AcquireResponse, GetOrLeaseRequest, GetOrLeaseResponse},
    telemetry::metrics::Tally,
};

const WAIT_WITHOUT_DEADLINE: Duration = Duration::from_secs(30);
/// A wait ends a tenth of the call's time before its deadline, but no earlier than this.
const MARGIN: Duration = Duration::from_millis(250);

/// What one attempt came to.
enum Attempt<T> {
    Answered(T),
    /// Someone else has it, for at most this long unless they renew it.
    Taken(Duration),
}

/// An operation that, as a call of its own, may wait for what it asks.
pub trait MayWait: Procedure {
    fn run_or_wait(self, call: &Call) -> impl Future<Output = Result<Self::Response>> + Send;
}

impl MayWait for GetOrLeaseRequest {
    fn run_or_wait(self, call: &Call) -> impl Future<Output = Result<GetOrLeaseResponse>> + Send {
        call.hit_or_lease(self)
    }
}

impl MayWait for AcquireRequest {
    fn run_or_wait(self, call: &Call) -> impl Future<Output = Result<AcquireResponse>> + Send {
        call.take_place(self)
    }
}

impl Call {
    async fn hit_or_lease(&self, request: GetOrLeaseRequest) -> Result<GetOrLeaseResponse> {
        let response = match self.look_up(&request).await? {
            Attempt::Answered(response) => response,
            // Boxed, because most calls are hits and need none of this.
            Attempt::Taken(_) => Box::pin(self.wait_for_fill(&request))
                .await?
                .unwrap_or_default(),
        };
        let mut tally = Tally::default();
        tally.lookup(response.found);
        self.count(tally);
        Ok(response)
    }

    async fn take_place(&self, request: AcquireRequest) -> Result<AcquireResponse> {
        let response = self.run(request.clone()).await?;
        if response.acquired || request.fence != 0 || request.wait.is_none() {
            return Ok(response);
        }
        Box::pin(self.wait_for_place(&request, response)).await
    }

    async fn look_up(&self, request: &GetOrLeaseRequest) -> Result<Attempt<GetOrLeaseResponse>> {
        let attempt = LeaseAttempt(request.clone());
        let (response, busy_for) = self.run_with(attempt, &mut Tally::default()).await?;
        Ok(
            match response.found || !response.lease.is_empty() || response.failure.is_some() {
                true => Attempt::Answered(response),
                false => Attempt::Taken(busy_for),
            },
        )
    }

    async fn wait_for_fill(
        &self,
        request: &GetOrLeaseRequest,
    ) -> Result<Option<GetOrLeaseResponse>> {
        let arrived = Instant::now();
        let Some(until) = self.end_of_wait(request.wait, arrived)? else {
            return Ok(None);
        };
        // Those in one room can take each other's answer.
        let question = GetOrLeaseRequest {
            tags: request.tags.clone(),
            as_text: request.as_text,
            refresh_before: request.refresh_before,
            ..Default::default()
        };
        let mut name = lease_signal(
            &self.namespace().key(&request.key),
            request.field.as_deref(),
        );
        name.extend(Sha256::digest(question.encode_to_vec()));
        let seat = self.take_seat(name)?;
        let room = seat.room();

        let mut news = room.news.subscribe();
        let overhear = async {
            // A lookup that began before this call did may have read a value deleted since.
            let news =
                news.wait_for(|news| news.as_ref().is_some_and(|(began, _)| *began >= arrived));
            let outcome = news
                .await
                .ok()
                .and_then(|news| Some(news.as_ref()?.1.clone()));
            self.take_copy(outcome.unwrap_or(Err(Error::ShuttingDown))?)
        };
        let look_up = || async {
            let began = Instant::now();
            let outcome = self.look_up(request).await;
            let shared = match &outcome {
                Ok(Attempt::Answered(answer)) if answer.found || answer.failure.is_some() => {
                    Some(Ok(GetOrLeaseResponse {
                        lease: String::new(),
                        ..answer.clone()
                    }))
                }
                // This caller's own limits are not the others'.
                Ok(_) | Err(Error::Overloaded(_) | Error::Backlogged | Error::DeadlineExceeded) => {
                    None
                }
                Err(error) => Some(Err(error.clone())),
            };
            if let Some(shared) = shared {
                room.news.send_replace(Some((began, shared)));
            }
            outcome
        };
        self.wait_in(room, until, overhear, look_up).await
    }

    async fn wait_for_place(
        &self,
        request: &AcquireRequest,
        refusal: AcquireResponse,
    ) -> Result<AcquireResponse> {
        let Some(until) = self.end_of_wait(request.wait, Instant::now())? else {
            return Ok(refusal);
        };
        // A caller with a higher limit does not queue behind one with a lower.
        let mut name = lock_signal(&self.namespace().key(&request.key));
        name.extend(request.limit.unwrap_or(1).to_le_bytes());
        let seat = self.take_seat(name)?;
        let acquire = || async {
            let response = self.run(request.clone()).await?;
            Ok(match response.retry_after {
                Some(left) => Attempt::Taken(non_negative("retry_after", left)?),
                None => Attempt::Answered(response),
            })
        };
        match self.wait_in(seat.room(), until, pending(), acquire).await? {
            Some(response) => Ok(response),
            // Its turn may never have come, and what it was told at first is out of date.
            None => self.run(request.clone()).await,
        }
    }

    /// Waits for the turn, unless it can `overhear` another's answer first, and then makes attempts
    /// until one is answered. `None` once the time is up.
    async fn wait_in<T, F: Future<Output = Result<Attempt<T>>>>(
        &self,
        room: &Room,
        until: Instant,
        overhear: impl Future<Output = Result<T>>,
        attempt: impl Fn() -> F,
    ) -> Result<Option<T>> {
        let mut over = pin!(async {
            select! {
                () = sleep_until(until) => Ok(None),
                error = self.interrupted() => Err(error),
            }
        });
        let _turn = select! {
            biased;
            answer = overhear => return answer.map(Some),
            outcome = &mut over => return outcome,
            turn = room.turn.lock() => turn,
        };
        // The first attempt is at once, as the bell may have rung before this call had the turn.
        loop {
            // Outside any select, so that a lease or a place that it wins is used.
            let runs_out = match attempt().await? {
                Attempt::Answered(answer) => return Ok(Some(answer)),
                Attempt::Taken(left) => Instant::now() + left + Duration::from_millis(1),
            };
            let next_poll = self.engine().waiting.next_poll().min(runs_out);
            select! {
                biased;
                outcome = &mut over => return outcome,
                _ = timeout_at(next_poll, room.bell.notified()) => {}
            }
        }
    }

    /// Each waiter's reply is encoded separately, so each counts toward the bytes in flight.
    fn take_copy(&self, answer: GetOrLeaseResponse) -> Result<GetOrLeaseResponse> {
        let charge = self.account().charge();
        charge.try_add(answer.encoded_len()).map(|()| answer)
    }

    /// `None` if there is no time to wait.
    fn end_of_wait(
        &self,
        asked: Option<prost_types::Duration>,
        now: Instant,
    ) -> Result<Option<Instant>> {
        let asked = asked.map(|wait| non_negative("wait", wait)).transpose()?;
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(now));
        let allowed = left.map(|left| left - (left / 10).min(MARGIN));
        let wait = [asked, allowed]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(WAIT_WITHOUT_DEADLINE);
        Ok((!wait.is_zero()).then(|| now + wait))
    }
}
