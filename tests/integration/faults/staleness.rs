//! Loaders that read a versioned source, and writers that change it and then invalidate, on two
//! replicas and a cluster. No read that begins after an invalidation may see the older version.

use std::cell::Cell;

use futures_util::future::join_all;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::sleep;
use tonic::{Code, Status};

use super::setting;
use crate::support::{requests::*, *};

const PRODUCTS: usize = 3;
const PAGES_PER_PRODUCT: usize = 3;
const READERS: u64 = 10;
const ROUTES: [Route; 3] = [Route::Unary, Route::Batch, Route::Pipeline];

#[derive(Default)]
struct Shop {
    replicas: Vec<Client>,
    /// Plain reads keep the promise only while Redis keeps the tags' indexes.
    evicts: bool,
    /// Each product's version in the source, and the latest whose invalidation has returned.
    versions: [Cell<u64>; PRODUCTS],
    invalidated: [Cell<u64>; PRODUCTS],
    hits: Cell<usize>,
    invalidations: Cell<usize>,
    is_closed: Cell<bool>,
}

fn page(product: usize, number: usize) -> String {
    format!("product:{product}:{number}")
}

fn tag(product: usize) -> String {
    format!("product:{product}")
}

impl Shop {
    fn client(&self, random: &mut StdRng) -> Client {
        let replica = self.replicas.choose(random).unwrap().clone();
        replica.through(*ROUTES.choose(random).unwrap())
    }

    async fn read(&self, random: &mut StdRng) -> Result<(), Status> {
        let product = random.random_range(0..PRODUCTS);
        let key = page(product, random.random_range(0..PAGES_PER_PRODUCT));
        let (floor, tag) = (self.invalidated[product].get(), tag(product));
        let check = |value: &[u8]| {
            let version: u64 = str::from_utf8(value).unwrap().parse().unwrap();
            assert!(
                version >= floor,
                "{key} is at {version}, after the invalidation of {floor}"
            );
            self.hits.set(self.hits.get() + 1);
        };
        if !self.evicts
            && let Some(tallybox::pb::get_response::Data::Value(value)) =
                self.client(random).call(get(&key)).await?.data
        {
            check(&value);
        }

        // Some loaders name their tag only once they have the lease, and some refresh.
        let tags_later = !self.evicts && random.random_ratio(1, 4);
        let tags = if tags_later {
            vec!["site"]
        } else {
            vec!["site", &tag]
        };
        let margin = if random.random_ratio(1, 8) {
            HOUR - millis(1)
        } else {
            secs(0)
        };
        let ask = get_or_lease(&key)
            .with_tags(&tags)
            .with_refresh_before(margin)
            .with_wait(millis(50));
        let answer = self.client(random).call(ask).await?;
        if answer.found {
            check(&answer.value);
        }
        if answer.lease.is_empty() {
            return Ok(());
        }
        if tags_later {
            self.client(random)
                .call(renew_lease(&key, &answer.lease).with_tags(&[&tag]))
                .await?;
        }
        let version = self.versions[product].get().to_string();
        sleep(millis(random.random_range(0..15))).await;
        self.client(random)
            .call(fill(&key, &answer.lease, &version).with_ttl(HOUR))
            .await
            .map(drop)
    }

    async fn write(&self, product: usize, random: &mut StdRng) -> Result<(), Status> {
        let (version, client) = (self.versions[product].get() + 1, self.client(random));
        self.versions[product].set(version);
        let pages: Vec<_> = (0..PAGES_PER_PRODUCT)
            .map(|number| page(product, number))
            .collect();
        match random.random_range(0..6) {
            0 => {
                _ = client
                    .call(del(&pages.iter().map(String::as_str).collect::<Vec<_>>()))
                    .await?
            }
            1 => {
                _ = client
                    .grpc()
                    .remove_prefix(remove_prefix(&tag(product)))
                    .await?
            }
            2 => _ = client.invalidate(&["site"]).await?,
            _ => _ = client.invalidate(&[&tag(product)]).await?,
        }
        self.invalidated[product].set(version);
        self.invalidations.set(self.invalidations.get() + 1);
        // Paced by hits, which a stream of invalidations would otherwise starve.
        let goal = self.hits.get() + random.random_range(0..30);
        let is_reached = async || self.is_closed.get() || self.hits.get() >= goal;
        eventually("reads hit", is_reached).await;
        Ok(())
    }

