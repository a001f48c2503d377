//! What the server holds on behalf of its callers, counted so that it stays bounded.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    config::Limits,
    error::{Error, Result},
};

/// Payloads up to this size are not counted: `max_calls` bounds them. So small calls are still
/// served while large ones are being refused.
const UNCOUNTED: usize = 4 * 1024;

/// The least that a read is expected to return.
const SMALLEST_GUESS: usize = 4 * 1024;

/// The server's totals.
pub struct Capacity {
    calls: Meter,
    bytes: Meter,
}

impl Capacity {
    pub fn new(limits: &Limits) -> Self {
        Self {
            calls: Meter::new(limits.max_calls),
            bytes: Meter::new(limits.max_bytes_in_flight),
        }
    }

    pub fn calls(&self) -> usize {
        self.calls.used.load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.used.load(Relaxed)
    }
}

struct Meter {
    used: AtomicUsize,
    cap: usize,
}

impl Meter {
    fn new(cap: usize) -> Self {
        Self {
            used: AtomicUsize::new(0),
            cap,
        }
    }

    fn has_room(&self, amount: usize) -> bool {
        self.used.load(Relaxed) + amount <= self.cap
    }
}

/// One connection's share of the capacity.
pub struct Account {
    capacity: Arc<Capacity>,
    bytes: Meter,
    reply_guess: AtomicUsize,
    transfers_begun: AtomicUsize,
    transfers_ended: AtomicUsize,
}

impl Account {
    pub fn open(capacity: Arc<Capacity>) -> Arc<Self> {
        Arc::new(Self {
            // Half, so that a peer that never reads cannot starve the others.
            bytes: Meter::new(capacity.bytes.cap / 2),
            capacity,
            reply_guess: AtomicUsize::new(SMALLEST_GUESS),
            transfers_begun: AtomicUsize::new(0),
            transfers_ended: AtomicUsize::new(0),
        })
    }

    pub fn admit(self: &Arc<Self>) -> Result<Admission> {
        let calls = &self.capacity.calls;
        let admission = Admission(self.clone());
        if calls.used.fetch_add(1, Relaxed) >= calls.cap {
            return Err(Error::Overloaded("max_calls"));
        }
        Ok(admission)
    }

    /// Of the whole server.
    pub fn calls_in_flight(&self) -> usize {
        self.capacity.calls()
    }

    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge {
            account: self.clone(),
            bytes: 0,
        }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= UNCOUNTED || (self.bytes.has_room(bytes) && self.capacity.bytes.has_room(bytes))
    }

    /// A size that this connection's next read will probably not pass.
    pub fn reply_guess(&self) -> usize {
        self.reply_guess.load(Relaxed)
    }

    /// Raises the guess at once and lowers it slowly, because a low guess costs further trips.
    pub fn saw_reply(&self, bytes: usize) {
        let guess = self.reply_guess();
        self.reply_guess.store(
            (guess - guess / 512)
                .max(bytes + bytes / 4)
                .max(SMALLEST_GUESS),
            Relaxed,
        );
    }

    /// Marks a wait for the peer to finish sending a request or to take a reply.
    pub fn transfer(self: &Arc<Self>) -> Transfer {
        self.transfers_begun.fetch_add(1, Relaxed);
        Transfer(self.clone())
    }

    /// If the peer is being waited for, a number that changes whenever it makes progress.
    pub fn awaited(&self) -> Option<usize> {
        let ended = self.transfers_ended.load(Relaxed);
        (self.transfers_begun.load(Relaxed) != ended).then_some(ended)
    }
}

/// One call's place among the calls in flight.
pub struct Admission(Arc<Account>);

impl Admission {
    pub fn account(&self) -> &Arc<Account> {
        &self.0
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.capacity.calls.used.fetch_sub(1, Relaxed);
    }
}

pub struct Transfer(Arc<Account>);

impl Drop for Transfer {
    fn drop(&mut self) {
        self.0.transfers_ended.fetch_add(1, Relaxed);
    }
}

/// Bytes held in memory, counted until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn try_add(&mut self, bytes: usize) -> Result<()> {
        let more = counted(self.bytes + bytes) - counted(self.bytes);
        if more > 0
            && !(self.account.bytes.has_room(more) && self.account.capacity.bytes.has_room(more))
        {
            return Err(Error::Overloaded("max_bytes_in_flight"));
        }
        self.add(bytes);
        Ok(())
    }

    /// For bytes that it is too late to refuse.
    pub fn add(&mut self, bytes: usize) {
        let more = counted(self.bytes + bytes) - counted(self.bytes);
        self.bytes += bytes;
        if more > 0 {
            self.meters()
                .for_each(|meter| _ = meter.used.fetch_add(more, Relaxed));
        }
    }

    pub fn clear(&mut self) {
        let held = counted(std::mem::take(&mut self.bytes));
        if held > 0 {
            self.meters()
                .for_each(|meter| _ = meter.used.fetch_sub(held, Relaxed));
        }
    }

    fn meters(&self) -> impl Iterator<Item = &Meter> {
        [&self.account.bytes, &self.account.capacity.bytes].into_iter()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.clear();
    }
}

fn counted(bytes: usize) -> usize {
    bytes.saturating_sub(UNCOUNTED)
}
