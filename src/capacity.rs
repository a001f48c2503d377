//! What the server holds on behalf of its callers, counted so that it stays bounded.
//!
//! No connection may hold more than it leaves free. So one alone gets half of a cap, and however
//! many are greedy, each stops while there is still as much room for the next.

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

/// What is counted.
#[derive(Clone, Copy)]
enum Kind {
    Calls,
    /// Health calls need no credential, so they must not use up the room for other calls.
    Probes,
    Bytes,
}

#[derive(Default)]
struct Usage([AtomicUsize; 3]);

impl Usage {
    fn of(&self, kind: Kind) -> usize {
        self.0[kind as usize].load(Relaxed)
    }
}

/// The server's totals.
pub struct Capacity {
    used: Usage,
    max_calls: usize,
    max_bytes: usize,
}

impl Capacity {
    pub fn new(limits: &Limits) -> Self {
        Self {
            used: Usage::default(),
            max_calls: limits.max_calls,
            max_bytes: limits.max_bytes_in_flight,
        }
    }

    pub fn calls(&self) -> usize {
        self.used.of(Kind::Calls)
    }

    pub fn bytes(&self) -> usize {
        self.used.of(Kind::Bytes)
    }
}

/// One connection's share of the capacity.
pub struct Account {
    capacity: Arc<Capacity>,
    used: Usage,
    reply_guess: AtomicUsize,
    transfers_begun: AtomicUsize,
    transfers_ended: AtomicUsize,
}

impl Account {
    pub fn open(capacity: Arc<Capacity>) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            used: Usage::default(),
            reply_guess: AtomicUsize::new(0),
            transfers_begun: AtomicUsize::new(0),
            transfers_ended: AtomicUsize::new(0),
        })
    }

    pub fn admit(self: &Arc<Self>) -> Result<Admission> {
        self.admit_as(Kind::Calls, self.has_place(Kind::Calls))
    }

    /// A connection's first health call is always admitted, or load would get the server restarted.
    pub fn admit_probe(self: &Arc<Self>) -> Result<Admission> {
        let is_first = self.used.of(Kind::Probes) == 0;
        self.admit_as(Kind::Probes, is_first || self.has_place(Kind::Probes))
    }

    fn has_place(&self, kind: Kind) -> bool {
        self.used.of(kind) + self.capacity.used.of(kind) < self.capacity.max_calls
    }

    fn admit_as(self: &Arc<Self>, kind: Kind, has_place: bool) -> Result<Admission> {
        if !has_place {
            return Err(Error::Overloaded("max_calls"));
        }
        self.take(kind, 1);
        Ok(Admission {
            account: self.clone(),
            kind,
        })
    }

    fn take(&self, kind: Kind, amount: usize) {
        for usage in [&self.used, &self.capacity.used] {
            usage.0[kind as usize].fetch_add(amount, Relaxed);
        }
    }

    fn give_back(&self, kind: Kind, amount: usize) {
        for usage in [&self.used, &self.capacity.used] {
            usage.0[kind as usize].fetch_sub(amount, Relaxed);
        }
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
        bytes <= UNCOUNTED || self.can_count(bytes)
    }

    fn can_count(&self, more: usize) -> bool {
        let (own, all) = (self.used.of(Kind::Bytes), self.capacity.bytes());
        (own + more) + (all + more) <= self.capacity.max_bytes
    }

    /// A size that this connection's next read will probably not pass.
    pub fn reply_guess(&self) -> usize {
        self.reply_guess.load(Relaxed)
    }

    /// Raises the guess at once and lowers it slowly, because a low guess costs further trips.
    pub fn saw_reply(&self, bytes: usize) {
        let guess = self.reply_guess();
        let guess = (guess - guess / 512).max(bytes + bytes / 4);
        self.reply_guess.store(guess, Relaxed);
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
pub struct Admission {
    account: Arc<Account>,
    kind: Kind,
}

impl Admission {
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.account.give_back(self.kind, 1);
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
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    pub fn try_add(&mut self, bytes: usize) -> Result<()> {
        let more = counted(self.bytes + bytes) - counted(self.bytes);
        if more > 0 && !self.account.can_count(more) {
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
            self.account.take(Kind::Bytes, more);
        }
    }

    /// Moves some of the bytes to a charge of their own.
    pub fn split_off(&mut self, bytes: usize) -> Charge {
        let kept = self.bytes - bytes;
        self.clear();
        self.add(kept);
        let mut other = self.account.charge();
        other.add(bytes);
        other
    }

    pub fn clear(&mut self) {
        let held = counted(std::mem::take(&mut self.bytes));
        if held > 0 {
            self.account.give_back(Kind::Bytes, held);
        }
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
