//! A place under a key that renews itself, and says when it is lost.

use std::time::Duration;

use futures_util::future::BoxFuture;
use opentelemetry::context::FutureExt;
use tokio::{
    runtime::Handle,
    select,
    sync::watch,
    task::AbortHandle,
    time::{Instant, sleep_until, timeout_at},
};
use tracing::warn;

use super::{Client, Result};

/// So that a place outlives one renewal that fails.
const RENEWALS_PER_TTL: u32 = 3;

impl Client {
    /// Asks for a lock, or with a `limit` for one place of a semaphore. Awaiting this gives `None`
    /// if every place is taken.
    pub fn lock(&self, key: impl Into<String>) -> LockBuilder {
        LockBuilder {
            claim: Claim {
                client: self.clone(),
                key: key.into(),
                holder: format!("{:032x}", rand::random::<u128>()),
                ttl: Duration::from_secs(30),
            },
            limit: 1,
            wait: Duration::ZERO,
        }
    }
}

/// The options of [`Client::lock`].
#[must_use = "nothing is locked until this is awaited"]
pub struct LockBuilder {
    claim: Claim,
    limit: u32,
    wait: Duration,
}

/// A place that is held, and renewed in the background. Dropping it releases it.
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn send_report(_fence: u64) {}
/// # async fn example(client: tallybox::client::Client) -> tallybox::client::Result<()> {
/// if let Some(lock) = client.lock("report").wait(Duration::from_secs(5)).await? {
///     lock.while_held(send_report(lock.fence())).await;
///     lock.release().await?;
/// }
/// # Ok(()) }
/// ```
pub struct Lock {
    guard: Guard,
    fence: u64,
    /// Until when the place is sure to last. It closes once the place is lost.
    held_until: watch::Receiver<Instant>,
}

#[derive(Clone)]
struct Claim {
    client: Client,
    key: String,
    holder: String,
    ttl: Duration,
}

/// Ends the renewals and gives the place back, however its owner ends.
struct Guard {
    claim: Claim,
    may_hold: bool,
    renewals: Option<AbortHandle>,
}

impl LockBuilder {
    /// How many may hold a place at once, instead of one.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }

    /// How long the place outlives a holder that has died. The default is 30 seconds.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.claim.ttl = ttl;
        self
    }

    /// How long to wait for a place. The default is not to wait.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    async fn acquire(self) -> Result<Option<Lock>> {
        let Self { claim, limit, wait } = self;
        let mut guard = Guard {
            claim: claim.clone(),
            may_hold: true,
            renewals: None,
        };
        let mut asked = Instant::now();
        let acquire = claim.client.acquire(&claim.key, &claim.holder, claim.ttl);
        let mut fence = acquire.limit(limit).wait(wait).await?.fence;
        // The place is sure to last only from when it was asked for, which a wait puts long ago.
        if let Some(granted) = fence
            && asked.elapsed() > claim.ttl / RENEWALS_PER_TTL
        {
            asked = Instant::now();
            fence = claim.renew(granted).await?;
        }
        guard.may_hold = fence.is_some();
        Ok(fence.map(|fence| {
            let (sender, held_until) = watch::channel(asked + claim.ttl);
            guard.renewals = Some(tokio::spawn(claim.keep(fence, sender)).abort_handle());
            Lock {
                guard,
                fence,
                held_until,
            }
        }))
    }
}

impl IntoFuture for LockBuilder {
    type Output = Result<Option<Lock>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.acquire())
    }
}

impl Lock {
    /// Rises with each grant under the key. Have what the lock guards refuse a lower one than it
    /// has seen.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Whether the place is sure to be this holder's still.
    pub fn is_held(&self) -> bool {
        self.held_until.has_changed().is_ok() && Instant::now() < *self.held_until.borrow()
    }

    /// Returns once the place is lost, or could not be renewed before it was due to run out.
    pub async fn lost(&self) {
        let mut held_until = self.held_until.clone();
        while held_until.changed().await.is_ok() {}
    }

    /// Runs `work`, unless the place is lost first. Then it drops the work, and returns `None`.
    pub async fn while_held<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        select! {
            biased;
            () = self.lost() => None,
            outcome = work => Some(outcome),
        }
    }

    /// Gives the place back, and tells whether it was still held.
    pub async fn release(mut self) -> Result<bool> {
        let Claim {
            client,
            key,
            holder,
            ..
        } = &self.guard.claim;
        let released = client.release(key, holder).await;
        self.guard.may_hold = false;
        released
    }
}

impl Claim {
    async fn renew(&self, fence: u64) -> Result<Option<u64>> {
        let renewal = self.client.acquire(&self.key, &self.holder, self.ttl);
        Ok(renewal.fence(fence).await?.fence)
    }

    /// Renews the place until it is lost.
    async fn keep(self, fence: u64, held_until: watch::Sender<Instant>) {
        let pause = self.ttl / RENEWALS_PER_TTL;
        let mut asked = *held_until.borrow() - self.ttl;
        loop {
            let end = *held_until.borrow();
            let renewal = async {
                sleep_until(asked + pause).await;
                asked = Instant::now();
                self.renew(fence).await
            };
            match timeout_at(end, renewal).await {
                Ok(Ok(Some(_))) => _ = held_until.send_replace(asked + self.ttl),
                Ok(Err(error)) => warn!(key = ?self.key, %error, "could not renew a lock"),
                Ok(Ok(None)) | Err(_) => return,
            }
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.renewals.iter().for_each(AbortHandle::abort);
        let Some(runtime) = Handle::try_current().ok().filter(|_| self.may_hold) else {
            return;
        };
        let Claim {
            client,
            key,
            holder,
            ..
        } = self.claim.clone();
        let release = async move {
            if let Err(error) = client.release(&key, holder).await {
                warn!(?key, %error, "could not release a lock, which is left to run out");
            }
        };
        runtime.spawn(release.with_current_context());
    }
}
