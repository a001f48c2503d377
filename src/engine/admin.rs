//! What operators ask.

use super::Call;
use crate::{
    config::Access,
    error::{Error, Result},
    namespace::Namespace,
    pb,
    telemetry::top::Ranking,
};

const DEFAULT_TOP: usize = 10;
const LONGEST_TOP: usize = 100;

impl Call {
    pub fn status(&self) -> Result<pb::StatusResponse> {
        self.scope().access.require(Access::Admin)?;
        Ok(pb::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            backends: self.engine().backends.status(),
        })
    }

    pub fn top(&self, request: &pb::TopRequest) -> Result<pb::TopResponse> {
        let client = &self.tenancy.client;
        client.access.require(Access::Admin)?;
        let limit = match usize::try_from(request.limit) {
            Ok(0) => DEFAULT_TOP,
            Ok(limit @ ..=LONGEST_TOP) => limit,
            _ => {
                return Err(Error::invalid(
                    "limit",
                    format!("must be from 0 to {LONGEST_TOP}"),
                ));
            }
        };
        let only: Option<Namespace> = match request.namespace.as_str() {
            "" => None,
            name => Some(name.parse()?),
        };
        only.iter().try_for_each(|only| client.enter(only))?;

        let list = |ranking: &Ranking| {
            let entries = ranking.rates().into_iter().filter_map(|(key, per_second)| {
                let namespace = key.namespace();
                let is_wanted = only.as_ref().is_none_or(|only| *only == namespace);
                (is_wanted && client.enter(&namespace).is_ok()).then(|| pb::TopEntry {
                    key: String::from_utf8_lossy(key.name()).into(),
                    namespace: namespace.to_string(),
                    per_second,
                })
            });
            entries.take(limit).collect()
        };
        let top = &self.engine().top;
        Ok(pb::TopResponse {
            by_calls: list(&top.calls),
            by_bytes: list(&top.bytes),
            by_denials: list(&top.denials),
        })
    }
}
