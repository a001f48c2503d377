//! Where calls wait, and what wakes them.
//!
//! A script that ends an awaited lease, or frees a place, publishes that on its namespace's channel.
//! A message can be lost, though, and none tells of a Del or of another program's write. So each
//! room also polls, and the more rooms there are, the more seldom.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::{
    select,
    sync::{Notify, watch},
    time::{Instant, MissedTickBehavior, interval_at, sleep},
};

use crate::{
    capacity::{Permit, Resource},
    engine::{Call, Engine},
    error::Result,
    namespace::{Helper, Namespace},
    pb::GetOrLeaseResponse,
};

/// The pause between a room's polls when there are few rooms. Polls that are due within the same
/// such span go together, and so share a round trip.
const TICK: Duration = Duration::from_millis(20);
/// With many, it grows by this for each, which holds a replica to 1,000 polls a second.
const PAUSE_PER_ROOM: Duration = Duration::from_millis(1);
/// How often a namespace's channel is given up, if nobody is waiting.
const LINGER: Duration = Duration::from_secs(15);
const RESUBSCRIBE_PAUSE: Duration = Duration::from_secs(1);

pub struct WaitingRooms {
    hall: Mutex<Hall>,
    opened: Instant,
}

#[derive(Default)]
struct Hall {
    /// By their signal, followed by whatever else their occupants have in common.
    rooms: BTreeMap<Vec<u8>, Arc<Room>>,
    /// The namespaces that have a task listening for their signals.
    heard: HashSet<Namespace>,
}

/// The calls that wait for the same thing.
#[derive(Default)]
pub struct Room {
    /// Only its holder asks Redis. It passes on in the order of arrival.
    pub turn: tokio::sync::Mutex<()>,
    pub bell: Notify,
    /// What a lookup found for everyone, and when it began.
    pub news: watch::Sender<Option<(Instant, Result<GetOrLeaseResponse>)>>,
}

/// A place in a room, which goes when its last occupant does.
pub struct Seat<'a> {
    rooms: &'a WaitingRooms,
    name: Vec<u8>,
    room: Option<Arc<Room>>,
    _permit: Permit,
}

impl Default for WaitingRooms {
    fn default() -> Self {
        Self {
            hall: Mutex::default(),
            opened: Instant::now(),
        }
    }
}

impl WaitingRooms {
    /// When a room that has just polled is to poll again, unless its bell rings.
    pub fn next_poll(&self) -> Instant {
        let rooms = self.hall.lock().rooms.len() as u32;
        // Spread out, lest the rooms that filled together poll together for ever.
        let pause = (PAUSE_PER_ROOM * rooms).mul_f64(rand::random_range(0.5..1.5));
        let ticks = (self.opened.elapsed() + pause).as_nanos() / TICK.as_nanos() + 1;
        self.opened + Duration::from_nanos((ticks * TICK.as_nanos()) as u64)
    }

    /// Wakes the rooms whose names start with `signal`.
    fn ring(&self, signal: &[u8]) {
        self.hall
            .lock()
            .starting_with(signal)
            .for_each(|room| room.bell.notify_one());
    }

    /// Whether a namespace has no waiter left. If so, its next one starts a new listener.
    fn deserted(&self, namespace: &Namespace, start: &[u8]) -> bool {
        let mut hall = self.hall.lock();
        let is_empty = hall.starting_with(start).next().is_none();
        is_empty && hall.heard.remove(namespace)
    }
}

impl Hall {
    fn starting_with(&self, start: &[u8]) -> impl Iterator<Item = &Arc<Room>> {
        let from_there = self.rooms.range(start.to_vec()..);
        from_there.map_while(move |(name, room)| name.starts_with(start).then_some(room))
    }
}

impl Call {
    pub(super) fn take_seat(&self, name: Vec<u8>) -> Result<Seat<'_>> {
        let (engine, namespace) = (&self.session.engine, self.namespace());
        let (rooms, permit) = (&engine.waiting, self.account().admit(Resource::Waiters)?);
        let mut hall = rooms.hall.lock();
        if !hall.heard.contains(namespace) {
            hall.heard.insert(namespace.clone());
            tokio::spawn(engine.clone().hear_signals(namespace.clone()));
        }
        Ok(Seat {
            rooms,
            room: Some(hall.rooms.entry(name.clone()).or_default().clone()),
            name,
            _permit: permit,
        })
    }
}

impl Engine {
    async fn hear_signals(self: Arc<Self>, namespace: Namespace) {
        let everything = namespace.key("").into_bytes();
        let channel = namespace.helper(Helper::WakeUps, b"").into_bytes();
        let listen = async {
            let signals = loop {
                match self
                    .subscriptions
                    .listen(self.config.group_number(&namespace), channel.clone())
                    .await
                {
                    Ok(signals) => break signals,
                    Err(_) => sleep(RESUBSCRIBE_PAUSE).await,
                }
            };
            // Before the first signal, as after a gap, any may have been missed.
            let mut signal = None::<Bytes>;
            loop {
                self.waiting.ring(signal.as_ref().unwrap_or(&everything));
                signal = signals
                    .next()
                    .await
                    .filter(|signal| signal.starts_with(&everything));
            }
        };
        let deserted = async {
            let mut looks = interval_at(Instant::now() + LINGER, LINGER);
            looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                looks.tick().await;
                if self.waiting.deserted(&namespace, &everything) {
                    break;
                }
            }
        };
        select! {
            () = listen => {}
            () = deserted => {}
            () = self.stopping.cancelled() => {}
        }
    }
}

impl Seat<'_> {
    pub fn room(&self) -> &Room {
        self.room
            .as_ref()
            .expect("only dropping a seat takes its room")
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut hall = self.rooms.hall.lock();
        // Under the lock, the only references are the map's and the seats'.
        if self
            .room
            .take()
            .is_some_and(|room| Arc::strong_count(&room) == 2)
        {
            hall.rooms.remove(&self.name);
        }
    }
}
