//! What it costs to answer a write only once a replica has it.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use redis::{AsyncCommands, aio::ConnectionLike};
use tokio::time::sleep;

use crate::{
    harness::{
        callers::{Callers, prepare},
        load::{Pace, Period, drive},
        shot::unary,
        work::*,
    },
    lab::{CONNECTIONS, Lab},
    rivals::pooled_client,
    row::Row,
    support::{Backend, Deployment, Proxy, Redis, eventually, millis, secs},
};

const FLAG: &str = "--confirm-replicas";
const NO_WAIT: &str = "the server sent no WAIT";

pub async fn run(lab: &Lab) -> Vec<Row> {
    if !lab.has_flag(FLAG).await {
        return Vec::new();
    }
    let lone = lab.deploy().await;
    let with_no_replica = beside_unconfirmed(lab, &lone, "Incr with no replica").await;
    // Two runs of the same server differ by as much.
    let mut rows = vec![with_no_replica.at_least(0.95)];
    rows.extend(confirmed_rate(lab).await);

    let far = Replicated::start(lab, millis(5)).await;
    let alone = median_read(lab, &lone).await;
    let beside = median_read(lab, &far.deployment).await;
    let name = "Median read beside writes, with a replica 5 ms away, less that with none";
    let row = Row::new(name, beside - alone, "ms").at_most(1.0);
    let row = row.note(format!("{beside:.2} ms and {alone:.2} ms"));
    rows.push(row.provided(far.was_waited_for().await, NO_WAIT));

    rows.push(longest_gap(lab, "is killed", Redis::kill).await);
    rows.push(longest_gap(lab, "freezes", async |replica| replica.pause()).await);
    rows
}

/// A server, its primary and one replica.
struct Replicated {
    deployment: Deployment,
    replica: Redis,
    _link: Option<Proxy>,
}

impl Replicated {
    async fn start(lab: &Lab, round_trip: Duration) -> Self {
        let primary = Backend::standalone(&[]).await;
        let (mut address, mut _link) = (primary.nodes[0].address(), None);
        if !round_trip.is_zero() {
            address = _link
                .insert(Proxy::delayed(address, round_trip).await)
                .address();
        }
        let port = address.port().to_string();
        let replica = Redis::start(&["--replicaof", "127.0.0.1", &port]).await;
        eventually("the replica confirms a write", async || {
            let mut connection = primary.nodes[0].connect().await.unwrap();
            let () = connection.set("probe", 1).await.unwrap();
            wait(&mut connection, 100).await == 1
        })
        .await;
        primary.nodes[0].run::<()>(("CONFIG", "RESETSTAT")).await;
        Self {
            deployment: Deployment::start(primary, lab.launch()).await,
            replica,
            _link,
        }
    }

    async fn was_waited_for(&self) -> bool {
        self.deployment.backend.nodes[0].calls_of("wait").await > 0
    }
}

/// How many replicas confirmed, of the one that is waited for.
async fn wait(connection: &mut impl ConnectionLike, timeout_ms: u64) -> usize {
    let command = redis::cmd("WAIT").arg(1).arg(timeout_ms).take();
    command.query_async(connection).await.unwrap()
}

async fn beside_unconfirmed(lab: &Lab, deployment: &Deployment, name: &str) -> Row {
    let unconfirmed = deployment
        .replica_with(|launch| launch.flag(FLAG, "0"))
        .await;
    let unconfirmed = lab.increments(&unconfirmed).await;
    Row::rate(name, lab.increments(deployment).await).against("unconfirmed", unconfirmed)
}

async fn confirmed_rate(lab: &Lab) -> [Row; 2] {
    let near = Replicated::start(lab, Duration::ZERO).await;
    let confirmed = beside_unconfirmed(lab, &near.deployment, "Incr with one replica").await;
    let confirmed = confirmed.provided(near.was_waited_for().await, NO_WAIT);

    let url = near.deployment.backend.url();
    let direct = pooled_client(url, lab.keys(), lab.period(), async |connection, number| {
        let _: i64 = connection.incr(key("count", number), 1).await.unwrap();
        assert_eq!(wait(connection, 0).await, 1);
    });
    let beside_client = Row::rate("The same, beside a library", confirmed.figure)
        .against("a pooled client's INCR and WAIT", direct.await);
    [confirmed.at_least(0.8), beside_client.at_least(5.0)]
}

async fn median_read(lab: &Lab, deployment: &Deployment) -> f64 {
    prepare(deployment, (0..1000).map(|n| write(n, SMALL))).await;
    let callers = Callers::of(deployment, CONNECTIONS).await;
    let reads = unary(evenly(1000).map(|n| read(n, SMALL)));
    let writes = unary(evenly(1000).map(count));
    let (reads, writes) = tokio::join!(
        callers.send(&reads, Pace::PerSecond(1000.0), lab.period()),
        callers.send(&writes, Pace::PerSecond(10_000.0), lab.period()),
    );
    reads.assert_no_failure_but(&[]);
    writes.assert_no_failure_but(&["OVERLOADED"]);
    reads.latency_ms(0.5)
}

/// The longest time in which no write is acknowledged.
async fn longest_gap(lab: &Lab, fate: &str, befall: impl AsyncFn(&Redis)) -> Row {
    let near = Replicated::start(lab, Duration::ZERO).await;
    let (callers, shots) = (Callers::of(&near.deployment, 1).await, unary([count(0)]));
    let period = Period {
        warm_up: millis(500),
        measured: secs(2),
    };
    let (last, longest) = (Cell::new(Instant::now()), Cell::new(Duration::ZERO));
    let end_gap = || longest.set(longest.get().max(last.replace(Instant::now()).elapsed()));
    let writes = drive(Pace::PerSecond(1000.0), period, async |_| {
        callers.call(0, &shots[0]).await.inspect(|_| end_gap())
    });
    let (tally, ()) = tokio::join!(writes, async {
        sleep(period.warm_up).await;
        befall(&near.replica).await;
    });
    end_gap();
    let name = format!("Pause in writes when the replica {fate}");
    let row = Row::new(name, longest.get().as_secs_f64(), "s").at_most(1.0);
    row.note(tally)
        .provided(near.was_waited_for().await, NO_WAIT)
}
