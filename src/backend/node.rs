//! One Redis server, and each worker's links to it.

use std::{
    hash::{Hash, Hasher},
    sync::{Arc, OnceLock},
};

use opentelemetry::KeyValue;
use redis::{Cmd, ConnectionAddr, FromRedisValue, Value};

use super::{
    connector::{Cause, Connector},
    digest::stable_hash,
    link::{Fault, Link},
};

/// Which of a worker's connections a job takes. Large replies would delay the small ones.
#[derive(Clone, Copy)]
pub enum Lane {
    Quick,
    Bulk,
}

pub struct Node {
    pub address: ConnectionAddr,
    /// Stands for the address, on every replica of Tallybox.
    pub id: u64,
    /// The address as span attributes.
    pub attributes: Vec<KeyValue>,
    connector: Arc<Connector>,
    /// Each starts on first use, and so on the runtime of the worker that it belongs to.
    links: Vec<[OnceLock<Link>; 2]>,
    checks: OnceLock<Link>,
}

/// Nodes are told apart by their addresses.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Node {
    pub fn new(connector: Arc<Connector>, address: ConnectionAddr) -> Arc<Self> {
        let shared = |text: &str| Arc::<str>::from(text);
        let attributes = match &address {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                vec![
                    KeyValue::new("server.address", shared(host)),
                    KeyValue::new("server.port", i64::from(*port)),
                ]
            }
            path => vec![KeyValue::new("server.address", shared(&path.to_string()))],
        };
        let links = (0..connector.workers).map(|_| Default::default()).collect();
        Arc::new(Self {
            id: stable_hash(address.to_string()),
            address,
            attributes,
            connector,
            links,
            checks: OnceLock::new(),
        })
    }

    pub fn link(&self, worker: usize, lane: Lane) -> &Link {
        self.links[worker][lane as usize].get_or_init(|| self.spawn_link())
    }

    /// The host to assume for a node that this one names by its port alone.
    pub fn host(&self) -> &str {
        match &self.address {
            ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => host,
            _ => "localhost",
        }
    }

    /// Puts a question of the server's own, on a connection that no call shares.
    pub async fn ask<T: FromRedisValue>(&self, question: &Cmd) -> Result<T, Cause> {
        let ticket = self
            .checks
            .get_or_init(|| self.spawn_link())
            .submit(question.clone().into());
        let reply = ticket
            .answer()
            .await
            .map_err(Fault::into_cause)?
            .pop()
            .unwrap_or_default();
        let address = &self.address;
        match reply {
            Value::ServerError(error) => {
                let text = format!(
                    "{address} answered {} {}",
                    error.code(),
                    error.details().unwrap_or_default()
                );
                Err(match error.code() {
                    "NOPERM" => Cause::lasting(text),
                    // It cannot save to disk, and refuses PING along with the writes.
                    "MISCONF" => Cause::read_only(text),
                    _ => Cause::passing(text),
                })
            }
            reply => T::from_redis_value(reply)
                .map_err(|error| Cause::passing(format!("{address}: {error}"))),
        }
    }

    fn spawn_link(&self) -> Link {
        Link::spawn(self.connector.clone(), self.address.clone())
    }
}
