//! The extremes: reads far past the reply limit, and thousands of callers that wait.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{try_join, try_join_all};
use tallybox::pb::{self, operation::Request, operation_result::Response};
use tonic::{Code, Status};

use super::dialogues::{fill, get_or_lease, lease, publish, receive, subscribe};
use crate::{
    load::clients::{Generated, channel, connect},
    options::Options,
    report::{self, Target, Target::AtMost},
    sample::median,
    servers::{NAMESPACE, Redis, Setup, Tallybox, wait_until},
    work::{self, SMALL_VALUE, rpc::call_generated, value},
};

const KEY: &str = "huge";
const READS: usize = 10_000;
const SUBSCRIBERS: usize = 5000;
const WAITERS: usize = 1000;

// Scripts that fill KEYS[1]. The value is the longest that Tallybox accepts by default.
const VALUE: &str = "redis.call('SET', KEYS[1], string.rep('v', 4080 * 1024))";
const SORTED_SET: &str = "for i = 1, 1e6 do redis.call('ZADD', KEYS[1], i, 'member' .. i) end";
const HASH: &str = "for i = 1, 1e6 do redis.call('HSET', KEYS[1], 'field' .. i, i) end";

#[derive(Clone, Copy)]
enum Case {
    Batch,
    MGet,
    ZRange,
    HGetAll,
    Subscribers,
    Waiters,
}

const CASES: [(&str, Case, &str); 6] = [
    ("Batch of 10,000 Gets of 4 MiB", Case::Batch, VALUE),
    ("MGet of 10,000 times 4 MiB", Case::MGet, VALUE),
    ("ZRange of a million members", Case::ZRange, SORTED_SET),
    ("HGetAll of a million fields", Case::HGetAll, HASH),
    ("5,000 idle subscribers", Case::Subscribers, ""),
    ("1,000 waiters on two replicas", Case::Waiters, ""),
];

/// What was measured, its value and its target.
type Finding = (&'static str, f64, Target);

pub async fn run(options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for (name, case, script) in CASES.into_iter().filter(|it| options.selects(it.0)) {
        eprintln!("{name}");
        let redis = Redis::standalone(None).await?;
        redis.query::<()>(&["EVAL", script, "1", &format!("{NAMESPACE}{KEY}")])?;
        let mut rounds = Vec::new();
        for round in 0..options.rounds() {
            rounds.push(case.run(options, &redis, round).await.context(name)?);
        }
        for (index, (figure, _, target)) in rounds[0].iter().enumerate() {
            let judged = target.judge(median(rounds.iter().map(|round| round[index].1)));
            rows.push([&[name.to_owned(), figure.to_string()], &judged[..]].concat());
        }
    }
    report::table("Limits", &["Case", "Figure", "Result", "Target", ""], rows);
    Ok(())
}

impl Case {
    async fn run(self, options: &Options, redis: &Redis, round: usize) -> Result<Vec<Finding>> {
        let start_server = || Tallybox::start(options, redis, Setup::Plain);
        let server = start_server().await?;
        let mut findings = match self {
            Self::Subscribers => subscribers(&server).await?,
            Self::Waiters => waiters([&server, &start_server().await?], &round.to_string()).await?,
            _ => self.huge_read(&server, redis).await?,
        };
        let peak = server.process.pid().peak_mib()?;
        findings.push(("Server's peak, MiB", peak, AtMost(256.0)));
        Ok(findings)
    }

    async fn huge_read(self, server: &Tallybox, redis: &Redis) -> Result<Vec<Finding>> {
        let client = Generated::new(channel(server.process.address).await?);
        let redis = redis.pids()[0];
        let (before, start) = (redis.reset_peak()?, Instant::now());
        let figure = match self.read(client).await {
            Ok(()) => "Answered in part, ms",
            Err(error) if error.downcast_ref().is_some_and(is_too_large) => "Refused, ms",
            Err(error) => return Err(error),
        };
        Ok(vec![
            (figure, milliseconds_since(start), AtMost(2000.0)),
            (
                "Growth of Redis's peak, MiB",
                redis.peak_mib()? - before,
                AtMost(128.0),
            ),
        ])
    }

    async fn read(self, mut client: Generated) -> Result<()> {
        let key = KEY.to_owned();
        let request = match self {
            Self::MGet => Request::Mget(pb::MGetRequest {
                keys: vec![key; READS],
                as_text: false,
            }),
            Self::ZRange => Request::Zrange(pb::ZRangeRequest {
                key,
                ..Default::default()
            }),
            Self::HGetAll => Request::HgetAll(pb::HGetAllRequest { key }),
            _ => return read_in_a_batch(client, key).await,
        };
        call_generated(&mut client, request).await?;
        bail!("a reply that cannot fit was not refused")
    }
}

async fn read_in_a_batch(mut client: Generated, key: String) -> Result<()> {
    let get = Request::Get(pb::GetRequest {
        key,
        as_text: false,
    });
    let operations = vec![work::operation(get); READS];
    client = client.max_decoding_message_size(usize::MAX);
    let reply = client
        .batch(pb::BatchRequest { operations })
        .await?
        .into_inner();
    ensure!(reply.results.len() == READS, "results are missing");
    for result in &reply.results {
        match work::response(result)? {
            Response::Get(reply) if reply.found => {}
            Response::Error(error) if error.code == Code::ResourceExhausted as i32 => {}
            other => bail!("wrong result: {other:?}"),
        }
    }
    Ok(())
}

fn is_too_large(status: &Status) -> bool {
    status.code() == Code::ResourceExhausted
}

/// Each has a channel of its own, and must then hear a message on it.
async fn subscribers(server: &Tallybox) -> Result<Vec<Finding>> {
    let clients = connect(server.process.address, 50).await?;
    let callers = || {
        clients
            .iter()
            .cloned()
            .cycle()
            .zip((0..SUBSCRIBERS).map(|n| n.to_string()))
    };
    let mut subscriptions = try_join_all(callers().map(|(it, name)| subscribe(it, name))).await?;
    for ((client, name), subscription) in callers().zip(&mut subscriptions) {
        publish(client, name, value(SMALL_VALUE)).await?;
        receive(subscription, value(SMALL_VALUE)).await?;
    }
    Ok(Vec::new())
}

async fn waiters(replicas: [&Tallybox; 2], key: &str) -> Result<Vec<Finding>> {
    let mut clients = connect(replicas[0].process.address, 2).await?;
    clients.extend(connect(replicas[1].process.address, 2).await?);
    let mut loader = clients[0].clone();
    let lease = lease(&mut loader, key).await?;

    let wait = async |mut client: Generated| {
        let reply = get_or_lease(&mut client, key).await?;
        ensure!(reply.value == value(SMALL_VALUE), "wrong reply: {reply:?}");
        Ok(())
    };
    let waiting = try_join_all(clients.iter().cloned().cycle().take(WAITERS).map(wait));
    let filling = async {
        for replica in replicas {
            let all_wait = async || Ok(replica.gauge("tallybox_waiters").await? >= WAITERS / 2);
            wait_until("the waiters to arrive", all_wait).await?;
        }
        let start = Instant::now();
        fill(&mut loader, key, lease, value(SMALL_VALUE)).await?;
        Ok(start)
    };
    let (_, start) = try_join(waiting, filling).await?;
    let figure = "From sending Fill to the last wake, ms";
    Ok(vec![(figure, milliseconds_since(start), AtMost(50.0))])
}

fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}
