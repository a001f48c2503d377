//! One server for many teams: a greedy neighbour, a crowd of waiters, and finding who is busy.

use std::{net::SocketAddr, time::Instant};

use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use crate::{
    harness::{
        callers::{Callers, prepare},
        load::{Pace, Period, Tally},
        shot::{Shot, batches, unary},
        usage::Usage,
        work::*,
    },
    lab::{Cores, Lab},
    row::Row,
    support::{Redis, requests::*},
};

pub async fn neighbours(lab: &Lab) -> Vec<Row> {
    let reads = || (0..10_000).map(|n| read(n, SMALL));
    let large = (0..16).flat_map(|n| [read(n, MIB), write(n, MIB)]);
    // The connections, and the calls in flight on them all.
    let loads = [
        ("1,000 busy connections", unary(reads()), 1000, 16_000),
        ("Batches of 10,000", batches(10_000, reads()), 4, 16),
        ("1 MiB values", unary(large), 4, 64),
        ("ranges of 50,000", unary([read_ranking(50_000)]), 4, 16),
    ];
    let seeded = lab.deploy().await;
    let (redis, quiet) = (&seeded.backend.nodes[0], seeded.neighbour());
    prepare(&seeded, (0..10_000).map(|n| write(n, SMALL))).await;
    prepare(&seeded, write_ranking(50_000)).await;
    for number in 0..16 {
        prepare(&seeded, [write(number, MIB)]).await;
    }
    prepare(&quiet, (0..10).map(|n| write(n, SMALL))).await;

    let (period, mut rows) = (Period::of(lab.settings.time * 2), Vec::new());
    for (name, shots, connections, in_flight) in loads {
        let greedy = seeded.replica().await;
        let callers = Callers::of(&greedy, connections).await;
        redis.run::<()>(("SLOWLOG", "RESET")).await;
        let (address, namespace) = (greedy.server.address(), quiet.namespace.clone());
        let quiet = spawn_blocking(move || call_quietly(address, &namespace, period));
        let theirs = callers
            .send(&shots, Pace::InFlight(in_flight), period)
            .await;

        let allowed = (2.0 * longest_command_ms(redis).await).max(20.0);
        for (call, tally) in ["Get", "MGet of 10"].into_iter().zip(quiet.await.unwrap()) {
            let name = format!("p99 of {call} beside {name}");
            let row = Row::new(name, tally.latency_ms(0.99), "ms").at_most(1.0);
            let row = row.against("20 ms, or twice the longest command", allowed);
            let row = row.provided(tally.failures.is_empty(), &tally);
            rows.push(row.note(format!("the neighbour: {theirs}")));
        }
    }
    rows
}

/// Has a thread of its own, so that making the neighbour's load does not delay it.
#[tokio::main(flavor = "current_thread")]
async fn call_quietly(address: SocketAddr, namespace: &str, period: Period) -> Vec<Tally> {
    let callers = Callers::at(address, 1).await;
    let callers = callers.with_header("tallybox-namespace", namespace);
    let calls = [unary([read(0, SMALL)]), unary([read_many(10)])];
    let send = |shots| callers.send(shots, Pace::PerSecond(200.0), period);
    join_all(calls.iter().map(|shots| send(shots))).await
}

/// Of those that took over 10 ms, which is what Redis logs.
async fn longest_command_ms(redis: &Redis) -> f64 {
    let log: Vec<Vec<redis::Value>> = redis.run(("SLOWLOG", "GET", -1)).await;
    let micros = log
        .iter()
        .map(|entry| redis::from_redis_value_ref::<f64>(&entry[2]).unwrap());
    micros.fold(0.0, f64::max) / 1e3
}

pub async fn waiters(lab: &Lab) -> Vec<Row> {
    const WAITERS: usize = 10_000;
    const FILLS: usize = 20;
    let deployment = lab.deploy().await;
    let clients: Vec<_> = (0..20).map(|_| deployment.client()).collect();
    let (loader, mut loads) = (deployment.client(), Vec::new());
    for (number, client) in (0..WAITERS).zip(clients.iter().cycle()) {
        let key = key("page", number);
        loads.push((loader.ok(patient_lease(&key)).await.lease, client, key));
    }
    let mut waits = Vec::new();
    for (_, client, key) in &loads {
        let (mut grpc, request) = (client.grpc(), patient_lease(key));
        waits.push(tokio::spawn(
            async move { grpc.get_or_lease(request).await },
        ));
    }
    deployment.wait_for_gauge("tallybox_waiters", WAITERS).await;

    // Long enough to take in whatever the server does once a second.
    let period = Period::of(lab.settings.time * 3);
    let cores = Cores::during(&deployment, period).await.await;
    let mut slowest = 0.0_f64;
    for ((lease, _, key), wait) in loads.iter().zip(waits).step_by(WAITERS / FILLS) {
        let start = Instant::now();
        assert!(loader.ok(fill(key, lease, key)).await.stored);
        assert_eq!(wait.await.unwrap().unwrap().get_ref().value, bytes(key));
        slowest = slowest.max(start.elapsed().as_secs_f64() * 1e3);
    }
    vec![
        Row::new("Redis's CPU", cores.redis * 100.0, "% of a core").at_most(5.0),
        Row::new("The server's CPU", cores.server * 100.0, "% of a core").at_most(5.0),
        Row::new("From Fill to its waiter, the slowest of 20", slowest, "ms").at_most(50.0),
    ]
}

pub async fn top(lab: &Lab) -> Vec<Row> {
    const TOP: &str = "tallybox.v1.AdminService/Top";
    if !lab.has_rpc(TOP).await {
        return Vec::new();
    }
    let deployment = lab.deploy().await;
    let usage = Usage::of_server(&deployment.server);
    let traffic = batches(100, zipf(5 * lab.settings.keys).map(miss));
    // The same calls on one key show what the server takes with nothing to rank.
    let one_key = batches(100, (0..100).map(|_| miss(0)));
    lab.saturate_with(&deployment, &one_key, 16).await;
    let before = usage.peak_mib();
    for part in traffic.chunks(traffic.len().div_ceil(3)) {
        lab.saturate_with(&deployment, part, 16).await;
    }

    let busiest: Vec<_> = (0..10).map(|rank| key("absent", rank)).collect();
    let ask = Shot::new(TOP, &(), move |reply: tallybox::pb::TopResponse| {
        let named = reply.by_calls.iter();
        Ok(named.filter(|entry| busiest.contains(&entry.key)).count())
    });
    let found = Callers::of(&deployment, 1)
        .await
        .call(0, &ask)
        .await
        .unwrap();
    vec![
        Row::new(
            "Of the true top ten, under Zipf traffic",
            found as f64,
            "keys",
        )
        .at_least(9.0),
        Row::new("Growth of peak memory", usage.peak_mib() - before, "MiB").at_most(8.0),
    ]
}
