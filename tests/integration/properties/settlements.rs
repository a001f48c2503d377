//! Reservations, changed rules and clock steps, on a controlled clock.

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tallybox::pb::Algorithm::{self, FixedWindow, SlidingWindow, TokenBucket};

use super::limiter::{MILLISECOND, START, Scripts, Standing, Terms};
use crate::support::Redis;

const ALGORITHMS: [Algorithm; 3] = [FixedWindow, SlidingWindow, TokenBucket];
const MINUTE: i128 = 60_000 * MILLISECOND;
const HOUR: i128 = 60 * MINUTE;

/// One subject under one rule.
struct Subject {
    scripts: Scripts,
    key: String,
    terms: Terms,
    now: i128,
}

impl Subject {
    async fn new(redis: &Redis, key: impl ToString, terms: Terms) -> Self {
        let (scripts, key) = (Scripts::load(redis).await, key.to_string());
        Self {
            scripts,
            key,
            terms,
            now: START,
        }
    }

    async fn ask(&mut self, action: &str, cost: i128) -> (bool, Standing) {
        let answer = self
            .scripts
            .ask(&self.key, self.now, action, [&self.terms], cost)
            .await;
        let (allowed, mut standings) = answer.unwrap();
        (allowed, standings.remove(0))
    }

    async fn remaining(&mut self) -> i128 {
        self.ask("peek", 1).await.1.remaining
    }
}

/// What was let through, each at the moment at which it was.
#[derive(Debug)]
struct Admitted {
    at: i128,
    /// The estimate, until it is settled.
    cost: i128,
    /// When the fixed window that it went to opened.
    window: i128,
}

/// What a plain limiter would count now, had it been told each true cost at the start.
fn truly_used(terms: &Terms, admitted: &[Admitted], now: i128) -> i128 {
    let since = |start: fn(&Admitted) -> i128| {
        let counted = admitted
            .iter()
            .filter(|each| start(each) > now - terms.period);
        counted.map(|each| each.cost).sum()
    };
    match terms.algorithm {
        SlidingWindow => since(|each| each.at),
        TokenBucket => {
            // When the bucket is full again, times `limit`, which makes it a whole number.
            let full_at = admitted.iter().fold(0, |full_at: i128, each| {
                full_at.max(each.at * terms.limit) + each.cost * terms.period
            });
            (full_at - now * terms.limit).max(0) / terms.period
        }
        _ => since(|each| each.window),
    }
}

#[tokio::test]
async fn no_settlement_lets_more_through_than_the_true_cost_would_have() {
    let redis = Redis::start(&[]).await;
    let mut given_back = 0;
    for seed in 0..90 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let terms = Terms {
            name: ["", "named"][seed as usize % 2],
            ..Terms::new(ALGORITHMS[seed as usize % 3], 1_000, MINUTE)
        };
        let mut subject = Subject::new(&redis, seed, terms.clone()).await;
        let (mut admitted, mut open, mut settled) =
            (Vec::<Admitted>::new(), Vec::new(), Vec::new());

        for _ in 0..80 {
            subject.now += [0, 1, MINUTE / 50, MINUTE / 10, MINUTE / 3]
                .choose(rng)
                .unwrap();
            let (now, before) = (subject.now, subject.remaining().await);
            match rng.random_range(0..8) {
                choice @ 0..4 => {
                    let cost = rng.random_range(1..500);
                    let action = match choice {
                        0 => "charge".into(),
                        _ => format!("reserve {}", admitted.len()),
                    };
                    let (allowed, standing) = subject.ask(&action, cost).await;
                    assert_eq!(allowed, cost <= before);
                    if allowed {
                        open.extend((choice > 0).then_some(admitted.len()));
                        let window = now + standing.full_in - MILLISECOND - terms.period;
                        admitted.push(Admitted {
                            at: now,
                            cost,
                            window,
                        });
                    }
                }
                4..7 if !open.is_empty() => {
                    let index = open.swap_remove(rng.random_range(0..open.len()));
                    let (estimate, action) = (admitted[index].cost, format!("settle {index}"));
                    let cost = *[0, 0, estimate / 3, estimate, estimate + 100]
                        .choose(rng)
                        .unwrap();
                    let (known, standing) = subject.ask(&action, cost).await;
                    assert!(known);
                    assert!(standing.remaining <= before + (estimate - cost).max(0));
                    given_back += (standing.remaining - before).max(0);
                    admitted[index].cost = cost;
                    settled.push(action);
                }
                _ => {
                    if let Some(action) = settled.choose(rng) {
                        assert_eq!(subject.ask(action, 0).await.1.remaining, before);
                    }
                }
            }

            let most = (terms.limit - truly_used(&terms, &admitted, now)).max(0);
            let remaining = subject.remaining().await;
            assert!(
                remaining <= most,
                "{remaining} of {most} at {now} after {admitted:?}"
            );
        }
    }
    assert!(given_back > 50_000, "only {given_back} went back");
}

