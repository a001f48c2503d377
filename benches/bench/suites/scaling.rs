//! Whether an item costs more in a larger request, and whether load is shared evenly.

use std::{collections::HashSet, time::Instant};

use anyhow::{Result, ensure};
use tallybox::pb;

use crate::{
    lab::{Lab, Route, Trial},
    load::{
        Load, Shape, Tally,
        clients::{Generated, channel},
        grpc::Wire,
    },
    options::Options,
    report::{self, Target, number},
    sample::{
        Figure::{RedisCpu, ServerCpu},
        Meter, Sample, median,
    },
    servers::{Setup, Tallybox},
    store::Store,
    work::catalog::{GET, HGET_ALL, MGET, ZRANGE, ZRANGE_BY_SCORE},
};

/// No more, give or take the noise between rounds.
const NO_DEARER: Target = Target::AtMost(1.1);
const EVENLY: Target = Target::AtLeast(0.8);
const SIZES: [usize; 2] = [100, 1000];

/// For a size, its number of items, and what one of them costs the server and Redis.
type Cost = (usize, [f64; 2]);

pub async fn run(options: &Options) -> Result<()> {
    let mut costs = requests(options).await?;
    for (name, walk) in [("Scan", Walk::Scan), ("RemovePrefix", Walk::RemovePrefix)] {
        if options.selects(name) {
            let small = walk.cost(options, options.keys.div_ceil(10)).await?;
            costs.push((name, [small, walk.cost(options, options.keys).await?]));
        }
    }
    let columns = [
        "Work",
        "Items",
        "Server µs",
        "Redis µs",
        "Items",
        "Server µs",
        "Redis µs",
        "Ratio",
        "Target",
        "",
    ];
    let cells = |(name, [small, large]): (&str, [Cost; 2])| {
        let figures = [small, large]
            .map(|(items, [server, redis])| [items as f64, server, redis].map(number));
        let total = |(_, [server, redis]): Cost| server + redis;
        [
            &[name.to_owned()],
            figures.as_flattened(),
            &NO_DEARER.judge(total(large) / total(small)),
        ]
        .concat()
    };
    let title = "CPU of the server and Redis for an item, at ten times the size";
    report::table(title, &columns, costs.into_iter().map(cells));

    let mut rows = Vec::new();
    let pairs: [(_, &[_]); 2] = [
        ("Two workers", &[Setup::TwoWorkers]),
        ("Two replicas", &[Setup::Plain, Setup::Plain]),
    ];
    for (name, setups) in pairs.into_iter().filter(|it| options.selects(it.0)) {
        let judged = EVENLY.judge(balance(options, setups).await?);
        rows.push([&[name.to_owned()], &judged[..]].concat());
    }
    let columns = [
        "Unary Gets on",
        "CPU of the idler to the busier",
        "Target",
        "",
    ];
    report::table("Sharing load", &columns, rows);
    Ok(())
}

async fn requests(options: &Options) -> Result<Vec<(&'static str, [Cost; 2])>> {
    let get = Trial::of(GET.small(options.keys));
    let mut rows = vec![
        ("Batch", SIZES.map(|size| get.by(Route::Batch(size)))),
        ("Pipeline", SIZES.map(|size| get.by(Route::Pipeline(size)))),
    ];
    for work in [&MGET, &ZRANGE, &ZRANGE_BY_SCORE, &HGET_ALL] {
        rows.push((
            work.name,
            SIZES.map(|size| Trial::of(work.sized(size, options.keys))),
        ));
    }
    rows.retain(|(name, _)| options.selects(name));
    for trial in rows.iter_mut().flat_map(|(_, trials)| trials) {
        trial.shape = Shape::new(4, 4);
    }

    let trials: Vec<_> = rows.iter().flat_map(|(_, trials)| *trials).collect();
    let mut lab = Lab::open(options, None).await?;
    let results = lab.measure(&trials, options.rounds()).await?;
    let cost = |trial: Trial| match trial.route {
        Route::Batch(size) | Route::Pipeline(size) => (size, cpu(results.of(&trial))),
        _ => (
            trial.workload.size,
            cpu(results.of(&trial)).map(|cost| cost / trial.workload.size as f64),
        ),
    };
    Ok(rows
        .iter()
        .map(|(name, trials)| (*name, trials.map(cost)))
        .collect())
}

