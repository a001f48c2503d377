//! Finds a deployment's topology: from a node itself, from a cluster's slot map, or from Sentinels.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use redis::{ConnectionAddr, FromRedisValue, Value, cmd};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    connector::{Cause, Connector},
    node::Node,
    topology::Topology,
};
use crate::config::RedisUrl;

const OLDEST_MAJOR_VERSION: u32 = 7;

/// How long one node gets to answer before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(50);

/// How long the other Sentinels get after the first has answered.
const SECOND_OPINIONS: Duration = Duration::from_millis(150);

/// Sentinels agree on a new epoch within seconds. An older one seen after this long means that
/// they were set up afresh.
const EPOCH_MEMORY: Duration = Duration::from_secs(10);

/// A deposed primary goes on taking writes that it will lose, and nothing but a Sentinel tells.
const SENTINEL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Discovery {
    pub connector: Arc<Connector>,
    source: Source,
    /// Every data node known, replicas included, so that an address always gives the same links.
    nodes: Mutex<Vec<Arc<Node>>>,
}

enum Source {
    Seed(Arc<Node>),
    Sentinels {
        sentinels: Vec<Arc<Node>>,
        primary_name: String,
        newest: Mutex<Option<(u64, Instant)>>,
    },
}

impl Discovery {
    pub fn new(url: &RedisUrl, connector: Connector) -> Self {
        let connector = Arc::new(connector);
        let (source, nodes) = match &url.sentinels {
            None => {
                let seed = Node::new(connector.clone(), url.info.addr().clone());
                (Source::Seed(seed.clone()), vec![seed])
            }
            Some(named) => {
                let connector = Arc::new(connector.for_sentinels());
                let node = |address: &ConnectionAddr| Node::new(connector.clone(), address.clone());
                let sentinels = named.addresses.iter().map(node).collect();
                (
                    Source::Sentinels {
                        sentinels,
                        primary_name: named.primary_name.clone(),
                        newest: Mutex::default(),
                    },
                    Vec::new(),
                )
            }
        };
        Self {
            connector,
            source,
            nodes: Mutex::new(nodes),
        }
    }

    /// How often to fetch the topology when nothing is amiss.
    pub fn interval(&self, health_interval: Duration) -> Duration {
        match self.source {
            Source::Seed(_) => health_interval,
            Source::Sentinels { .. } => health_interval.min(SENTINEL_INTERVAL),
        }
    }

    /// The node at an address that `informant` gave. An empty host means the informant's own.
    pub fn node(&self, informant: &Node, host: &str, port: u16) -> Arc<Node> {
        let host = if matches!(host, "" | "?") {
            informant.host()
        } else {
            host
        };
        let address = self.connector.address(host, port);
        let mut nodes = self.nodes.lock();
        nodes
            .iter()
            .find(|node| node.address == address)
            .cloned()
            .unwrap_or_else(|| {
                let node = Node::new(self.connector.clone(), address);
                nodes.push(node.clone());
                node
            })
    }

    pub async fn topology(&self) -> Result<Topology, Cause> {
        let (topology, members) = match &self.source {
            Source::Seed(seed) => {
                let known = self.nodes.lock().clone();
                let (topology, mut members) =
                    first_answer(known, |node| self.ask_node(node, seed)).await?;
                // The URL's name may come to stand for a whole new set of nodes.
                if !members.iter().any(|member| Arc::ptr_eq(member, seed)) {
                    members.push(seed.clone());
                }
                (topology, members)
            }
            Source::Sentinels {
                sentinels,
                primary_name,
                newest,
            } => {
                let (epoch, primary) = self.ask_sentinels(sentinels, primary_name).await?;
                let mut newest = newest.lock();
                if newest
                    .is_some_and(|(known, seen)| epoch < known && seen.elapsed() < EPOCH_MEMORY)
                {
                    return Err(Cause::passing(
                        "the Sentinels that answer have not heard of the last failover",
                    ));
                }
                *newest = Some((epoch, Instant::now()));
                (Topology::single(primary.clone()), vec![primary])
            }
        };
        *self.nodes.lock() = members;
        Ok(topology)
    }

