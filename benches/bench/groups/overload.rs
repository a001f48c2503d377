//! Callers that offer more than the server can do, and do not slow down.

use std::{thread, time::Duration};

use tokio::time::sleep;

use crate::{
    harness::{
        callers::{Callers, prepare},
        load::{Pace, Period},
        shot::{Shot, batches, unary},
        usage::{OVERLOAD_MIB, Usage},
        work::*,
    },
    lab::{Lab, Sample},
    row::Row,
    support::{Deployment, eventually, millis},
};

const DEADLINE: Duration = millis(250);
const CONNECTIONS: usize = 16;
const SUBJECTS: usize = 10_000;
const BATCH: usize = 100;
const TOO_LITTLE: &str = "the load fell behind, and was no overload";

/// A closed loop of this many calls keeps the server busy, and makes no call wait long.
const TO_FIND_CAPACITY: usize = 64;

pub async fn goodput(lab: &Lab) -> Vec<Row> {
    let ranges = unary([read_ranking(200)]);
    let charges = unary(evenly(SUBJECTS).map(|n| charge(n, 16)));
    let reads = batches(BATCH, lab.keys().map(|n| read(n, SMALL)));
    let loads = [
        ("ZRange of 200", ranges, 1),
        ("RateLimit of 16 rules", charges, 1),
        ("Gets in Batches of 100", reads, BATCH),
    ];
    let deployment = lab.deploy().await;
    prepare(&deployment, write_ranking(200)).await;
    prepare(&deployment, lab.keys().map(|n| write(n, SMALL))).await;

    let mut rows = Vec::new();
    for (name, shots, operations) in loads {
        let capacity = lab
            .saturate_with(&deployment, &shots, TO_FIND_CAPACITY)
            .await;
        let calls = capacity.rate() / operations as f64;
        let offer = async |times: f64, deadline| {
            let (sample, peak) = flood(lab, &deployment, &shots, times * calls, deadline).await;
            let (offered, load) = (sample.tally.offered() / calls, sample.cores.load);
            let note = format!("offered {offered:.1}×, load on {load:.2} cores, {peak:.0} MiB");
            let note = format!("{note}; {}", sample.tally);
            let explain = move |row: Row| row.note(note).provided(offered > 1.2, TOO_LITTLE);
            (sample, explain)
        };
        for (times, share) in [(1.3, 0.9), (3.0, 0.8), (10.0, 0.6)] {
            let (sample, explain) = offer(times, Some(DEADLINE)).await;
            let left = share_left(&capacity, &sample);
            let against = format!("capacity × {left:.2} for the cores left");
            let row = Row::rate(format!("{name} at {times}×, in time"), sample.rate());
            let row = row.against(against, capacity.rate() * left).at_least(share);
            rows.push(explain(row));
        }
        let (Sample { tally, .. }, explain) = offer(3.0, None).await;
        let name = format!("{name} at 3× with no deadline, p99 of the admitted");
        let row = Row::new(name, tally.latency_ms(0.99), "ms").at_most(100.0);
        rows.push(explain(row));
    }
    rows
}

/// How much of the CPU that the server and Redis used at capacity the load still leaves to them.
fn share_left(capacity: &Sample, overloaded: &Sample) -> f64 {
    let left = thread::available_parallelism().unwrap().get() as f64 - overloaded.cores.load;
    (left / (capacity.cores.server + capacity.cores.redis)).min(1.0)
}

/// Offers the calls to a new server, and gives its peak memory too.
async fn flood(
    lab: &Lab,
    deployment: &Deployment,
    shots: &[Shot],
    rate: f64,
    deadline: Option<Duration>,
) -> (Sample, f64) {
    let deployment = deployment.replica().await;
    let callers = Callers::of(&deployment, CONNECTIONS).await;
    let (callers, period) = (callers.with_deadline(deadline), long_period(lab));
    let load = callers.send(shots, Pace::PerSecond(rate), period);
    let sample = Sample::of(&deployment, period, load).await;
    (sample, Usage::of_server(&deployment.server).peak_mib())
}

/// Its warm-up lets the queues fill, which the first calls do not suffer from.
fn long_period(lab: &Lab) -> Period {
    Period {
        warm_up: lab.settings.time,
        measured: lab.settings.time * 3 / 2,
    }
}

pub async fn memory(lab: &Lab) -> Vec<Row> {
    let heavy = |n| match n % 100 {
        0 => write(0, MIB),
        1 => read(0, MIB),
        _ => charge(n, 16),
    };
    let (deployment, shots) = (lab.deploy().await, unary(evenly(1000).map(heavy)));
    prepare(&deployment, [write(0, MIB)]).await;
    let capacity = lab
        .saturate_with(&deployment, &shots, TO_FIND_CAPACITY)
        .await;

    let (redis, mut rows) = (&deployment.backend.nodes[0], Vec::new());
    for (state, is_frozen) in [("up", false), ("frozen", true)] {
        for (patience, deadline) in [("deadlines", Some(DEADLINE)), ("no deadlines", None)] {
            let freeze = async {
                if is_frozen {
                    wait_for_load(&deployment).await;
                    redis.pause();
                    sleep(long_period(lab).whole()).await;
                    redis.resume();
                }
            };
            let load = flood(lab, &deployment, &shots, 3.0 * capacity.rate(), deadline);
            let ((sample, peak), ()) = tokio::join!(load, freeze);
            let name = format!("RateLimit and 1 MiB values at 3×, {patience}, Redis {state}");
            let row = Row::new(name, peak, "MiB").at_most(OVERLOAD_MIB);
            rows.push(row.note(sample.tally));
        }
    }
    rows
}

/// Waits until a large value has reached Redis, so that the server is frozen out in mid-load.
async fn wait_for_load(deployment: &Deployment) {
    let bytes = async || {
        let received = deployment.backend.nodes[0].info("total_net_input_bytes");
        received.await.unwrap().parse::<usize>().unwrap()
    };
    let before = bytes().await;
    eventually("the load begins", async || bytes().await > before + MIB).await;
}