#[tokio::test]
async fn work_that_fails_a_period_later_frees_nothing_in_the_next() {
    let redis = Redis::start(&[]).await;
    for algorithm in ALGORITHMS {
        let mut subject = Subject::new(
            &redis,
            algorithm as i32,
            Terms::new(algorithm, 1_000, MINUTE),
        )
        .await;
        subject.ask("reserve first", 900).await;
        subject.now += MINUTE;
        assert!(subject.ask("reserve second", 1_000).await.0);

        subject.ask("settle first", 0).await;

        assert_eq!(subject.remaining().await, 0);
    }
}

#[tokio::test]
async fn a_busy_bucket_takes_back_all_that_was_reserved_too_much() {
    let redis = Redis::start(&[]).await;
    let mut subject = Subject::new(&redis, "k", Terms::new(TokenBucket, 1_000, MINUTE)).await;
    subject.ask("charge", 800).await;
    subject.ask("reserve job", 100).await;
    subject.now += MINUTE / 2;

    subject.ask("settle job", 10).await;

    assert_eq!(subject.remaining().await, 1_000 - 800 - 10 + 500);
}

#[tokio::test]
async fn whatever_the_rule_and_the_clock_did_a_denial_ends_when_it_says_and_within_a_period() {
    let redis = Redis::start(&[]).await;
    let mut denials = 0;
    for seed in 0..60 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let named = |limit, period| Terms {
            name: "plan",
            ..Terms::new(ALGORITHMS[seed as usize % 3], limit, period)
        };
        let mut subject = Subject::new(&redis, seed, named(10, MINUTE)).await;
        let mut highest_limit = 10;

        for _ in 0..60 {
            subject.now += [0, 0, 1, MINUTE / 7, -MINUTE / 3, -HOUR]
                .choose(rng)
                .unwrap();
            if rng.random_ratio(1, 5) {
                subject.terms = named(
                    *[10, 20].choose(rng).unwrap(),
                    *[MINUTE, HOUR].choose(rng).unwrap(),
                );
                highest_limit = highest_limit.max(subject.terms.limit);
            }
            let cost = rng.random_range(1..=6);
            let (allowed, standing) = subject.ask("charge", cost).await;

            // What a higher limit let through is a debt to a bucket with a lower one.
            let periods = if subject.terms.algorithm == TokenBucket {
                highest_limit / subject.terms.limit
            } else {
                1
            };
            assert!(
                standing.full_in <= periods * subject.terms.period,
                "{standing:?}"
            );
            if !allowed && rng.random() {
                denials += 1;
                subject.now += standing.wait - MILLISECOND;
                assert!(!subject.ask("peek", cost).await.0);
                subject.now += MILLISECOND;
                assert!(subject.ask("charge", cost).await.0);
            }
        }
    }
    assert!(denials > 100);
}

#[tokio::test]
async fn a_bucket_goes_on_refilling_after_the_clock_steps_back() {
    let redis = Redis::start(&[]).await;
    let mut subject = Subject::new(&redis, "k", Terms::new(TokenBucket, 60, MINUTE)).await;
    subject.ask("charge", 60).await;
    subject.now -= HOUR;

    assert_eq!(subject.ask("charge", 1).await.1.wait, MINUTE / 60);

    subject.now += MINUTE / 2;
    assert_eq!(subject.remaining().await, 30);
}

#[tokio::test]
async fn a_period_that_keeps_changing_does_not_pile_up_slices() {
    let redis = Redis::start(&[]).await;
    let terms = Terms {
        name: "plan",
        ..Terms::new(SlidingWindow, 1_000, MINUTE)
    };
    let mut subject = Subject::new(&redis, "k", terms).await;

    for period in [MINUTE, HOUR].repeat(100) {
        (subject.terms.period, subject.now) = (period, subject.now + MILLISECOND);
        subject.ask("charge", 1).await;
    }

    assert_eq!(subject.remaining().await, 800);
    assert!(redis.run::<usize>(("STRLEN", "k")).await < 400);
}

#[tokio::test]
async fn redis_picks_the_calendar_window_by_its_own_clock() {
    let redis = Redis::start(&[]).await;
    let edges = [0, 24, 47, 71].map(|hours| START + hours * HOUR);
    let terms = Terms {
        name: "day",
        edges: edges.into(),
        ..Terms::new(FixedWindow, 1, 0)
    };
    let mut subject = Subject::new(&redis, "k", terms.clone()).await;

    for (start, end) in edges.iter().zip(&edges[1..]) {
        subject.now = *start;
        assert_eq!(subject.ask("charge", 1).await.1.full_in, end - start);
        subject.now = end - 1;
        assert_eq!(subject.ask("charge", 1).await.1.wait, MILLISECOND);
    }

    for now in [edges[0] - 1, edges[3]] {
        let refusal = subject
            .scripts
            .ask("k", now, "charge", [&terms], 1)
            .await
            .unwrap_err();
        assert_eq!(refusal.code(), Some("CLOCK"));
    }
}