    /// Callers go on after the failures that the trouble explains.
    async fn repeat(&self, seed: u64, call: impl AsyncFn(&mut StdRng) -> Result<(), Status>) {
        let mut random = StdRng::seed_from_u64(setting("TALLYBOX_FAULT_SEED", 1) << 8 | seed);
        while !self.is_closed.get() {
            if let Err(status) = call(&mut random).await {
                assert!(
                    matches!(status.code(), Code::Unavailable | Code::ResourceExhausted),
                    "{status:?}"
                );
            }
        }
    }
}

/// `trouble` strikes again and again, until the history is long enough.
async fn check_history(args: &[&str], trouble: impl AsyncFn(&Deployment, &mut StdRng)) {
    let deployment = Deployment::start(Backend::cluster(args).await, Tallybox::launch()).await;
    let replica = deployment.replica().await;
    let shop = &Shop {
        replicas: vec![deployment.client(), replica.client()],
        evicts: !args.is_empty(),
        ..Shop::default()
    };
    let readers =
        (0..READERS).map(|seed| shop.repeat(seed, async |random| shop.read(random).await));
    let writers = (0..PRODUCTS).map(|product| {
        shop.repeat(READERS + product as u64, async move |random| {
            shop.write(product, random).await
        })
    });
    let troubles = async {
        let mut random = StdRng::seed_from_u64(setting("TALLYBOX_FAULT_SEED", 1));
        for round in 1..=10 * setting("TALLYBOX_FAULT_STRIKES", 1) as usize {
            trouble(&deployment, &mut random).await;
            let is_reached =
                async || shop.hits.get() > 100 * round && shop.invalidations.get() > 15 * round;
            eventually("reads hit and invalidations return", is_reached).await;
        }
        shop.is_closed.set(true);
    };
    tokio::join!(join_all(readers), join_all(writers), troubles);
}

#[tokio::test]
async fn nothing_is_stale_after_an_invalidation_while_slots_move() {
    check_history(&[], async |deployment, random| {
        let keys = eventually_some("a key is stored", async || {
            Some(deployment.stored_keys().await).filter(|keys| !keys.is_empty())
        });
        // A helper key's slot is that of its hash tag, which is text.
        let key = String::from_utf8_lossy(keys.await.choose(random).unwrap()).into_owned();
        let migration = deployment.backend.begin_migration(&key).await;
        migration.move_keys(1).await;
        sleep(millis(30)).await;
        migration.finish().await;
    })
    .await;
}

#[tokio::test]
async fn nothing_is_stale_after_an_invalidation_while_redis_evicts() {
    let evicted = Cell::new(0);
    check_history(
        &["--maxmemory-policy", "allkeys-random"],
        async |deployment, _| {
            // Ballast, then room for half of it: Redis evicts about half of all its keys.
            let mut total = 0;
            for node in &deployment.backend.nodes {
                let ballast =
                    "for i = 1, 40 do redis.pcall('SETRANGE', '{' .. i .. '}', 50000, 'x') end";
                let before: usize = node.info("used_memory").await.unwrap().parse().unwrap();
                node.run::<()>(("EVAL", ballast, 0)).await;
                let after: usize = node.info("used_memory").await.unwrap().parse().unwrap();
                for limit in [before.midpoint(after).min(after - 200_000), 0] {
                    node.run::<()>(("CONFIG", "SET", "maxmemory", limit)).await;
                    total += node
                        .info("evicted_keys")
                        .await
                        .unwrap()
                        .parse::<usize>()
                        .unwrap();
                }
            }
            evicted.set(total);
        },
    )
    .await;
    assert!(evicted.get() > 0);
}
