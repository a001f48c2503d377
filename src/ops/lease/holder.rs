//! What the holder of a lease does with it: Fill, RenewLease and ReleaseLease.
//!
//! Without tags each is one script. With tags, that script first only names them; then their
//! indexes are written; and then it runs again, and is told so.

use std::time::Duration;

use super::{
    FILL, Lease, RENEW_LEASE, lease_ttl,
    tags::{self, Tags},
};
use crate::{
    command::{Arg, Command, Effect, Reply},
    config::Access,
    duration::required,
    error::{Error, Result},
    ops::{
        Procedure, Progress, Replies, Scope,
        scope::{Expiry, jittered},
    },
    pb,
    telemetry::metrics::Tally,
};

const LONGEST_MESSAGE: usize = 1 << 10;
const LONGEST_FAILURE: Duration = Duration::from_hours(1);

pub struct Deed {
    lease: Lease,
    action: Action,
}

enum Action {
    Fill { value: Arg, ttl: Option<Duration> },
    Renew { ttl: Duration, tags: Tags },
    Fail { message: Arg, retry_after: Duration },
    Release,
}

/// What the indexes of a lease's tags were told.
#[derive(Default)]
struct Indexed {
    held: Tags,
    added: Tags,
    /// When the lease was read, on its node's clock, and the indexes' generations.
    proof: Option<[Arg; 2]>,
}

impl Deed {
    fn command(&self, indexed: &Indexed) -> Command {
        let command = match &self.action {
            Action::Fill { value, ttl } => self.lease.on_entry(&FILL).arg(value.clone()).arg(*ttl),
            Action::Renew { ttl, tags } => {
                let added = if indexed.proof.is_some() {
                    &indexed.added
                } else {
                    tags
                };
                let renew = self
                    .lease
                    .on_record(&RENEW_LEASE)
                    .effect(Effect::Deduplicated);
                renew.arg(*ttl).arg(added)
            }
            Action::Fail {
                message,
                retry_after,
            } => self.lease.release().arg(*retry_after).arg(message.clone()),
            Action::Release => return self.lease.release(),
        };
        command
            .arg(&indexed.held)
            .args(indexed.proof.clone().into_iter().flatten())
    }

    /// Whether the lease held. It goes round again only if a RenewLease has added tags meanwhile.
    fn proceed(self: Box<Self>, reply: Reply) -> Result<Progress<bool>> {
        if !reply.is_list() {
            return Ok(Progress::Done(reply.applied()));
        }
        let [held, read_at] = reply.fields()?;
        let (held, read_at) = (Tags::from_reply(held)?, read_at.integer()?);
        let (lease, mut added) = (&self.lease, Tags::default());
        let writes: Vec<_> = match &self.action {
            Action::Fill { ttl: Some(ttl), .. } => held.fill(lease, *ttl).collect(),
            Action::Fill { ttl: None, .. } => {
                return Err(Error::invalid(
                    "ttl",
                    "must be given for an entry with tags",
                ));
            }
            Action::Renew { ttl, tags } => {
                added = tags.beyond(&held)?;
                held.extend(lease, *ttl)
                    .chain(added.enter(lease, *ttl))
                    .collect()
            }
            Action::Fail { retry_after, .. } => held.extend(lease, *retry_after).collect(),
            Action::Release => Vec::new(),
        };
        Ok(Progress::after(writes, move |replies| {
            let Some(generations) = tags::generations(&replies.all()?)? else {
                return Ok(self.void());
            };
            let proof = Some([read_at.into(), Arg::copy(generations.as_flattened())]);
            let command = self.command(&Indexed { held, added, proof });
            Ok(Progress::after(command, |replies| {
                self.proceed(replies.one()?)
            }))
        }))
    }

    /// An index has lost the lease, to an invalidation or an eviction.
    fn void(&self) -> Progress<bool> {
        match self.action {
            // Or to a Fill that is under way, which still needs the lease.
            Action::Renew { .. } => Progress::Done(false),
            _ => Progress::after(self.lease.release(), |_| Ok(Progress::Done(false))),
        }
    }
}

/// Each request says what its holder wants, and how to tell it whether the lease held.
macro_rules! deeds {
    ($($request:ident: $action:ident => $response:ident, $respond:expr;)*) => {$(
        impl Procedure for pb::$request {
            type Response = pb::$response;
            type Pending = Box<Deed>;

            fn access(&self, _: &Scope<'_>) -> Access {
                Access::Write
            }

            fn begin(self, scope: &Scope<'_>, commands: &mut Vec<Command>) -> Result<Box<Deed>> {
                let lease = Lease::claimed(scope, &self.key, &self.field, &self.lease)?;
                let deed = Deed { lease, action: $action(self, scope)? };
                commands.push(deed.command(&Indexed::default()));
                Ok(Box::new(deed))
            }

            fn resume(deed: Box<Deed>, replies: Replies<'_>, _: &mut Tally) -> Result<Progress<pb::$response>> {
                Ok(deed.proceed(replies.one()?)?.map($respond))
            }
        }
    )*};
}

deeds! {
    FillRequest: fill => FillResponse, |stored| pb::FillResponse { stored };
    RenewLeaseRequest: renew => RenewLeaseResponse, |renewed| pb::RenewLeaseResponse { renewed };
    ReleaseLeaseRequest: release => ReleaseLeaseResponse, |_| pb::ReleaseLeaseResponse {};
}

fn fill(request: pb::FillRequest, scope: &Scope<'_>) -> Result<Action> {
    let ttl = scope.ttl_or_default(Expiry::new(request.ttl, request.no_expiry)?);
    let value = match (request.text.is_empty(), request.value.is_empty()) {
        (true, _) => scope.value("value", request.value)?,
        (false, true) => scope.value("text", request.text.into())?,
        (false, false) => return Err(Error::invalid("value", "and `text` exclude each other")),
    };
    let ttl = jittered(ttl, request.jitter)?;
    Ok(Action::Fill { value, ttl })
}

fn renew(request: pb::RenewLeaseRequest, scope: &Scope<'_>) -> Result<Action> {
    Ok(Action::Renew {
        ttl: lease_ttl(request.lease_ttl)?,
        tags: Tags::new(scope, &request.tags, &request.field)?,
    })
}

fn release(request: pb::ReleaseLeaseRequest, _: &Scope<'_>) -> Result<Action> {
    let Some(failure) = request.failure else {
        return Ok(Action::Release);
    };
    let retry_after = required("retry_after", failure.retry_after)?;
    if retry_after > LONGEST_FAILURE {
        return Err(Error::invalid("retry_after", "must be at most an hour"));
    }
    if failure.message.len() > LONGEST_MESSAGE {
        return Err(Error::invalid("message", "must be at most 1 KiB"));
    }
    let message = failure.message.into();
    Ok(Action::Fail {
        message,
        retry_after,
    })
}
