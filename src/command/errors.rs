//! The one table from Redis's errors to what they mean for a command.

use redis::ServerError;

use crate::error::Error;

/// Redis says all but `Failed` before it changes anything, and none of those is the caller's doing.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// The command's own result, which a repeat would only give again.
    Failed(Error),
    /// The reply would take at least this many bytes, which is past the script's allowance.
    Oversize(usize),
    /// Another node has the key: for good, or if `asking` for this one command.
    Redirect {
        host: String,
        port: u16,
        asking: bool,
    },
    ScriptMissing,
    /// The command's keys are on two nodes while their slot moves.
    Migrating,
    /// The node serves nothing for now.
    Unavailable,
    /// The node serves reads only.
    NoWrites,
    /// The connection has to log in again.
    LoggedOut,
    /// An ACL or a managed service does not allow the command.
    Forbidden,
}

impl Refusal {
    pub fn of(error: &ServerError) -> Self {
        Self::classify(error.code(), details(error))
    }

    pub fn classify(code: &str, details: &str) -> Self {
        Self::Failed(match code {
            "MOVED" | "ASK" => {
                return redirect(details, code == "ASK").unwrap_or(Self::Unavailable);
            }
            "NOSCRIPT" => return Self::ScriptMissing,
            "TRYAGAIN" => return Self::Migrating,
            "CLUSTERDOWN" | "LOADING" | "MASTERDOWN" | "BUSY" => return Self::Unavailable,
            "READONLY" | "NOREPLICAS" | "MISCONF" => return Self::NoWrites,
            "NOAUTH" | "WRONGPASS" => return Self::LoggedOut,
            "NOPERM" => return Self::Forbidden,
            "ERR" if details.starts_with("unknown command") => return Self::Forbidden,
            "OVERSIZE" => return Self::Oversize(details.parse().unwrap_or(usize::MAX)),

            "WRONGTYPE" => Error::WrongType,
            "OOM" => Error::RedisOutOfMemory,
            "CROSSSLOT" => Error::CrossSlot,
            "ERR" if details.contains("not an integer") => Error::NotAnInteger,
            "ERR" if details.contains("would overflow") => Error::CounterOverflow,
            "REUSED" => Error::RequestIdReused,
            "NOTUTF8" => Error::NotUtf8("value"),
            "CROWDED" => Error::invalid(
                "rules",
                "adds to too many rules in use on this key and subkey",
            ),
            _ => Error::RedisRefused(describe(code, details).into()),
        })
    }
}

/// What the caller is told, if the command is not sent again.
impl From<&ServerError> for Error {
    fn from(error: &ServerError) -> Self {
        let described = || describe(error.code(), details(error)).into();
        match Refusal::of(error) {
            Refusal::Failed(error) => error,
            Refusal::Oversize(_) => Self::ReplyTooLarge,
            Refusal::Forbidden => Self::RedisRefused(described()),
            _ => Self::RedisUnavailable(described()),
        }
    }
}

fn describe(code: &str, details: &str) -> String {
    format!("{code} {details:.200}")
}

/// Redis appends " script: <digest>, on <line>" to an error raised inside a script.
fn details(error: &ServerError) -> &str {
    let details = error.details().unwrap_or_default();
    match details.rsplit_once(" script: ") {
        Some((cause, place)) if place.contains("on @") => cause,
        _ => details,
    }
}

/// From `3999 127.0.0.1:6381`.
fn redirect(details: &str, asking: bool) -> Option<Refusal> {
    let (host, port) = details.split(' ').nth(1)?.rsplit_once(':')?;
    Some(Refusal::Redirect {
        host: host.into(),
        port: port.parse().ok()?,
        asking,
    })
}
