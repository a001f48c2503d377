//! Read-through leases. A single attempt is defined here; the engine does the waiting.
//!
//! A lease records a digest of the entry, so a Fill notices any write by itself, and writes do no
//! lease work. A delete of an absent entry leaves no trace, though. It removes the lease instead,
//! and does that first. The other way round would lose this race:
//!
//! 1. A loader takes a lease on a miss, and reads the old row from its database.
//! 2. A writer changes the row, and its Del removes the (absent) entry.
//! 3. The loader's Fill finds its lease and an unchanged entry, and stores the old row.
//! 4. The Del removes the lease, too late.

use std::time::Duration;

use super::{
    Op, Replies, Scope,
    items::write_items,
    scope::{Expiry, at_most_days, non_negative, optional},
};
use crate::{
    command::{Arg, CLOCK, Command, Effect, Script, Verb, Yields},
    config::Access,
    error::{Error, Result},
    namespace::Key,
    pb,
    telemetry::metrics::Tally,
};

static GET_OR_LEASE: Script =
    Script::new("get_or_lease", &[CLOCK, include_str!("get_or_lease.lua")]).measuring();
static FILL: Script = Script::new("fill", &[CLOCK, include_str!("fill.lua")]);
static RELEASE_LEASE: Script = Script::new("release_lease", &[include_str!("release_lease.lua")]);
pub static SCRIPTS: &[&Script] = &[&GET_OR_LEASE, &FILL, &RELEASE_LEASE];

const DEFAULT_LEASE_TTL: Duration = Duration::from_secs(10);

impl Op for pb::GetOrLeaseRequest {
    type Response = pb::GetOrLeaseResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let command = on_entry(&GET_OR_LEASE, scope, &self.key, &self.field)?;
        let lease_ttl = at_most_days(
            "lease_ttl",
            optional("lease_ttl", self.lease_ttl)?.unwrap_or(DEFAULT_LEASE_TTL),
            1,
        )?;
        let refresh_before = self
            .refresh_before
            .map(|time| non_negative("refresh_before", time))
            .transpose()?;
        if refresh_before.is_some() && self.field.is_some() {
            return Err(Error::invalid(
                "refresh_before",
                "cannot be used with `field`, which has no TTL of its own",
            ));
        }
        self.wait
            .map(|wait| non_negative("wait", wait))
            .transpose()?;

        // The script knows a repeat by its token, and answers with the lease that it granted.
        let token = Arg::from(format!("{:032x}", rand::random::<u128>()));
        // A lease that nobody got would keep the other callers waiting until it ran out.
        let release = release(&command, token.clone());
        let command = command
            .undone_by(release)
            .effect(Effect::Deduplicated)
            .yields(Yields::Measured);
        Ok(command
            .arg(token)
            .arg(lease_ttl)
            .arg(refresh_before.unwrap_or_default()))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let [value, lease] = replies.one()?.fields()?;
        Ok(pb::GetOrLeaseResponse {
            found: !value.is_nil(),
            value: value.bytes()?,
            lease: lease.text("lease")?,
        })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(response.found);
    }
}

impl Op for pb::FillRequest {
    type Response = pb::FillResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let command =
            on_entry(&FILL, scope, &self.key, &self.field)?.arg(token(scope, &self.lease)?);
        let ttl = scope.ttl_or_default(Expiry::new(self.ttl, self.no_expiry)?);
        Ok(command
            .arg(scope.value("value", self.value.clone())?)
            .arg(ttl.map_or("".into(), Arg::from)))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::FillResponse {
            stored: replies.one()?.applied(),
        })
    }
}

impl Op for pb::ReleaseLeaseRequest {
    type Response = pb::ReleaseLeaseResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let command = on_entry(&RELEASE_LEASE, scope, &self.key, &self.field)?;
        Ok(release(&command, token(scope, &self.lease)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        replies.one().map(|_| pb::ReleaseLeaseResponse {})
    }
}

/// A command that invalidates its key, after one that voids every lease on that key.
pub fn voiding_leases(command: Command) -> [Command; 2] {
    let key = command.key.clone();
    let leases = key.leases();
    [
        Command::write("UNLINK", key)
            .on_keys([leases])
            .preparatory(),
        command,
    ]
}

/// Goes before a command that removes these fields.
pub fn void_field_leases(key: &Key, fields: &[String]) -> Option<Command> {
    let names = fields.iter().map(|field| lease_name(Some(field))).collect();
    Some(
        write_items("HDEL", key.clone(), None, names, None)?
            .on_keys([key.leases()])
            .preparatory(),
    )
}

/// A script on an entry and its leases, with the lease's name as its first argument.
fn on_entry(
    script: &'static Script,
    scope: &Scope<'_>,
    key: &str,
    field: &Option<String>,
) -> Result<Command> {
    let key = scope.key(key)?;
    let field = field
        .as_deref()
        .map(|field| scope.short("field", field))
        .transpose()?;
    let leases = key.leases();
    Ok(Command::write(script, key)
        .with_keys([leases])
        .arg(lease_name(field)))
}

/// Gives up the lease that a command from [`on_entry`] names.
fn release(on_entry: &Command, token: Arg) -> Command {
    let mut command = on_entry.clone().on_keys([]).arg(token);
    command.verb = Verb::Script(&RELEASE_LEASE);
    command
}

fn lease_name(field: Option<&str>) -> Arg {
    field.map_or("k".into(), |field| ["f", field].concat().into())
}

fn token(scope: &Scope<'_>, lease: &str) -> Result<Arg> {
    if lease.is_empty() {
        return Err(Error::invalid(
            "lease",
            "must be the lease that GetOrLease gave",
        ));
    }
    scope.name("lease", lease)
}
