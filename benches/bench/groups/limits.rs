//! Bounded counters, policies and locks, each beside the plainer call that it builds on.

use futures_util::future::try_join_all;
use tallybox::pb;

use crate::{
    harness::{
        callers::Callers,
        load::{Pace, drive},
        shot::{Shot, Step, unary},
        work::*,
    },
    lab::{CONNECTIONS, IN_FLIGHT, Lab, Sample},
    row::Row,
    support::{DAY, Deployment, proto, requests::*},
};

const PLACES: usize = 10_000;

pub async fn run(lab: &Lab) -> Vec<Row> {
    let deployment = lab.deploy().await;
    let charges = unary(lab.keys().map(|n| charge(n, 1)));
    let plain = lab.saturate(&deployment, &charges).await;
    let mut rows = vec![Row::rate("RateLimit", plain.rate())];
    if !lab.has_rpc("Acquire").await {
        return rows;
    }
    rows.extend(policies(lab, &deployment).await);

    for (spread, keys) in [("a hot key", 1), ("many keys", lab.settings.keys)] {
        let rate = async |step: fn(usize) -> Step| {
            let shots = unary(evenly(keys).map(step));
            lab.saturate(&deployment, &shots).await.rate()
        };
        let row = Row::rate(format!("Bounded Incr on {spread}"), rate(bounded).await);
        rows.push(
            row.against("IncrFixedWindow", rate(count_in_window).await)
                .at_least(0.85),
        );
    }

    let two_charges = 2.0 * plain.redis_micros();
    let lock = |caller| place(&key("lock", caller), caller, 1);
    let alone = hold_and_release(lab, &deployment, lock).await;
    // The callers take the last of the places, and the others stay held.
    let shared = |holder| place("semaphore", holder, PLACES);
    let callers = Callers::of(&deployment, 1).await;
    for holders in Vec::from_iter(IN_FLIGHT..PLACES).chunks(IN_FLIGHT) {
        let take = async |&holder| callers.call(0, &shared(holder)[0]).await;
        try_join_all(holders.iter().map(take)).await.unwrap();
    }
    let crowded = hold_and_release(lab, &deployment, shared).await;
    for (name, micros, times) in [("uncontended", alone, 1.0), ("10,000 held", crowded, 2.0)] {
        let row = Row::new(
            format!("Redis's CPU for Acquire and Release, {name}"),
            micros,
            "µs",
        );
        rows.push(
            row.against("two RateLimit calls", two_charges)
                .at_most(times),
        );
    }
    rows
}

fn bounded(number: usize) -> Step {
    let mut request = incr(&key("stock", number));
    (request.min, request.max) = (Some(0), Some(AMPLE));
    Step::new("Incr", request, |reply| reply.value > 0 && !reply.refused)
}

async fn policies(lab: &Lab, deployment: &Deployment) -> Vec<Row> {
    let table = format!("namespaces.{}.policies", deployment.namespace);
    let config = format!(
        "[[{table}.named]]\nname = 'daily'\nlimit = {AMPLE}\nperiod = '1d'\n\
         [[{table}.calendar]]\nname = 'monthly'\nlimit = {AMPLE}\n\
         calendar = {{ unit = 'month', time_zone = 'Europe/Berlin' }}"
    );
    let deployment = deployment
        .replica_with(|launch| launch.config(config))
        .await;
    let mut rows = Vec::new();
    for policy in ["named", "calendar"] {
        let by_policy = |number| {
            let mut request = rate_limit(&key(policy, number), &[]);
            request.policy = policy.to_owned();
            allowed(request)
        };
        let sample = lab
            .saturate(&deployment, &unary(lab.keys().map(by_policy)))
            .await;
        let row = Row::rate(format!("RateLimit by policy, {policy} rule"), sample.rate());
        rows.push(row.against_baseline("RateLimit").at_least(0.9));
    }
    rows
}

/// The calls that take a place, and give it back.
fn place(key: &str, holder: usize, limit: usize) -> [Shot; 2] {
    let release = pb::ReleaseRequest {
        key: key.to_owned(),
        holder: holder.to_string(),
    };
    let acquire = pb::AcquireRequest {
        key: release.key.clone(),
        holder: release.holder.clone(),
        limit: Some(limit as i32),
        ttl: proto(DAY),
        ..Default::default()
    };
    [
        Shot::checked("Acquire", &acquire, |it: &pb::AcquireResponse| it.acquired),
        Shot::checked("Release", &release, |it: &pb::ReleaseResponse| it.released),
    ]
}

/// Redis's CPU for both calls, in microseconds.
async fn hold_and_release(
    lab: &Lab,
    deployment: &Deployment,
    place: impl Fn(usize) -> [Shot; 2],
) -> f64 {
    let callers = Callers::of(deployment, CONNECTIONS).await;
    let places: Vec<_> = (0..IN_FLIGHT).map(place).collect();
    let load = drive(Pace::InFlight(IN_FLIGHT), lab.period(), async |caller| {
        let [acquire, release] = &places[caller];
        callers.call(caller, acquire).await?;
        callers.call(caller, release).await
    });
    let sample = Sample::of(deployment, lab.period(), load).await;
    sample.tally.assert_no_failure_but(&["OVERLOADED"]);
    sample.redis_micros()
}
