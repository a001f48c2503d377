//! What a node says of itself.

use std::collections::HashMap;

use redis::{FromRedisValue, Value};

use crate::{
    backend::{connection::Node, fault::Fault},
    command::Command,
};

const OLDEST_MAJOR_VERSION: u32 = 7;

pub struct Greeting {
    pub clustered: bool,
    pub is_replica: bool,
}

/// Asks a node what it is, and refuses one that Tallybox cannot work with.
pub async fn greet(node: &Node) -> Result<Greeting, Fault> {
    // HELLO rather than INFO, which an ACL may deny.
    let hello: HashMap<String, Value> = node.ask(Command::keyless("HELLO")).await?;
    let field = |name| {
        hello
            .get(name)
            .and_then(|value| String::from_redis_value_ref(value).ok())
            .unwrap_or_default()
    };
    let (address, version, mode) = (node.address(), field("version"), field("mode"));
    let major = version
        .split('.')
        .next()
        .and_then(|major| major.parse::<u32>().ok());
    if major.is_some_and(|major| major < OLDEST_MAJOR_VERSION) {
        return Err(Fault::permanent(format!(
            "{address} is Redis {version}; 7.0 or newer is needed"
        )));
    }
    if mode == "sentinel" {
        return Err(Fault::permanent(format!(
            "{address} is a Sentinel; use a redis+sentinel:// URL"
        )));
    }
    Ok(Greeting {
        clustered: mode == "cluster",
        is_replica: field("role") == "replica",
    })
}
