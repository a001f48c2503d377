//! What the server holds on behalf of its callers, counted so that it stays bounded.
//!
//! Whoever holds a lot must leave room for the others. One connection can use at most half of what
//! the other connections are not using, and one client eight ninths of what the other clients are
//! not using. So the largest user is refused first, however many connections it has.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    config::Limits,
    error::{Error, Result},
};

/// A call's first bytes are not counted, so small calls are still served while large ones are
/// being refused.
pub const UNCOUNTED: usize = 4 * 1024;
/// With more calls than this in flight, a new one counts in full, and for its task and stream too.
const CROWD: usize = 4096;
const CALL_UPKEEP: usize = 8 * 1024;

/// A client leaves one free for every this many that it holds.
const HELD_PER_FREE: usize = 8;

/// What is counted.
#[derive(Clone, Copy)]
pub enum Resource {
    Calls,
    /// Health calls need no credential, so they must not use up the room for other calls.
    Probes,
    Bytes,
    Waiters,
    Subscribers,
}

/// How much of each resource the server, a client or a connection holds.
#[derive(Default)]
pub struct Usage([AtomicUsize; 5]);

impl Usage {
    pub fn of(&self, resource: Resource) -> usize {
        self.0[resource as usize].load(Relaxed)
    }
}

/// The server's caps and totals.
pub struct Capacity {
    pub used: Usage,
    limits: Limits,
}

impl Capacity {
    pub fn new(limits: &Limits) -> Self {
        Self {
            used: Usage::default(),
            limits: limits.clone(),
        }
    }

    pub fn is_short_of_bytes(&self) -> bool {
        self.used.of(Resource::Bytes) > self.limits.max_bytes_in_flight / 3
    }

    /// A resource's cap, and the name of its setting.
    fn cap(&self, resource: Resource) -> (usize, &'static str) {
        match resource {
            Resource::Calls | Resource::Probes => (self.limits.max_calls, "max_calls"),
            Resource::Bytes => (self.limits.max_bytes_in_flight, "max_bytes_in_flight"),
            Resource::Waiters => (self.limits.max_waiters, "max_waiters"),
            Resource::Subscribers => (self.limits.max_subscribers, "max_subscribers"),
        }
    }
}

/// What one client does on one connection is counted here.
pub struct Account {
    capacity: Arc<Capacity>,
    connection: Arc<Usage>,
    client: Arc<Usage>,
}

impl Account {
    pub fn open(capacity: Arc<Capacity>, connection: Arc<Usage>, client: Arc<Usage>) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            connection,
            client,
        })
    }

    /// The same number for all of one client's accounts, and for no other client's.
    pub fn client_id(&self) -> usize {
        Arc::as_ptr(&self.client).addr()
    }

    /// Takes one place among the calls, probes, waiters or subscribers.
    pub fn admit(self: &Arc<Self>, resource: Resource) -> Result<Permit> {
        self.check_room(resource, 1)?;
        self.take(resource, 1);
        Ok(Permit {
            account: self.clone(),
            resource,
        })
    }

    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge {
            account: self.clone(),
            bytes: AtomicUsize::new(0),
        }
    }

    /// The charge of a call that begins.
    pub fn charge_for_call(self: &Arc<Self>) -> Result<Charge> {
        let charge = self.charge();
        if self.capacity.used.of(Resource::Calls) > CROWD {
            charge.try_add(UNCOUNTED + CALL_UPKEEP)?;
        }
        Ok(charge)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= UNCOUNTED || self.check_room(Resource::Bytes, bytes).is_ok()
    }

    fn check_room(&self, resource: Resource, more: usize) -> Result<()> {
        let connection = self.connection.of(resource);
        let kept_free_by_connection = match resource {
            // Refusing a connection's only health call would get a busy server restarted.
            Resource::Probes if connection == 0 => return Ok(()),
            Resource::Calls | Resource::Probes => connection,
            Resource::Bytes => connection + more,
            // These are calls too, and so are already shared between connections.
            Resource::Waiters | Resource::Subscribers => 0,
        };
        let kept_free = kept_free_by_connection.max(self.client.of(resource) / HELD_PER_FREE);
        let (cap, setting) = self.capacity.cap(resource);
        if self.capacity.used.of(resource) + more + kept_free > cap {
            return Err(Error::Overloaded(setting));
        }
        Ok(())
    }

    fn take(&self, resource: Resource, amount: usize) {
        for usage in [&*self.connection, &*self.client, &self.capacity.used] {
            usage.0[resource as usize].fetch_add(amount, Relaxed);
        }
    }

    fn give_back(&self, resource: Resource, amount: usize) {
        for usage in [&*self.connection, &*self.client, &self.capacity.used] {
            usage.0[resource as usize].fetch_sub(amount, Relaxed);
        }
    }
}

/// One place, held until this is dropped.
pub struct Permit {
    account: Arc<Account>,
    resource: Resource,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.account.give_back(self.resource, 1);
    }
}

/// Bytes held in memory, counted until they are released or this is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: AtomicUsize,
}

impl Charge {
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    pub fn try_add(&self, bytes: usize) -> Result<()> {
        let more = counted(self.bytes.load(Relaxed), bytes);
        if more > 0 {
            self.account.check_room(Resource::Bytes, more)?;
        }
        self.add(bytes);
        Ok(())
    }

    /// For bytes that it is too late to refuse.
    pub fn add(&self, bytes: usize) {
        let more = counted(self.bytes.fetch_add(bytes, Relaxed), bytes);
        if more > 0 {
            self.account.take(Resource::Bytes, more);
        }
    }

    pub fn release(&self, bytes: usize) {
        let fewer = counted(self.bytes.fetch_sub(bytes, Relaxed) - bytes, bytes);
        if fewer > 0 {
            self.account.give_back(Resource::Bytes, fewer);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.release(self.bytes.load(Relaxed));
    }
}

/// How many of `more` bytes are counted, on top of `held`.
fn counted(held: usize, more: usize) -> usize {
    (held + more).saturating_sub(UNCOUNTED) - held.saturating_sub(UNCOUNTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_counts_for_itself_only_in_a_crowd() {
        let capacity = Arc::new(Capacity::new(&Limits::defaults()));
        let account = Account::open(capacity.clone(), Arc::default(), Arc::default());
        let begin = |_| {
            let permit = account.admit(Resource::Calls).unwrap();
            (permit, account.charge_for_call().unwrap())
        };

        let _calls: Vec<_> = (0..CROWD + 2).map(begin).collect();

        assert_eq!(capacity.used.of(Resource::Bytes), 2 * CALL_UPKEEP);
    }
}
