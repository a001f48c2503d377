//! The connections that have shown no credential. On a full server they give way to new ones, so
//! that nobody can keep the clients out by merely holding connections open.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::engine::Session;

/// Oldest first. Some may have shown a credential or closed since.
#[derive(Default)]
pub struct Strangers(Mutex<VecDeque<Weak<Visit>>>);

/// One connection, for as long as it is open.
#[derive(Default)]
pub struct Visit {
    /// Absent during the TLS handshake.
    pub session: OnceLock<Arc<Session>>,
    pub evicted: Notify,
}

impl Strangers {
    pub fn arrive(&self) -> Arc<Visit> {
        let (visit, mut visits) = (Arc::<Visit>::default(), self.0.lock());
        if visits.len() == visits.capacity() {
            visits.retain(|visit| stranger(visit).is_some());
            let left = visits.len();
            visits.reserve(left);
        }
        visits.push_back(Arc::downgrade(&visit));
        visit
    }

    /// Closes the oldest, if there is any.
    pub fn evict_one(&self) -> bool {
        let mut visits = self.0.lock();
        let oldest = std::iter::from_fn(|| visits.pop_front()).find_map(|it| stranger(&it));
        oldest.map(|visit| visit.evicted.notify_one()).is_some()
    }
}

fn stranger(visit: &Weak<Visit>) -> Option<Arc<Visit>> {
    let is_known = |visit: &Visit| {
        visit
            .session
            .get()
            .is_some_and(|it| it.has_shown_credential())
    };
    visit.upgrade().filter(|visit| !is_known(visit))
}
