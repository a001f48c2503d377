//! Redis behind a delay line. Distance should cost a call one round trip, and nothing more.

use crate::{
    harness::{
        callers::{Callers, prepare},
        load::Pace,
        shot::{Shot, messages, unary},
        site::at_distance,
        work::*,
    },
    lab::{CONNECTIONS, IN_FLIGHT, Lab, round_trip_ms},
    rivals::RedisBenchmark,
    row::Row,
    support::{Deployment, Proxy, millis},
};

const LARGE: usize = 64 * KIB;
const LARGE_KEYS: usize = 1000;

pub async fn run(lab: &Lab) -> Vec<Row> {
    let near = lab.deploy().await;
    prepare(&near, lab.keys().map(|n| write(n, SMALL))).await;
    prepare(&near, (0..LARGE_KEYS).map(|n| write(n, LARGE))).await;
    prepare(&near, (0..MIXED_KEYS).map(|n| write(n, mixed_size(n)))).await;
    let hit_or_miss = |n| if n % 2 == 0 { read(n, SMALL) } else { miss(n) };
    let hits = unary(lab.keys().map(|n| read(n, SMALL)));
    let half_misses = unary(lab.keys().map(hit_or_miss));
    let rates = async |deployment: &Deployment| {
        [
            lab.saturate(deployment, &hits).await.rate(),
            lab.saturate(deployment, &half_misses).await.rate(),
            lab.increments(deployment).await,
        ]
    };

    let (on_loopback, mut rows) = (rates(&near).await, Vec::new());
    for distance in [1, 5] {
        let (far, proxy) = at_distance(&near, millis(distance)).await;
        let round_trip = round_trip_ms(&proxy);
        let allowed = IN_FLIGHT as f64 / round_trip * 1e3;
        let names = ["Get", "Get, half of them misses", "Incr"];
        let mut here = Vec::new();
        for ((name, rate), near) in names.into_iter().zip(rates(&far).await).zip(on_loopback) {
            let row = Row::rate(name, rate).at_least(0.8);
            let row = row.note(format!("a round trip took {round_trip:.2} ms"));
            here.push(match allowed < near {
                true => row.against(format!("{IN_FLIGHT} a round trip"), allowed),
                false => row.against("loopback", near),
            });
        }
        here.push(beside_a_large_value(lab, &far).await);
        here.push(mixed_open_loop(lab, &far).await);
        if distance == 5 {
            here.extend(in_bulk(lab, &far, &proxy).await);
        }
        for mut row in here {
            row.name = format!("{distance} ms: {}", row.name);
            rows.push(row);
        }
    }
    rows
}

async fn beside_a_large_value(lab: &Lab, far: &Deployment) -> Row {
    let reads = |first_size| -> Vec<Shot> {
        unary(evenly(1000).map(|n| read(n, if n == 0 { first_size } else { SMALL })))
    };
    let without = lab.saturate(far, &reads(SMALL)).await.rate();
    let with = lab.saturate(far, &reads(MIB)).await.rate();
    let row = Row::rate("small Gets, with one key in 1,000 of 1 MiB", with * 0.999);
    row.against("without it", without).at_least(0.7)
}

async fn mixed_open_loop(lab: &Lab, far: &Deployment) -> Row {
    let callers = Callers::of(far, CONNECTIONS).await;
    let callers = callers.with_deadline(Some(millis(250)));
    let (shots, pace) = (unary(mixed_traffic()), Pace::PerSecond(10_000.0));
    let tally = callers.send(&shots, pace, lab.period()).await;
    let name = "p99 of mixed sizes, misses and writes, open loop at 10,000 a second";
    Row::new(name, tally.latency_ms(0.99), "ms").note(tally)
}

async fn in_bulk(lab: &Lab, far: &Deployment, proxy: &Proxy) -> [Row; 2] {
    const AHEAD: usize = 64;
    const MESSAGE: usize = 100;
    let beside_redis = async |name, rate, keys, value_size, in_flight| {
        let direct = RedisBenchmark {
            deployment: far,
            address: proxy.address(),
            keys,
            value_size,
            in_flight,
        };
        let direct = direct.run(lab.settings.time).await.rate;
        let rival = format!("redis-benchmark with {in_flight} in flight");
        Row::rate(name, rate).against(rival, direct).at_least(0.5)
    };

    let shots = messages(MESSAGE, lab.keys().map(|n| read(n, SMALL)));
    let callers = Callers::of(far, 1).await;
    let streamed = callers.stream(&shots, AHEAD, lab.period()).await;
    streamed.assert_no_failure_but(&["OVERLOADED"]);
    let shots = unary(evenly(LARGE_KEYS).map(|n| read(n, LARGE)));
    let large = lab.saturate(far, &shots).await.rate();
    let (streamed, keys) = (streamed.rate(), lab.settings.keys);
    [
        beside_redis(
            "Gets on one Pipeline",
            streamed,
            keys,
            SMALL,
            AHEAD * MESSAGE,
        )
        .await,
        beside_redis("Gets of 64 KiB", large, LARGE_KEYS, LARGE, IN_FLIGHT).await,
    ]
}
