//! What tags cost a hit, and what it costs to invalidate them.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use tallybox::pb;

use crate::{
    harness::{
        callers::Callers,
        load::Pace,
        shot::{Step, unary},
        site::at_distance,
        work::*,
    },
    lab::{Lab, longest_hold, median, round_trip_ms},
    row::Row,
    support::{Call, DAY, Deployment, Route, millis, requests::*},
};

pub async fn run(lab: &Lab) -> Vec<Row> {
    if !lab.has_rpc("InvalidateTags").await {
        return Vec::new();
    }
    let mut rows = Vec::from(hits(lab).await);
    rows.push(among_many_keys(lab).await);
    rows.extend(large_tag(lab).await);
    rows.push(index_growth(lab).await);
    rows
}

fn tagged(number: usize, tags: &[&str]) -> pb::GetOrLeaseRequest {
    let mut request = get_or_lease(&key("page", number));
    request.tags = strings(tags);
    request
}

/// Leases and fills the entries of these numbers.
async fn load(deployment: &Deployment, numbers: Range<usize>, tags: &[&str], ttl: Duration) {
    let client = deployment.client().through(Route::Batch);
    for numbers in Vec::from_iter(numbers).chunks(500) {
        let leases = numbers.iter().map(|&n| tagged(n, tags).operation());
        let leases = client.outcomes(leases.collect()).await;
        let fills = numbers.iter().zip(leases).map(|(&n, lease)| {
            let lease = pb::GetOrLeaseRequest::response(lease.unwrap()).lease;
            let request = fill(&key("page", n), &lease, "").with_value(value(n, SMALL));
            request.with_ttl(ttl).operation()
        });
        for outcome in client.outcomes(fills.collect()).await {
            assert!(pb::FillRequest::response(outcome.unwrap()).stored);
        }
    }
}

/// Gives the seconds that it took.
async fn invalidate(deployment: &Deployment, tag: &str, entries: usize) -> f64 {
    let mut grpc = deployment.client().grpc();
    // The first call makes the connection.
    grpc.get(get("k")).await.unwrap();
    let (tags, start) = (strings(&[tag]), Instant::now());
    let reply = grpc
        .invalidate_tags(pb::InvalidateTagsRequest { tags })
        .await;
    assert_eq!(reply.unwrap().get_ref().deleted, entries as i64);
    start.elapsed().as_secs_f64()
}

async fn hits(lab: &Lab) -> [Row; 2] {
    const ENTRIES: usize = 10_000;
    const TAGS: [&str; 3] = ["product", "category", "shop"];
    let near = lab.deploy().await;
    load(&near, 0..ENTRIES, &TAGS, DAY).await;
    let hits = |tags| {
        let hit = |n| {
            Step::new("GetOrLease", tagged(n, tags), move |it| {
                it.value == value(n, SMALL)
            })
        };
        unary(evenly(ENTRIES).map(hit))
    };
    let (with, without) = (hits(&TAGS), hits(&[]));
    let rate = Row::rate(
        "A hit with three tags",
        lab.saturate(&near, &with).await.rate(),
    );
    let rate = rate.against("with none", lab.saturate(&near, &without).await.rate());

    let (far, proxy) = at_distance(&near, millis(5)).await;
    let callers = Callers::of(&far, 1).await;
    let alone = callers.send(&with, Pace::InFlight(1), lab.period()).await;
    alone.assert_no_failure_but(&[]);
    let time = Row::new(
        "The same, alone, with Redis 5 ms away",
        alone.latency_ms(0.5),
        "ms",
    );
    let time = time.against("one round trip", round_trip_ms(&proxy));
    [rate.at_least(0.5), time.at_most(1.5)]
}

async fn among_many_keys(lab: &Lab) -> Row {
    const FILLER: &str = "for i = 1, 1e4 do redis.call('SET', ARGV[1] .. i, i) end";
    let deployments = [lab.deploy().await, lab.deploy().await];
    for (deployment, keys) in deployments.iter().zip([10_000, 5 * lab.settings.keys]) {
        for part in 0..keys.div_ceil(10_000) {
            let fill = ("EVAL", FILLER, 0, deployment.stored(&format!("{part}:")));
            deployment.backend.nodes[0].run::<()>(fill).await;
        }
    }
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..31 {
        for (deployment, times) in deployments.iter().zip(&mut times) {
            load(deployment, 0..100, &["few"], DAY).await;
            times.push(invalidate(deployment, "few", 100).await * 1e3);
        }
    }
    let [few, many] = times.map(median);
    let name = format!(
        "InvalidateTags of 100 entries among {} keys",
        5 * lab.settings.keys
    );
    Row::new(name, many, "ms")
        .against("among 10,000", few)
        .at_most(1.2)
}

async fn large_tag(lab: &Lab) -> [Row; 2] {
    let (deployment, entries) = (lab.deploy().await, lab.settings.keys / 2);
    load(&deployment, 0..entries, &["all"], DAY).await;
    let invalidation = invalidate(&deployment, "all", entries);
    let (held, seconds) = longest_hold(&deployment.backend.nodes[0], invalidation).await;
    let name = format!("InvalidateTags of {entries} entries");
    [
        Row::rate(name, entries as f64 / seconds).at_least(100_000.0),
        Row::new("The longest that it holds Redis", held, "ms").at_most(10.0),
    ]
}

/// Entries live for a tenth of the run. The index is whatever sorted sets Redis holds.
async fn index_growth(lab: &Lab) -> Row {
    const COUNT: &str = "local indexed = 0
        for _, key in ipairs(redis.call('KEYS', '*')) do
          if redis.call('TYPE', key).ok == 'zset' then indexed = indexed + redis.call('ZCARD', key) end
        end
        return { indexed, #redis.call('KEYS', ARGV[1]) }";
    let (deployment, time) = (lab.deploy().await, lab.settings.time * 3);
    let (start, mut loaded) = (Instant::now(), 0);
    while start.elapsed() < time {
        load(&deployment, loaded..loaded + 20, &["busy"], time / 10).await;
        loaded += 20;
    }
    let count = ("EVAL", COUNT, 0, deployment.stored("page:*"));
    let (indexed, live): (f64, f64) = deployment.backend.nodes[0].run(count).await;
    let row = Row::new(
        "The index of a tag whose entries keep expiring",
        indexed,
        "entries",
    );
    let row = row.against("live entries", live).at_most(2.0);
    row.provided(indexed > 0.0, "no index was found")
}
