//! Each method and option says to the server what its name says.

use std::{collections::HashMap, ops::Bound, time::Duration};

use futures_util::TryStreamExt;
use tallybox::client::{Bytes, Code, ErrorReason, Event, Rank, Rule, Topic, Ttl};

use super::both_ways;
use crate::support::{HOUR, in_time};

fn hit(value: &'static str) -> Option<Bytes> {
    Some(value.into())
}

fn names(members: Vec<(String, f64)>) -> String {
    members.into_iter().map(|(name, _)| name).collect()
}

#[tokio::test]
async fn a_miss_is_none_and_an_empty_value_is_a_hit() {
    both_ways(async |client| {
        client.set("empty", "").await.unwrap();

        assert_eq!(client.get("missing").await.unwrap(), None);
        assert_eq!(client.get("empty").await.unwrap(), hit(""));
        assert_eq!(
            client.mget(["missing", "empty"]).await.unwrap(),
            [None, hit("")]
        );
        assert_eq!(client.get_ex("empty", HOUR).await.unwrap(), hit(""));
        assert_eq!(client.get_del("empty").await.unwrap(), hit(""));
        assert_eq!(client.get_del("empty").await.unwrap(), None);
        assert_eq!(client.get_ex("empty", HOUR).await.unwrap(), None);
    })
    .await;
}

#[tokio::test]
async fn conditional_writes_tell_whether_they_applied() {
    both_ways(async |client| {
        assert!(!client.set_xx("lock", "a").await.unwrap());
        assert!(client.set_nx("lock", "a").await.unwrap());
        assert!(!client.set_nx("lock", "b").await.unwrap());
        assert!(client.set_xx("lock", "b").await.unwrap());
        assert!(!client.set("lock", "c").if_value("a").await.unwrap());
        assert!(client.set("lock", "c").if_value("b").await.unwrap());
        assert!(!client.expire("lock", HOUR).if_value("b").await.unwrap());
        assert!(client.expire("lock", HOUR).if_value("c").await.unwrap());
        assert_eq!(client.del(["lock"]).if_value("b").await.unwrap(), 0);
        assert_eq!(client.del(["lock"]).if_value("c").await.unwrap(), 1);
    })
    .await;
}

#[tokio::test]
async fn expiry_is_set_read_and_cleared_as_durations() {
    both_ways(async |client| {
        assert_eq!(client.ttl("k").await.unwrap(), Ttl::Missing);
        assert_eq!(client.inspect("k").await.unwrap(), None);

        client.set("k", "abc").ttl(HOUR).await.unwrap();
        let info = client.inspect("k").await.unwrap().unwrap();
        assert_eq!((&*info.kind, info.length), ("string", 3));
        assert!((HOUR / 2..=HOUR).contains(&info.ttl.unwrap()));
        assert!(matches!(client.ttl("k").await, Ok(Ttl::Expires(left)) if left > HOUR / 2));

        assert!(client.persist("k").await.unwrap());
        assert_eq!(client.inspect("k").await.unwrap().unwrap().ttl, None);

        client.expire("k", HOUR).await.unwrap();
        client.set_xx("k", "abc").no_expiry().await.unwrap();
        assert_eq!(client.ttl("k").await.unwrap(), Ttl::NoExpiry);
    })
    .await;
}

