//! What a request is read against: its caller's namespace and access, and the server's limits.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    command::{Arg, Command},
    config::{Access, Config, Limits},
    error::{Error, Result},
    namespace::{Key, Namespace, Prefix},
    pb,
};

/// The bound that `google.protobuf.Duration` sets: 10,000 years.
const MOST_SECONDS: i64 = 315_576_000_000;

pub struct Scope<'a> {
    pub namespace: &'a Namespace,
    pub access: Access,
    pub config: &'a Config,
}

/// What a write says about its key's TTL.
#[derive(Clone, Copy)]
pub enum Expiry {
    After(Duration),
    Never,
    Unstated,
}

impl Scope<'_> {
    pub fn limits(&self) -> &Limits {
        &self.config.settings.limits
    }

    pub fn key(&self, key: &str) -> Result<Key> {
        self.key_in("key", key)
    }

    /// A key or a channel, from the request's `field`.
    pub fn key_in(&self, field: &'static str, key: &str) -> Result<Key> {
        if key.is_empty() {
            return Err(Error::invalid(field, "must not be empty"));
        }
        Ok(self.namespace.key(self.short(field, key)?))
    }

    pub fn prefix(&self, field: &'static str, prefix: &str) -> Result<Prefix> {
        Ok(self.namespace.prefix(self.short(field, prefix)?))
    }

    /// A field of a hash, a member of a sorted set, or the like.
    pub fn name(&self, field: &'static str, name: &str) -> Result<Arg> {
        self.short(field, name).map(Arg::copy)
    }

    pub fn short<'t>(&self, field: &'static str, text: &'t str) -> Result<&'t str> {
        within(
            field,
            text.len(),
            "max_key_size",
            self.limits().max_key_size,
        )
        .map(|()| text)
    }

    pub fn value(&self, field: &'static str, value: Bytes) -> Result<Arg> {
        within(
            field,
            value.len(),
            "max_value_size",
            self.limits().max_value_size,
        )
        .map(|()| value.into())
    }

    /// What a write stores: its `value` or its `text`.
    pub fn data(&self, data: &Option<impl BytesOrText>) -> Result<Arg> {
        self.condition(data)?
            .ok_or_else(|| Error::invalid("value", "or `text` must be given"))
    }

    /// What a conditional write expects to find, if it has a condition.
    pub fn condition(&self, condition: &Option<impl BytesOrText>) -> Result<Option<Arg>> {
        condition
            .as_ref()
            .map(BytesOrText::named)
            .map(|(field, value)| self.value(field, value))
            .transpose()
    }

    pub fn count(&self, field: &'static str, count: usize) -> Result<()> {
        within(field, count, "max_items", self.limits().max_items)
    }

    /// The namespace's default TTL stands in for an unstated one.
    pub fn ttl_or_default(&self, expiry: Expiry) -> Option<Duration> {
        match expiry {
            Expiry::After(ttl) => Some(ttl),
            Expiry::Never => None,
            Expiry::Unstated => self.config.default_ttl(self.namespace),
        }
    }

    /// Makes a command safe to repeat, if the caller gave it an id.
    pub fn once(&self, request_id: &str, command: Command) -> Result<Command> {
        Ok(match self.short("request_id", request_id)? {
            "" => command,
            id => command.once(id, self.config.settings.data.request_id_retention),
        })
    }
}

impl Expiry {
    pub fn new(ttl: Option<prost_types::Duration>, no_expiry: bool) -> Result<Self> {
        match (optional("ttl", ttl)?, no_expiry) {
            (Some(_), true) => Err(Error::invalid("ttl", "and `no_expiry` exclude each other")),
            (Some(ttl), false) => Ok(Self::After(ttl)),
            (None, true) => Ok(Self::Never),
            (None, false) => Ok(Self::Unstated),
        }
    }
}

pub fn within(field: &'static str, size: usize, setting: &'static str, limit: usize) -> Result<()> {
    if size > limit {
        Err(Error::PastLimit {
            field,
            setting,
            limit,
        })
    } else {
        Ok(())
    }
}

pub fn non_negative(field: &'static str, duration: prost_types::Duration) -> Result<Duration> {
    let prost_types::Duration { seconds, nanos } = duration;
    if seconds < 0 || nanos < 0 {
        Err(Error::invalid(field, "must not be negative"))
    } else if seconds > MOST_SECONDS || nanos > 999_999_999 {
        Err(Error::invalid(field, "is not a valid duration"))
    } else {
        Ok(Duration::new(seconds as u64, nanos as u32))
    }
}

/// A positive duration, if one is given.
pub fn optional(
    field: &'static str,
    duration: Option<prost_types::Duration>,
) -> Result<Option<Duration>> {
    match duration
        .map(|duration| non_negative(field, duration))
        .transpose()?
    {
        Some(Duration::ZERO) => Err(Error::invalid(field, "must be positive")),
        duration => Ok(duration),
    }
}

pub fn required(field: &'static str, duration: Option<prost_types::Duration>) -> Result<Duration> {
    optional(field, duration)?.ok_or_else(|| Error::invalid(field, "must be given"))
}

/// A window or a period. Rounding one would change the rate that the caller asked for.
pub fn whole_millis(
    field: &'static str,
    duration: Option<prost_types::Duration>,
    most_days: u64,
) -> Result<Duration> {
    let duration = required(field, duration)?;
    if duration.subsec_nanos() % 1_000_000 != 0 {
        return Err(Error::invalid(
            field,
            "must be a whole number of milliseconds",
        ));
    }
    at_most_days(field, duration, most_days)
}

pub fn at_most_days(field: &'static str, duration: Duration, days: u64) -> Result<Duration> {
    if duration > Duration::from_secs(days * 86_400) {
        return Err(Error::invalid(
            field,
            format!("must be at most {} hours", days * 24),
        ));
    }
    Ok(duration)
}

/// A `oneof` that gives the same bytes in either of two fields.
pub trait BytesOrText {
    /// The field that is set, and its bytes.
    fn named(&self) -> (&'static str, Bytes);
}

macro_rules! bytes_or_text {
    ($bytes:ident $bytes_field:literal, $text:ident $text_field:literal: $($oneof:ty),*) => {$(
        impl BytesOrText for $oneof {
            fn named(&self) -> (&'static str, Bytes) {
                match self {
                    Self::$bytes(bytes) => ($bytes_field, bytes.clone()),
                    Self::$text(text) => ($text_field, Bytes::copy_from_slice(text.as_bytes())),
                }
            }
        }
    )*};
}

bytes_or_text!(Value "value", Text "text":
    pb::set_request::Data, pb::set_nx_request::Data, pb::set_xx_request::Data, pb::publish_request::Data);
bytes_or_text!(IfValue "if_value", IfText "if_text":
    pb::set_request::Condition, pb::del_request::Condition, pb::expire_request::Condition);
