//! The servers of one round, and how each fault strikes them.

use std::time::Instant;

use futures_util::future::join_all;
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};

use super::{Fault, load::TAGS, timings::Timings};
use crate::support::{
    Backend, Client, Launch, Proxy, QUICK_FAILURE, QUICK_SENTINEL, Tallybox, eventually_some,
    free_port, requests::incr,
};

/// How many calls are timed before each strike, and again in an outage.
const CALLS_TIMED: usize = 6;

pub struct Stage {
    fault: Fault,
    replicas: Vec<Replica>,
    proxy: Option<Proxy>,
    backend: Backend,
}

/// A Tallybox that comes back at the same address.
struct Replica {
    launch: Launch,
    server: Tallybox,
    client: Client,
}

impl Stage {
    pub async fn set_for(fault: Fault) -> Self {
        let backend = match fault {
            Fault::Restart => {
                Backend::standalone(&["--appendonly", "yes", "--appendfsync", "always"]).await
            }
            Fault::Reshard => Backend::cluster(&[]).await,
            Fault::ClusterFailover => Backend::cluster_with_replicas(&QUICK_FAILURE).await,
            Fault::SentinelFailover | Fault::SentinelPrimaryKilled => {
                Backend::sentinel(&[], QUICK_SENTINEL).await
            }
            _ => Backend::standalone(&[]).await,
        };
        let proxy = match fault {
            Fault::LostReply | Fault::SilentConnection => {
                Some(Proxy::to(backend.nodes[0].address()).await)
            }
            _ => None,
        };
        let url = proxy.as_ref().map_or(backend.url(), |proxy| {
            format!("redis://{}", proxy.address())
        });

        let mut launch = Tallybox::launch().flag("--redis-url", url);
        if !fault.is_unnoticeable() {
            // Recovery is timed with the default.
            launch = launch.without("--redis-timeout");
        }
        let replicas = join_all([(); 2].map(async |()| {
            let launch = launch
                .clone()
                .flag("--listen", format!("127.0.0.1:{}", free_port()));
            let server = launch.start().await;
            Replica {
                launch,
                client: server.client(),
                server,
            }
        }))
        .await;
        Self {
            fault,
            replicas,
            proxy,
            backend,
        }
    }

    pub fn clients(&self) -> Vec<Client> {
        self.replicas
            .iter()
            .map(|replica| replica.client.clone())
            .collect()
    }

    pub async fn count_in_redis(&self, key: &str) -> usize {
        let stored = format!("default:{key}");
        let count = eventually_some("Redis answers", async || {
            // Asked each time, since a node may not have heard of the failover yet.
            let owner = self.backend.owner(&stored).await;
            owner.try_run::<Option<_>>(("GET", &stored)).await.ok()
        });
        count.await.unwrap_or(0)
    }

    /// Strikes once, waits until both replicas serve again, and repairs the servers. `keys` are
    /// those in use after each hash tag.
    pub async fn strike(&mut self, random: &mut StdRng, timings: &mut Timings, keys: &[&str]) {
        let tag = *TAGS.choose(random).unwrap();
        let victim = self.backend.index_of_owner(tag).await;
        self.time_calls("a call before the fault", timings).await;
        let struck = Instant::now();
        let mut switched = None;

        match self.fault {
            Fault::LostReply => {
                let proxy = self.proxy.as_ref().unwrap();
                for key in keys {
                    proxy.lose_reply_to(&format!("{tag}{key}"));
                    proxy.wait_for_loss().await;
                }
            }
            Fault::SilentConnection => self.proxy.as_ref().unwrap().silence_connections(),
            Fault::PausedRedis => {
                self.backend.nodes[victim].pause();
                self.observe_outage(timings).await;
                self.backend.nodes[victim].resume();
            }
            Fault::Restart => {
                self.backend.nodes[victim].kill().await;
                self.observe_outage(timings).await;
                self.backend.nodes[victim].restart().await;
            }
            Fault::ScriptFlush => self.backend.nodes[victim].run(("SCRIPT", "FLUSH")).await,
            Fault::Reshard => {
                for tag in TAGS {
                    self.backend.begin_migration(tag).await.finish().await;
                }
            }
            Fault::ClusterFailover => self.backend.fail_over_shard(victim).await,
            Fault::SentinelFailover => {
                switched = Some(
                    self.backend
                        .switch_master(self.backend.order_failover())
                        .await,
                )
            }
            Fault::SentinelPrimaryKilled => {
                switched = Some(
                    self.backend
                        .switch_master(self.backend.nodes[victim].kill())
                        .await,
                );
            }
            Fault::KilledTallybox => {
                let replica = &mut self.replicas[random.random_range(0..2)];
                replica.server.kill().await;
                replica.server = replica.launch.start().await;
            }
        }

        let over = switched.unwrap_or_else(Instant::now);
        let probes = self
            .replicas
            .iter()
            .map(|replica| self.first_good_write(&replica.client, tag));
        let recovered = join_all(probes).await.into_iter().max().unwrap();
        let what = if switched.is_some() {
            "from +switch-master to the move"
        } else {
            "from the fault's end to service"
        };
        timings.record(what, over, recovered);

        if self.fault.can_lose_writes() {
            timings.record("from the fault's start to service", struck, recovered);
            self.backend.rejoin(victim).await;
        }
    }

    /// Waits until both replicas know that Redis is down, and times some calls.
    async fn observe_outage(&self, timings: &mut Timings) {
        let began = Instant::now();
        for replica in &self.replicas {
            replica.server.wait_until_serving(false).await;
        }
        timings.record(
            "from the fault's start to NOT_SERVING",
            began,
            Instant::now(),
        );

        self.time_calls("a call while Redis is known to be down", timings)
            .await;
    }

    async fn time_calls(&self, what: &'static str, timings: &mut Timings) {
        for replica in self.replicas.iter().cycle().take(CALLS_TIMED) {
            let sent = Instant::now();
            _ = replica.client.call(incr("timed")).await;
            timings.record(what, sent, Instant::now());
        }
    }

    /// When the first write was acknowledged that the current primary of `tag` really holds.
    async fn first_good_write(&self, client: &Client, tag: &str) -> Instant {
        eventually_some("a write reaches the primary", async || {
            let key = format!("{tag}probe-{}", rand::random::<u64>());
            client.call(incr(&key)).await.ok()?;
            let acknowledged = Instant::now();
            (self.count_in_redis(&key).await == 1).then_some(acknowledged)
        })
        .await
    }
}
