//! The methods that the protos declare.

use anyhow::{Context, Result};
use foldhash::HashMap;
use prost::Message;
use prost_types::FileDescriptorSet;

use super::services::Service;
use crate::{engine::Rpc, pb};

pub struct Method {
    pub rpc: Rpc,
    pub service: Service,
    pub streams_requests: bool,
    pub streams_replies: bool,
}

/// By their paths, as in `tallybox.v1.CacheService/Get`.
pub fn all() -> Result<HashMap<&'static str, Method>> {
    let mut methods = HashMap::default();
    for file in FileDescriptorSet::decode(pb::DESCRIPTORS)?.file {
        for service in &file.service {
            let name = format!("{}.{}", file.package(), service.name());
            for method in &service.method {
                let path: &str = format!("{name}/{}", method.name()).leak();
                let method = Method {
                    rpc: Rpc::new(path, methods.len()),
                    service: Service::named(&name).context("a service has no server")?,
                    streams_requests: method.client_streaming(),
                    streams_replies: method.server_streaming(),
                };
                methods.insert(path, method);
            }
        }
    }
    Ok(methods)
}
