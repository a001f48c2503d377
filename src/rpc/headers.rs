//! The request headers that Tallybox reads.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use tokio::time::Instant;

use crate::{
    engine::Headers,
    error::{Error, Result},
    telemetry::traces::Parent,
};

/// Found in one pass, since a request has few headers and hashing each name would cost more.
#[derive(Default)]
pub struct Known<'a> {
    pub authorization: Option<&'a [u8]>,
    pub parent: Parent<'a>,
    namespace: Option<&'a [u8]>,
    namespaces_differ: bool,
    timeout: Option<&'a HeaderValue>,
}

impl<'a> Known<'a> {
    pub fn find(headers: &'a HeaderMap) -> Self {
        let mut known = Self::default();
        for (name, value) in headers {
            known.note(name, value);
        }
        known
    }

    fn note(&mut self, name: &HeaderName, value: &'a HeaderValue) {
        match name.as_str() {
            "tallybox-namespace" => {
                let earlier = self.namespace.replace(value.as_bytes());
                self.namespaces_differ |= earlier.is_some() && earlier != self.namespace;
            }
            "grpc-timeout" => self.timeout = Some(value),
            "traceparent" => self.parent.traceparent = value.to_str().ok(),
            "tracestate" => self.parent.tracestate = value.to_str().ok(),
            _ if name == AUTHORIZATION => self.authorization = Some(value.as_bytes()),
            _ => {}
        }
    }

    pub fn for_call(&self, received: Instant) -> Result<Headers<'a>> {
        if self.namespaces_differ {
            return Err(Error::invalid(
                "tallybox-namespace",
                "is given twice, with different values",
            ));
        }
        let timeout = self.timeout.map(|value| {
            timeout(value).ok_or_else(|| Error::invalid("grpc-timeout", "is malformed"))
        });
        let deadline = timeout.transpose()?.map(|timeout| received + timeout);
        Ok(Headers {
            authorization: self.authorization,
            namespace: self.namespace,
            deadline,
            has_trace_parent: self.parent.traceparent.is_some(),
        })
    }
}

/// Up to eight digits and a unit.
fn timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    let amount: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * amount)
}
