//! What each operation means in Redis, with no I/O: a request becomes commands, and their replies
//! become a response. The unary RPC, Batch, Pipeline and Transaction all run these definitions.

mod batch;
mod counter;
mod envoy;
mod hash;
mod items;
mod key;
mod lease;
mod lock;
mod procedure;
mod publish;
mod rate_limit;
mod scope;
mod sorted_set;
mod transaction;
mod value;

use std::sync::LazyLock;

pub use self::{
    batch::Batch,
    envoy::{EnvoyCounts, resolve_envoy_limits},
    lease::{LeaseAttempt, lease_signal},
    lock::lock_signal,
    procedure::{Procedure, Progress},
    scope::Scope,
    transaction::Transaction,
};
use crate::{
    command::{Command, ONCE, Reply, Script, sequence},
    config::Access,
    error::{Error, Result},
    telemetry::metrics::Tally,
};

/// Hands `$with` one row per operation: its RPC's method, its case in `Operation`, its request, and
/// whether the RPC may wait, which in a batch it never does.
macro_rules! operations {
    ($with:ident) => {
        $with! {
            get Get GetRequest,
            m_get Mget MGetRequest,
            get_ex GetEx GetExRequest,
            get_del GetDel GetDelRequest,
            set Set SetRequest,
            set_nx SetNx SetNxRequest,
            set_xx SetXx SetXxRequest,
            del Delete DelRequest,
            expire Expire ExpireRequest,
            ttl Ttl TtlRequest,
            inspect Inspect InspectRequest,
            get_int GetInt GetIntRequest,
            incr Incr IncrRequest,
            incr_fixed_window IncrFixedWindow IncrFixedWindowRequest,
            rate_limit RateLimit RateLimitRequest,
            reset_rate_limit ResetRateLimit ResetRateLimitRequest,
            inspect_rate_limit InspectRateLimit InspectRateLimitRequest,
            acquire Acquire AcquireRequest waits,
            release Release ReleaseRequest,
            z_add Zadd ZAddRequest,
            z_incr_by ZincrBy ZIncrByRequest,
            z_rank Zrank ZRankRequest,
            z_card Zcard ZCardRequest,
            z_range Zrange ZRangeRequest,
            z_range_by_score ZrangeByScore ZRangeByScoreRequest,
            z_rem Zrem ZRemRequest,
            z_rem_range_by_score ZremRangeByScore ZRemRangeByScoreRequest,
            z_rem_range_by_rank ZremRangeByRank ZRemRangeByRankRequest,
            h_get Hget HGetRequest,
            h_get_all HgetAll HGetAllRequest,
            h_set Hset HSetRequest,
            h_del Hdel HDelRequest,
            get_or_lease GetOrLease GetOrLeaseRequest waits,
            fill Fill FillRequest,
            renew_lease RenewLease RenewLeaseRequest,
            release_lease ReleaseLease ReleaseLeaseRequest,
            publish Publish PublishRequest,
        }
    };
}
pub(crate) use operations;

/// Every script that an operation may use, and so that a Transaction may have to run.
static FAMILY_SCRIPTS: &[&[&Script]] = &[
    counter::SCRIPTS,
    hash::SCRIPTS,
    items::SCRIPTS,
    key::SCRIPTS,
    lease::SCRIPTS,
    lock::SCRIPTS,
    rate_limit::SCRIPTS,
    sorted_set::SCRIPTS,
    value::SCRIPTS,
];

/// Runs several commands on one key in one round trip.
pub static SEQUENCE: LazyLock<Script> = LazyLock::new(|| sequence::script(nestable_scripts()));

fn nestable_scripts() -> impl Iterator<Item = &'static Script> {
    FAMILY_SCRIPTS.concat().into_iter().chain([&ONCE])
}

/// An operation of one round trip, whose request is all that it needs to read the replies. Any
/// other is a [`Procedure`].
pub trait Op: Sized {
    type Response: Send + 'static;
    const ACCESS: Access;

    /// Validates the request, and says what Redis is to do.
    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>>;

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response>;

    /// Counts the response toward the hit and rate limit metrics.
    fn tally(_: &Self::Response, _: &mut Tally) {}
}

/// The only way from a request to its commands, so that no route can skip the permission check.
pub fn plan<P: Procedure>(
    request: P,
    scope: &Scope<'_>,
    commands: &mut Vec<Command>,
) -> Result<P::Pending> {
    scope.access.require(request.access(scope))?;
    request.begin(scope, commands)
}

pub fn decode<P: Procedure>(
    pending: P::Pending,
    replies: &mut dyn Iterator<Item = Result<Reply>>,
    tally: &mut Tally,
) -> Result<Progress<P::Response>> {
    P::resume(pending, Replies(replies), tally)
}

/// The replies to one operation's commands, preparatory ones aside.
pub struct Replies<'a>(&'a mut dyn Iterator<Item = Result<Reply>>);

impl Replies<'_> {
    fn one(mut self) -> Result<Reply> {
        self.first()
    }

    /// Leaves the rest to be read.
    fn first(&mut self) -> Result<Reply> {
        self.next().unwrap_or_else(|| Ok(Reply::default()))
    }

    /// Every reply, or the failure that matters most: one that may have changed something.
    fn all(self) -> Result<Vec<Reply>> {
        let (mut replies, mut failure) = (Vec::new(), None);
        for reply in self {
            match reply {
                Ok(reply) => replies.push(reply),
                Err(error @ Error::OutcomeUnknown(_)) => return Err(error),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        failure.map_or(Ok(replies), Err)
    }

    fn total(self) -> Result<i64> {
        self.all()?.iter().map(Reply::integer).sum()
    }
}

impl Iterator for Replies<'_> {
    type Item = Result<Reply>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}