    /// The topology as one node sees it, and every node in it.
    async fn ask_node(
        &self,
        node: Arc<Node>,
        seed: &Arc<Node>,
    ) -> Result<(Topology, Vec<Arc<Node>>), Cause> {
        if !greet(&node).await?.clustered {
            // A member's address may have passed to some other Redis.
            if !Arc::ptr_eq(&node, seed) {
                return Err(Cause::passing(format!(
                    "{} has left the cluster",
                    node.address
                )));
            }
            return Ok((Topology::single(node.clone()), vec![node]));
        }
        let (mut ranges, mut members) = (Vec::new(), Vec::<Arc<Node>>::new());
        for range in node
            .ask::<Vec<Vec<Value>>>(cmd("CLUSTER").arg("SLOTS"))
            .await?
        {
            let malformed =
                || Cause::passing(format!("{} gave a malformed slot map", node.address));
            let [Value::Int(first), Value::Int(last), servers @ ..] = &range[..] else {
                return Err(malformed());
            };
            for (place, server) in servers.iter().enumerate() {
                let Some([host, Value::Int(port), ..]) = server.as_sequence() else {
                    return Err(malformed());
                };
                let member = self.node(
                    &node,
                    &String::from_redis_value_ref(host).unwrap_or_default(),
                    *port as u16,
                );
                if place == 0 {
                    ranges.push((*first as u16..=*last as u16, member.clone()));
                }
                if !members.iter().any(|known| Arc::ptr_eq(known, &member)) {
                    members.push(member);
                }
            }
        }
        if ranges.is_empty() {
            return Err(Cause::passing(format!(
                "{} is in cluster mode, but no slots are assigned",
                node.address
            )));
        }
        Ok((Topology::cluster(ranges), members))
    }

    /// The primary of the highest epoch that any Sentinel knows.
    async fn ask_sentinels(
        &self,
        sentinels: &[Arc<Node>],
        name: &str,
    ) -> Result<(u64, Arc<Node>), Cause> {
        let mut answers: FuturesUnordered<_> = sentinels
            .iter()
            .map(|sentinel| self.ask_sentinel(sentinel, name))
            .collect();
        let mut best = first_success(&mut answers).await?;
        let deadline = Instant::now() + SECOND_OPINIONS;
        while let Ok(Some(answer)) = timeout_at(deadline, answers.next()).await {
            best = answer
                .ok()
                .filter(|(epoch, _)| *epoch > best.0)
                .unwrap_or(best);
        }
        Ok(best)
    }

    async fn ask_sentinel(&self, sentinel: &Node, name: &str) -> Result<(u64, Arc<Node>), Cause> {
        // The epoch first: a failover in between then pairs an old epoch with the new address,
        // which is harmless, and never the new epoch with the old address.
        let state: HashMap<String, String> = sentinel
            .ask(cmd("SENTINEL").arg("MASTER").arg(name))
            .await?;
        let (host, port): (String, u16) = sentinel
            .ask(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name))
            .await?;
        let epoch = state
            .get("config-epoch")
            .and_then(|epoch| epoch.parse().ok())
            .unwrap_or_default();
        Ok((epoch, self.node(sentinel, &host, port)))
    }
}

pub struct Greeting {
    pub clustered: bool,
    pub is_replica: bool,
}

/// Asks a node what it is, and refuses one that Tallybox cannot work with.
pub async fn greet(node: &Node) -> Result<Greeting, Cause> {
    // HELLO rather than INFO, which an ACL without @dangerous denies.
    let hello: HashMap<String, Value> = node.ask(&cmd("HELLO")).await?;
    let field = |name| {
        hello
            .get(name)
            .and_then(|value| String::from_redis_value_ref(value).ok())
            .unwrap_or_default()
    };
    let (address, version, mode) = (&node.address, field("version"), field("mode"));
    let major = version
        .split('.')
        .next()
        .and_then(|major| major.parse::<u32>().ok());
    if major.is_some_and(|major| major < OLDEST_MAJOR_VERSION) {
        return Err(Cause::lasting(format!(
            "{address} is Redis {version}; 7.0 or newer is needed"
        )));
    }
    if mode == "sentinel" {
        return Err(Cause::lasting(format!(
            "{address} is a Sentinel; use a redis+sentinel:// URL"
        )));
    }
    Ok(Greeting {
        clustered: mode == "cluster",
        is_replica: field("role") == "replica",
    })
}

/// Asks the nodes in random order, each a little later than the last, until one answers.
pub async fn first_answer<T, F>(
    mut nodes: Vec<Arc<Node>>,
    ask: impl Fn(Arc<Node>) -> F,
) -> Result<T, Cause>
where
    F: Future<Output = Result<T, Cause>>,
{
    nodes.shuffle(&mut rand::rng());
    let in_turn = |(node, turn)| {
        let answer = ask(node);
        async move {
            sleep(HEAD_START * turn).await;
            answer.await
        }
    };
    first_success(&mut nodes.into_iter().zip(0..).map(in_turn).collect()).await
}

async fn first_success<T>(
    answers: &mut FuturesUnordered<impl Future<Output = Result<T, Cause>>>,
) -> Result<T, Cause> {
    let mut failure = Cause::passing("no node is known");
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(answer) => return Ok(answer),
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}