#[tokio::test]
async fn a_failure_has_its_code_reason_and_message() {
    both_ways(async |client| {
        client.set("name", "Ada").await.unwrap();

        let error = client.incr("name").await.unwrap_err();
        assert_eq!(error.code(), Code::FailedPrecondition);
        assert_eq!(error.reason(), ErrorReason::NotAnInteger);

        for ttl in [Duration::ZERO, Duration::MAX] {
            let error = client
                .set("k", "v")
                .ttl(ttl)
                .timeout(Duration::MAX)
                .await
                .unwrap_err();
            assert_eq!(error.code(), Code::InvalidArgument);
            assert!(error.message().contains("ttl"), "{error}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_prefix_is_listed_across_pages_and_removed() {
    both_ways(async |client| {
        let keys: Vec<_> = (0..1500).map(|number| format!("a:{number:04}")).collect();
        let mut batch = client.batch();
        for key in keys.iter().map(String::as_str).chain(["b"]) {
            batch.add(client.set(key, "v"));
        }
        batch.run().await.unwrap();

        let mut listed: Vec<_> = client.scan("a:").try_collect().await.unwrap();
        listed.sort();
        listed.dedup();

        assert_eq!(listed, keys);
        assert!(client.scan_page("a:").size(3).await.unwrap().keys.len() <= 3);
        assert!(client.remove_prefix("a:").dry_run().await.unwrap() >= 1500);
        assert_eq!(client.remove_prefix("a:").await.unwrap(), 1500);
        assert!(client.remove_prefix("").await.is_err());
        assert_eq!(client.remove_all().await.unwrap(), 1);
    })
    .await;
}

#[tokio::test]
async fn counters_count_each_call_and_a_named_call_once() {
    both_ways(async |client| {
        assert_eq!(client.get_int("n").await.unwrap(), None);
        assert_eq!(client.incr("n").await.unwrap(), 1);
        assert_eq!(client.incr("n").await.unwrap(), 2);
        for _ in 0..2 {
            assert_eq!(
                client.incr("n").by(-5).request_id("order").await.unwrap(),
                -3
            );
        }
        assert_eq!(client.get_int("n").await.unwrap(), Some(-3));

        let window = client.incr_fixed_window("w", HOUR).by(4).await.unwrap();
        assert_eq!(window.count, 4);
        assert!((HOUR / 2..=HOUR).contains(&window.reset_after));
    })
    .await;
}

#[tokio::test]
async fn a_rate_limit_is_charged_peeked_at_refunded_and_reset() {
    both_ways(async |client| {
        let rules = [
            Rule::fixed_window(10, HOUR),
            Rule::sliding_window(20, HOUR),
            Rule::token_bucket(1, HOUR).burst(5).subkey("ada"),
        ];
        let limit = || client.rate_limit("tenant", rules.clone());
        let remaining = async || -> Vec<_> {
            let rules = limit().peek().await.unwrap().rules;
            rules.iter().map(|rule| rule.remaining).collect()
        };

        assert!(limit().cost(4).await.unwrap().allowed);
        let denial = limit().cost(4).await.unwrap();
        assert!(!denial.allowed && !denial.never_fits && !denial.rules[2].allowed);
        assert!(denial.retry_after > HOUR && denial.retry_after_seconds > 3600);
        assert!(limit().cost(6).await.unwrap().never_fits);
        assert_eq!(remaining().await, [6, 16, 1]);

        limit().refund().await.unwrap();
        assert_eq!(remaining().await, [7, 17, 2]);

        client
            .reset_rate_limit("tenant")
            .subkey("ada")
            .await
            .unwrap();
        assert_eq!(remaining().await, [7, 17, 5]);
    })
    .await;
}

#[tokio::test]
async fn a_sorted_set_is_read_by_rank_and_by_rust_ranges() {
    both_ways(async |client| {
        let members = [("a", 0.1), ("b", 2.0), ("c", 1e300), ("d", f64::INFINITY)];
        assert_eq!(client.zadd("z", members).await.unwrap(), 4);
        assert_eq!(
            client
                .zadd("z", [("b", 1.0)])
                .only_if_greater()
                .await
                .unwrap(),
            0
        );
        assert_eq!(client.zincr_by("z", "b", 0.5).await.unwrap(), 2.5);

        let rank = client.zrank("z", "b").reverse().await.unwrap();
        assert_eq!(
            rank,
            Some(Rank {
                rank: 2,
                score: 2.5
            })
        );
        assert_eq!(client.zrank("z", "nobody").await.unwrap(), None);
        assert_eq!(
            names(client.zrange("z", 0, 1).reverse().await.unwrap()),
            "dc"
        );
        assert_eq!(
            names(client.zrange_by_score("z", 0.1..1e300).await.unwrap()),
            "ab"
        );
        let open = (Bound::Excluded(0.1), Bound::Excluded(f64::INFINITY));
        assert_eq!(
            names(client.zrange_by_score("z", open).await.unwrap()),
            "bc"
        );
        let middle = client.zrange_by_score("z", ..).reverse().offset(1).limit(2);
        assert_eq!(names(middle.await.unwrap()), "cb");

        assert_eq!(client.zrem_range_by_score("z", ..=2.5).await.unwrap(), 2);
        assert_eq!(client.zrem("z", ["c", "nobody"]).await.unwrap(), 1);
        assert_eq!(client.zcard("z").await.unwrap(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_hash_is_written_read_and_trimmed() {
    both_ways(async |client| {
        assert_eq!(
            client
                .hset("h", [("a", "1"), ("b", "")])
                .ttl(HOUR)
                .await
                .unwrap(),
            2
        );

        assert_eq!(client.hget("h", "b").await.unwrap(), hit(""));
        assert_eq!(client.hget("h", "c").await.unwrap(), None);
        assert_eq!(client.hdel("h", ["a"]).if_value("2").await.unwrap(), 0);
        assert_eq!(client.hdel("h", ["b", "c"]).await.unwrap(), 1);
        let rest = HashMap::from([("a".into(), "1".into())]);
        assert_eq!(client.hget_all("h").await.unwrap(), rest);
        assert!(matches!(client.ttl("h").await, Ok(Ttl::Expires(_))));
    })
    .await;
}

#[tokio::test]
async fn a_lease_is_taken_released_and_filled() {
    both_ways(async |client| {
        let lookup = || {
            client
                .get_or_lease("k")
                .lease_ttl(HOUR)
                .wait(Duration::ZERO)
        };
        let first = lookup().await.unwrap().lease.unwrap();
        assert_eq!(lookup().await.unwrap().lease, None);

        client.release_lease("k", &first).await.unwrap();
        let second = lookup().await.unwrap().lease.unwrap();

        assert!(!client.fill("k", first, "old").await.unwrap());
        assert!(client.fill("k", second, "new").await.unwrap());
        assert_eq!(lookup().await.unwrap().value, hit("new"));
    })
    .await;
}

#[tokio::test]
async fn a_subscription_hears_its_channels_and_prefixes() {
    both_ways(async |client| {
        let topics = [Topic::Channel("news"), Topic::Prefix("user:")];
        let mut events = client.subscribe(&topics).await.unwrap();
        client.publish("newsletter", "unheard").await.unwrap();

        for channel in ["news", "user:7"] {
            client.publish(channel, "hello").await.unwrap();

            let heard = in_time("a message", events.try_next()).await.unwrap();
            assert_eq!(
                heard,
                Some(Event::Message {
                    channel: channel.into(),
                    value: "hello".into()
                })
            );
        }
    })
    .await;
}

#[tokio::test]
async fn each_ticket_gets_the_answer_of_its_own_call() {
    both_ways(async |client| {
        let mut batch = client.batch();
        batch.add(client.set("k", "text"));
        let (failed, read) = (batch.add(client.incr("k")), batch.add(client.get("k")));
        let foreign = client.batch().add(client.set("other", "v"));

        let mut answers = batch.run().await.unwrap();

        assert_eq!(answers.errors().count(), 1);
        assert_eq!(answers.take(read).unwrap(), hit("text"));
        assert_eq!(
            answers.take(failed).unwrap_err().reason(),
            ErrorReason::NotAnInteger
        );
        assert_eq!(
            answers.take(foreign).unwrap_err().code(),
            Code::InvalidArgument
        );
    })
    .await;
}

#[tokio::test]
async fn a_transaction_commits_only_if_its_guards_hold() {
    both_ways(async |client| {
        client.set("state", "open").await.unwrap();
        let close = async || {
            let guarded = client.transaction().if_exists("state").if_missing("ban");
            let mut transaction = guarded.if_value("state", "open");
            transaction.add(client.set("state", "closed"));
            let closings = transaction.add(client.incr("closings"));
            let answers = transaction.commit().await.unwrap();
            answers.map(|mut answers| answers.take(closings).unwrap())
        };

        assert_eq!([close().await, close().await], [Some(1), None]);
    })
    .await;
}

#[tokio::test]
async fn the_status_names_the_version_and_the_active_backend() {
    both_ways(async |client| {
        let status = client.status().await.unwrap();

        assert_eq!(status.version, env!("CARGO_PKG_VERSION"));
        assert!(status.backends[0].active);
    })
    .await;
}