fn cpu(sample: Sample) -> [f64; 2] {
    [sample[ServerCpu], sample[RedisCpu]]
}

/// A pass over every key under a prefix.
#[derive(Clone, Copy)]
enum Walk {
    Scan,
    RemovePrefix,
}

impl Walk {
    /// Each round has a Redis that holds nothing else, because a walk visits all of its keys.
    async fn cost(self, options: &Options, keys: usize) -> Result<Cost> {
        let workload = GET.small(keys);
        let mut costs = Vec::new();
        for _ in 0..options.rounds() {
            let mut store = Store::standalone(options).await?;
            store.fill(workload).await?;
            let server = Tallybox::start(options, &store.redis, Setup::Plain)
                .await?
                .process;
            let mut client = Generated::new(channel(server.address).await?);
            // Opens the server's connections, which is no cost of an item.
            scan(&mut client, "absent").await?;

            let meter = Meter::new(Some(server.pid()), store.redis.pids())?;
            let (sample, found) = meter.watch(self.over(client, workload.prefix())).await?;
            ensure!(found == keys, "a walk found {found} of {keys} keys");
            costs.push(cpu(sample));
        }
        Ok((
            keys,
            [0, 1].map(|part| median(costs.iter().map(|cost| cost[part]))),
        ))
    }

    async fn over(self, mut client: Generated, prefix: String) -> Result<Tally> {
        let start = Instant::now();
        let operations = match self {
            Self::Scan => scan(&mut client, &prefix).await?,
            Self::RemovePrefix => {
                let request = pb::RemovePrefixRequest {
                    prefix,
                    ..Default::default()
                };
                client.remove_prefix(request).await?.get_ref().deleted as usize
            }
        };
        Ok(Tally {
            operations,
            elapsed: start.elapsed(),
            latency: [f64::NAN; 3],
        })
    }
}

async fn scan(client: &mut Generated, prefix: &str) -> Result<usize> {
    let mut keys = HashSet::new();
    let mut request = pb::ScanRequest {
        prefix: prefix.to_owned(),
        ..Default::default()
    };
    loop {
        let page = client.scan(request.clone()).await?.into_inner();
        keys.extend(page.keys);
        if page.next_page_token.is_empty() {
            return Ok(keys.len());
        }
        request.page_token = page.next_page_token;
    }
}

/// Compares two servers, or else the two busiest threads of one.
async fn balance(options: &Options, setups: &[Setup]) -> Result<f64> {
    let workload = GET.small(options.keys);
    let mut store = Store::standalone(options).await?;
    store.fill(workload).await?;
    let mut ratios = Vec::new();
    for _ in 0..options.rounds() {
        let mut servers = Vec::new();
        for setup in setups {
            servers.push(
                Tallybox::start(options, &store.redis, *setup)
                    .await?
                    .process,
            );
        }
        let addresses: Vec<_> = servers.iter().map(|server| server.address).collect();
        let wire = Wire::open(&addresses, None, Shape::DEFAULT).await?;
        wire.unary(workload).run(options.duration).await?;

        let mut times = match &servers[..] {
            [server] => server.pid().thread_times()?,
            _ => servers
                .iter()
                .map(|it| it.pid().cpu_time())
                .collect::<Result<_>>()?,
        };
        times.sort_by(|a, b| b.cmp(a));
        ratios.push(
            times
                .get(1)
                .map_or(0.0, |idler| idler.div_duration_f64(times[0])),
        );
    }
    Ok(median(ratios))
}
