//! Integers, exact over the whole 64-bit range.

use std::time::Duration;

use super::{Op, Replies, Scope, lease::END_LEASES};
use crate::{
    command::{Arg, CLOCK, Command, DIGITS, Fingerprint, Reply, Script},
    config::Access,
    duration::{optional, to_proto, whole_millis},
    error::{Error, Result},
    namespace::Key,
    pb,
    telemetry::metrics::Tally,
};

static COUNT: Script = Script::new("count", &[END_LEASES, include_str!("count.lua")]).mergeable();
static WINDOW: Script = Script::new(
    "window",
    &[CLOCK, DIGITS, END_LEASES, include_str!("window.lua")],
)
.mergeable();
pub static SCRIPTS: &[&Script] = &[&COUNT, &WINDOW];

const LONGEST_WINDOW_DAYS: u64 = 100 * 366;

impl Op for pb::GetIntRequest {
    type Response = pb::GetIntResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::get(scope.key(&self.key)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        let found = !reply.is_nil();
        Ok(pb::GetIntResponse {
            found,
            value: if found { reply.integer()? } else { 0 },
        })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(response.found);
    }
}

impl Op for pb::IncrRequest {
    type Response = pb::IncrResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let (key, by) = (scope.key(&self.key)?, self.by.unwrap_or(1));
        let ttl = optional("ttl", self.ttl)?;
        let id = scope.request_id(&self.request_id, self.request_id_ttl)?;
        if self.min.zip(self.max).is_some_and(|(min, max)| min > max) {
            return Err(Error::invalid("min", "must not be above `max`"));
        }
        let bound = match by {
            ..0 => self.min,
            0 => None,
            1.. => self.max,
        };
        // Worked out here, because the sum of two counts is past what Lua's numbers hold.
        let last_start = bound.map(|bound| (i128::from(bound) - i128::from(by)).to_string());
        let leases = key.leases();
        let count = Command::write(&COUNT, key).arg(by).arg(last_start).arg(ttl);
        Ok(count.own_arg(leases).once(id, |count| {
            let options = [self.min.into(), self.max.into(), Arg::from(ttl)];
            let any = self.min.or(self.max).is_some() || ttl.is_some();
            let options = options.into_iter().filter(|_| any);
            Fingerprint::new("INCRBY", [&count.key])
                .with([by])
                .with(options)
        }))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let (reply, replayed) = replies.one()?.or_replayed();
        let refused = reply.is_list();
        let value = match refused {
            true => reply.fields().and_then(|[_, count]| count.integer()),
            false => reply.integer(),
        };
        Ok(pb::IncrResponse {
            value: value?,
            refused,
            replayed,
        })
    }
}

impl Op for pb::IncrFixedWindowRequest {
    type Response = pb::IncrFixedWindowResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        let window = whole_millis("window", self.window, LONGEST_WINDOW_DAYS)?;
        let by = self.by.unwrap_or(1);
        if by <= 0 {
            return Err(Error::invalid("by", "must be positive"));
        }
        let id = scope.request_id(&self.request_id, self.request_id_ttl)?;
        let count = count_in_window(key, by, window, Opens::AtFirstIncrement);
        Ok(count.once(id, |count| {
            Fingerprint::new("window", [&count.key]).with([
                by.into(),
                window.into(),
                Arg::from(false),
            ])
        }))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let (reply, replayed) = replies.one()?.or_replayed();
        let (count, reset_after) = window_count(reply)?;
        Ok(pb::IncrFixedWindowResponse {
            count,
            reset_after: Some(to_proto(reset_after)),
            replayed,
        })
    }
}

#[derive(PartialEq)]
pub enum Opens {
    AtFirstIncrement,
    OnTheClock,
}

pub fn count_in_window(key: Key, by: i64, window: Duration, opens: Opens) -> Command {
    let leases = (!key.is_helper()).then(|| key.leases());
    Command::write(&WINDOW, key)
        .arg(by)
        .arg(window)
        .arg(opens == Opens::OnTheClock)
        .own_arg(leases)
}

/// The count, and the time left in its window.
pub fn window_count(reply: Reply) -> Result<(i64, Duration)> {
    let [count, left] = reply.fields()?;
    Ok((count.integer()?, left.duration()?.unwrap_or_default()))
}
