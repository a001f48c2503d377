//! The heaviest calls that the default limits let in, and how long each keeps others from Redis.

use tallybox::pb::{self, operation_result::Response};

use crate::{
    harness::{callers::Callers, load::Outcome, shot::Shot, work::charge},
    lab::{Lab, longest_hold},
    row::Row,
    support::{Call, requests::*},
};

const KEY: &str = "huge";

// Scripts that fill KEYS[1].
const NOTHING: &str = "return 0";
const VALUE: &str = "redis.call('SET', KEYS[1], string.rep('v', 4080 * 1024))";
const FAT_HASH: &str = "for i = 1, 4 do redis.call('HSET', KEYS[1], i, string.rep('v', 4e6)) end";
const LONG_HASH: &str = "for i = 1, 1e5 do redis.call('HSET', KEYS[1], 'field' .. i, i) end";
const SET: &str = "for i = 1, 1e6 do redis.call('SADD', KEYS[1], 'member' .. i) end";
const RANKING: &str = "for i = 1, 5e4 do redis.call('ZADD', KEYS[1], i, 'member' .. i) end";

/// How a call that asks too much may end.
const REFUSALS: [&str; 2] = ["REPLY_TOO_LARGE", "LIMIT_EXCEEDED"];

/// A name, the script that fills the key, the call, and the one command that does the same work.
type Case = (&'static str, &'static str, Shot, &'static [&'static str]);

#[rustfmt::skip]
fn cases() -> Vec<Case> {
    let names: Vec<_> = (0..10_000).map(|rank| format!("member{rank}")).collect();
    let members: Vec<_> = names.iter().map(|name| (&**name, 1.0)).collect();
    let zadds = (0..31).map(|n| zadd(&format!("{KEY}{n}"), &members).operation()).collect();
    let whole_hash = |times| vec![hget_all(KEY).operation(); times];
    let charges = (0..10_000).map(|n| charge(n, 1).operation).collect();
    vec![
        ("Batch of 64 HGetAll of 16 MB", FAT_HASH, batch(whole_hash(64)), &[]),
        ("Transaction of 128 HGetAll of 16 MB", FAT_HASH, transaction(whole_hash(128)), &[]),
        ("Transaction of 31 ZAdds of 10,000", NOTHING, transaction(zadds), &[]),
        ("Batch of 10,000 Gets of 4 MiB", VALUE, batch(vec![get(KEY).operation(); 10_000]), &[]),
        ("Batch of 10,000 RateLimit calls", NOTHING, batch(charges), &[]),
        ("MGet of 10,000 times 4 MiB", VALUE, Shot::unchecked("MGet", &mget(&[KEY; 10_000])), &[]),
        ("HGetAll of 100,000 fields", LONG_HASH, alone(hget_all(KEY)), &["HGETALL"]),
        ("ZRange of 50,000 members", RANKING, alone(zrange(KEY, 0, None)), &["ZRANGE", "0", "-1", "WITHSCORES"]),
        ("Set over a set of a million", SET, alone(set(KEY, "v")), &["SET", "v"]),
    ]
}

pub async fn run(lab: &Lab) -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, script, shot, native) in cases() {
        let deployment = lab.deploy().await;
        let (redis, stored) = (&deployment.backend.nodes[0], deployment.stored(KEY));
        let fill = async || {
            redis.run::<()>("FLUSHALL").await;
            redis.run::<()>(("EVAL", script, 1, &stored)).await;
            // A script that takes long can make the server doubt its Redis.
            deployment.server.wait_until_serving(true).await;
        };
        let mut allowed = ("the allowance".to_owned(), 50.0);
        if let [command, args @ ..] = native {
            fill().await;
            let (held, ()) = longest_hold(redis, redis.run((command, &stored, args))).await;
            if 2.0 * held > allowed.1 {
                allowed = (format!("twice {command}"), 2.0 * held);
            }
        }
        fill().await;
        let callers = Callers::of(&deployment, 1).await;
        let (held, outcome) = longest_hold(redis, callers.call(0, &shot)).await;

        let reason = outcome.err();
        let is_served = reason.as_deref().is_none_or(|it| REFUSALS.contains(&it));
        let row = Row::new(name, held, "ms").against(allowed.0, allowed.1);
        let row = row.at_most(1.0).note(reason.as_deref().unwrap_or("OK"));
        rows.push(row.provided(is_served, "neither answered nor refused"));
    }
    rows
}

fn alone(request: impl Call) -> Shot {
    batch(vec![request.operation()])
}

fn batch(operations: Vec<pb::Operation>) -> Shot {
    let check = |reply: pb::BatchResponse| first_error(reply.results);
    Shot::new("Batch", &pb::BatchRequest { operations }, check)
}

fn transaction(operations: Vec<pb::Operation>) -> Shot {
    let guards = Vec::new();
    let check = |reply: pb::TransactionResponse| first_error(reply.results);
    Shot::new(
        "Transaction",
        &pb::TransactionRequest { guards, operations },
        check,
    )
}

fn first_error(results: Vec<pb::OperationResult>) -> Outcome {
    let count = results.len();
    let error = results
        .into_iter()
        .find_map(|result| match result.response {
            Some(Response::Error(error)) => Some(error.reason),
            _ => None,
        });
    error.map_or(Ok(count), Err)
}
