//! GetOrLease calls that wait for another caller's Fill.
//!
//! The callers waiting for one entry share a room, and only the one whose turn it is polls Redis.
//! Polling, unlike a published wake-up, cannot be missed, and also notices a plain Set, a deleted
//! lease and one that ran out.

use std::{pin::pin, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    select,
    sync::{Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep_until},
};

use super::Call;
use crate::{
    config::Limits,
    error::{Error, Result},
    namespace::Key,
    ops::{Op, non_negative},
    pb::{GetOrLeaseRequest, GetOrLeaseResponse},
    telemetry::metrics::Tally,
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const WAIT_WITHOUT_DEADLINE: Duration = Duration::from_secs(30);
/// A wait ends a tenth of the call's time before its deadline, but no earlier than this.
const MARGIN: Duration = Duration::from_millis(250);

type Entry = (Key, Option<String>);

pub struct WaitingRooms {
    rooms: Mutex<HashMap<Entry, Arc<Room>>>,
    seats: Semaphore,
    capacity: usize,
}

struct Room {
    turn: tokio::sync::Mutex<Schedule>,
    /// What a poll found for everyone, and when that poll began.
    news: watch::Sender<Option<(Instant, Result<GetOrLeaseResponse>)>>,
}

struct Schedule {
    next_poll: Instant,
    pause: Duration,
}

/// A place in a room, which goes when its last occupant does.
struct Seat<'a> {
    rooms: &'a WaitingRooms,
    entry: Entry,
    room: Option<Arc<Room>>,
    _permit: SemaphorePermit<'a>,
}

impl WaitingRooms {
    pub fn new(limits: &Limits) -> Self {
        Self {
            rooms: Mutex::default(),
            seats: Semaphore::new(limits.max_waiters),
            capacity: limits.max_waiters,
        }
    }

    pub fn count(&self) -> usize {
        self.capacity - self.seats.available_permits()
    }

    fn enter(&self, entry: Entry) -> Result<Seat<'_>> {
        let permit = self
            .seats
            .try_acquire()
            .map_err(|_| Error::Overloaded("max_waiters"))?;
        let new_room = || {
            let schedule = Schedule {
                next_poll: Instant::now() + FIRST_PAUSE,
                pause: FIRST_PAUSE,
            };
            Arc::new(Room {
                turn: schedule.into(),
                news: watch::Sender::new(None),
            })
        };
        let room = self
            .rooms
            .lock()
            .entry(entry.clone())
            .or_insert_with(new_room)
            .clone();
        Ok(Seat {
            rooms: self,
            entry,
            room: Some(room),
            _permit: permit,
        })
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut rooms = self.rooms.rooms.lock();
        // Under the lock, the only references are the map's and the seats'.
        if self
            .room
            .take()
            .is_some_and(|room| Arc::strong_count(&room) == 2)
        {
            rooms.remove(&self.entry);
        }
    }
}

impl Call {
    pub async fn get_or_lease(&self, request: GetOrLeaseRequest) -> Result<GetOrLeaseResponse> {
        let mut tally = Tally::default();
        let mut response = self.attempt(&request).await?;
        if is_neither(&response) {
            // Boxed, because most calls are hits and need none of this.
            response = Box::pin(self.wait(&request)).await?;
        }
        GetOrLeaseRequest::tally(&response, &mut tally);
        self.engine().metrics.count(tally);
        Ok(response)
    }

    async fn attempt(&self, request: &GetOrLeaseRequest) -> Result<GetOrLeaseResponse> {
        self.run_with(request.clone(), &mut Tally::default()).await
    }

    async fn wait(&self, request: &GetOrLeaseRequest) -> Result<GetOrLeaseResponse> {
        let arrived = Instant::now();
        let until = self.end_of_wait(request, arrived)?;
        if until <= arrived {
            return Ok(GetOrLeaseResponse::default());
        }
        let seat = self
            .engine()
            .waiting
            .enter((self.namespace.key(&request.key), request.field.clone()))?;
        let Some(room) = &seat.room else {
            return Ok(GetOrLeaseResponse::default());
        };
        let mut news = room.news.subscribe();
        let (mut interrupted, mut out_of_time) =
            (pin!(self.interrupted()), pin!(sleep_until(until)));

        let mut turn = None;
        loop {
            // Whoever has the turn keeps it, rather than wake the next in line for each poll.
            let poll_due = async {
                let schedule = match &mut turn {
                    Some(schedule) => schedule,
                    none => none.insert(room.turn.lock().await),
                };
                sleep_until(schedule.next_poll).await;
                schedule.pause = (schedule.pause * 2).min(LONGEST_PAUSE);
                schedule.next_poll = Instant::now() + schedule.pause;
            };
            // A poll that began before this call did may have read a value deleted since.
            let heard = async {
                let news = news
                    .wait_for(|news| news.as_ref().is_some_and(|(began, _)| *began >= arrived))
                    .await;
                news.ok().and_then(|news| news.clone())
            };
            select! {
                biased;
                Some((_, outcome)) = heard => return self.take_copy(outcome?),
                () = &mut out_of_time => return Ok(GetOrLeaseResponse::default()),
                error = &mut interrupted => return Err(error),
                () = poll_due => {}
            }

            // Outside the select, so that a lease that it wins is used.
            let began = Instant::now();
            let outcome = self.attempt(request).await;
            match &outcome {
                Ok(response) if is_neither(response) => continue,
                Ok(response) if !response.found => {}
                // This caller's own limits are not the others'.
                Err(Error::Overloaded(_)) => {}
                shared => {
                    let without_lease = shared.clone().map(|hit| GetOrLeaseResponse {
                        lease: String::new(),
                        ..hit
                    });
                    room.news.send_replace(Some((began, without_lease)));
                }
            }
            return outcome;
        }
    }

    /// Each waiter's reply is encoded separately, so each counts toward the bytes in flight.
    fn take_copy(&self, hit: GetOrLeaseResponse) -> Result<GetOrLeaseResponse> {
        self.session
            .account
            .charge()
            .try_add(hit.value.len())
            .map(|()| hit)
    }

    fn end_of_wait(&self, request: &GetOrLeaseRequest, now: Instant) -> Result<Instant> {
        let asked = request
            .wait
            .map(|wait| non_negative("wait", wait))
            .transpose()?;
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(now));
        let allowed = left.map(|left| left - (left / 10).min(MARGIN));
        Ok(now
            + [asked, allowed]
                .into_iter()
                .flatten()
                .min()
                .unwrap_or(WAIT_WITHOUT_DEADLINE))
    }
}

/// Neither a hit nor a lease: someone else is loading.
fn is_neither(response: &GetOrLeaseResponse) -> bool {
    !response.found && response.lease.is_empty()
}
