//! Integers, exact over the whole 64-bit range.

use std::time::Duration;

use super::{Op, Replies, Scope, scope::whole_millis, to_proto};
use crate::{
    command::{CLOCK, Command, Reply, Script},
    config::Access,
    error::{Error, Result},
    namespace::Key,
    pb,
    telemetry::metrics::Tally,
};

static WINDOW: Script = Script::new("window", &[CLOCK, include_str!("window.lua")]).mergeable();
pub static SCRIPTS: &[&Script] = &[&WINDOW];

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
        scope.once(
            &self.request_id,
            Command::write("INCRBY", scope.key(&self.key)?).arg(self.by.unwrap_or(1)),
        )
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::IncrResponse {
            value: replies.one()?.integer()?,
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
        scope.once(
            &self.request_id,
            count_in_window(key, by, window, Opens::AtFirstIncrement),
        )
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let (count, reset_after) = window_count(replies.one()?)?;
        Ok(pb::IncrFixedWindowResponse {
            count,
            reset_after: Some(to_proto(reset_after)),
        })
    }
}

#[derive(PartialEq)]
pub enum Opens {
    AtFirstIncrement,
    OnTheClock,
}

pub fn count_in_window(key: Key, by: i64, window: Duration, opens: Opens) -> Command {
    Command::write(&WINDOW, key)
        .arg(by)
        .arg(window)
        .arg(opens == Opens::OnTheClock)
}

/// The count, and the time left in its window.
pub fn window_count(reply: Reply) -> Result<(i64, Duration)> {
    let [count, left] = reply.fields()?;
    Ok((count.integer()?, left.duration()?.unwrap_or_default()))
}
