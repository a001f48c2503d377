//! Random requests over a few keys, so that they meet each other's data.

use bytes::Bytes;
use prost_types::Duration;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tallybox::pb::*;

use crate::support::{Call, requests::bytes};

const KEYS: [&str; 3] = ["{t}a", "{t}b", "{t}c"];
const NAMES: [&str; 4] = ["", "x", "y", "z"];
const VALUES: [&str; 5] = ["", "0", "-7", "word", "9223372036854775806"];
const BOUNDS: [&str; 6] = ["-inf", "-1", "(0", "1", "(2.5", "+inf"];

const ODD_TEXTS: [&str; 20] = [
    "", "*", "**", ":", "other:k", "{", "}", "{}", "a}b", "[a-", "\\", "\0", "\r\n", "ÿ", "%s%d",
    "nan", "(inf", "1e999", "0x10", " 1",
];
const ODD_INTEGERS: [i64; 8] = [
    0,
    -1,
    1 << 31,
    1_000_000_000_000,
    1 << 53,
    i64::MAX,
    i64::MIN,
    i64::MIN + 1,
];
const ODD_SCORES: [f64; 7] = [
    -0.0,
    5e-324,
    f64::MAX,
    f64::MIN,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];
const ODD_SECONDS: [i64; 8] = [
    0,
    -1,
    86_400,
    31_622_400,
    3_000_000_000,
    315_576_000_000,
    i64::MAX / 1_000,
    i64::MAX,
];
const ODD_NANOS: [i32; 7] = [0, 0, 1, 1_000_000, 999_999_999, -1, i32::MAX];

pub struct Generator {
    rng: StdRng,
    /// How often a field takes an extreme or wrong value.
    oddness: f64,
}

impl Generator {
    /// Makes only valid requests, whose TTLs are whole hours.
    pub fn tame(seed: u64) -> Self {
        Self {
            rng: StdRng::seed_from_u64(seed),
            oddness: 0.0,
        }
    }

    pub fn wild(seed: u64) -> Self {
        Self {
            oddness: 0.25,
            ..Self::tame(seed)
        }
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.rng).unwrap().clone()
    }

    pub fn flip(&mut self) -> bool {
        self.rng.random()
    }

    pub fn list<T>(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.random_range(0..=most))
            .map(|_| item(self))
            .collect()
    }

    pub fn maybe<T>(&mut self, item: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flip().then(|| item(self))
    }

    fn is_odd(&mut self) -> bool {
        self.rng.random_bool(self.oddness)
    }

    fn usual_or<T: Clone>(&mut self, usual: &[T], odd: &[T]) -> T {
        let choices = if self.is_odd() { odd } else { usual };
        self.pick(choices)
    }

    pub fn key(&mut self) -> String {
        self.usual_or(&KEYS, &ODD_TEXTS).into()
    }

    pub fn name(&mut self) -> String {
        self.usual_or(&NAMES, &ODD_TEXTS).into()
    }

    /// For a field that a tame request leaves unset.
    fn odd_duration(&mut self) -> Option<Duration> {
        self.is_odd().then(|| self.duration())
    }

    fn bound(&mut self) -> String {
        self.usual_or(&BOUNDS, &ODD_TEXTS).into()
    }

    pub fn value(&mut self) -> Bytes {
        if self.is_odd() {
            return self.list(8, |g| g.rng.random::<u8>()).into();
        }
        bytes(self.pick(&VALUES))
    }

    /// The data of a write, which only an odd request lacks.
    fn data<T>(&mut self, case: fn(Bytes) -> T) -> Option<T> {
        (!self.is_odd()).then(|| case(self.value()))
    }

    pub fn positive(&mut self) -> i64 {
        self.usual_or(&[1, 2, 3], &ODD_INTEGERS)
    }

    fn integer(&mut self) -> i64 {
        self.usual_or(&[-5, -2, -1, 0, 1, 2, 5], &ODD_INTEGERS)
    }

    fn score(&mut self) -> f64 {
        self.usual_or(&[-1.0, 0.0, 1.0, 2.5], &ODD_SCORES)
    }

    fn duration(&mut self) -> Duration {
        if self.is_odd() {
            return Duration {
                seconds: self.pick(&ODD_SECONDS),
                nanos: self.pick(&ODD_NANOS),
            };
        }
        Duration {
            seconds: self.pick(&[1, 2, 3]) * 3_600,
            nanos: 0,
        }
    }

    fn ttl(&mut self) -> Option<Duration> {
        self.maybe(Self::duration)
    }

    fn no_expiry(&mut self, ttl: Option<Duration>) -> bool {
        (ttl.is_none() || self.is_odd()) && self.flip()
    }

    /// Empty unless odd, since the model does not remember answers.
    fn request_id(&mut self) -> String {
        if self.is_odd() {
            self.name()
        } else {
            String::new()
        }
    }

    /// An operation that the model knows.
    pub fn data_operation(&mut self) -> Operation {
        let family = self.pick(&[
            Self::on_value,
            Self::on_key,
            Self::on_sorted_set,
            Self::on_hash,
        ]);
        let (key, ttl) = (self.key(), self.ttl());
        family(self, key, ttl)
    }

    pub fn any_operation(&mut self) -> Operation {
        if self.rng.random_ratio(3, 4) {
            return self.data_operation();
        }
        let (key, ttl) = (self.key(), self.ttl());
        self.beyond_the_model(key, ttl)
    }

    fn on_value(&mut self, key: String, ttl: Option<Duration>) -> Operation {
        let (no_expiry, as_text, request_id) =
            (self.no_expiry(ttl), self.is_odd(), self.request_id());
        match self.rng.random_range(0..10) {
            0 => GetRequest { key, as_text }.operation(),
            1 => MGetRequest {
                keys: self.list(3, Self::key),
                as_text,
            }
            .operation(),
            2 => GetExRequest {
                key,
                ttl: Some(self.duration()),
                as_text,
            }
            .operation(),
            3 => GetDelRequest { key, as_text }.operation(),
            4 => {
                let condition = self.maybe(|g| set_request::Condition::IfValue(g.value()));
                let data = self.data(set_request::Data::Value);
                SetRequest {
                    key,
                    data,
                    ttl,
                    no_expiry,
                    condition,
                    jitter: self.odd_duration(),
                }
                .operation()
            }
            5 => SetNxRequest {
                key,
                data: self.data(set_nx_request::Data::Value),
                ttl,
                no_expiry,
                request_id,
                request_id_ttl: self.odd_duration(),
            }
            .operation(),
            6 => SetXxRequest {
                key,
                data: self.data(set_xx_request::Data::Value),
                ttl,
                no_expiry,
            }
            .operation(),
            7 => GetIntRequest { key }.operation(),
            8 => IncrRequest {
                key,
                by: self.maybe(Self::integer),
                request_id,
                min: self.maybe(|g| g.usual_or(&[-8, 0], &ODD_INTEGERS)),
                max: self.maybe(|g| g.usual_or(&[0, 2], &ODD_INTEGERS)),
                ttl,
                request_id_ttl: self.odd_duration(),
            }
            .operation(),
            _ => {
                let (window, by) = (Some(self.duration()), self.maybe(Self::positive));
                IncrFixedWindowRequest {
                    key,
                    window,
                    by,
                    request_id,
                    request_id_ttl: self.odd_duration(),
                }
                .operation()
            }
        }
    }

    fn on_key(&mut self, key: String, ttl: Option<Duration>) -> Operation {
        match self.rng.random_range(0..5) {
            0 => DelRequest {
                keys: self.list(3, Self::key),
                condition: None,
            }
            .operation(),
            1 => {
                let condition = Some(del_request::Condition::IfValue(self.value()));
                DelRequest {
                    keys: vec![key],
                    condition,
                }
                .operation()
            }
            2 => {
                let condition = self.maybe(|g| expire_request::Condition::IfValue(g.value()));
                ExpireRequest {
                    key,
                    ttl,
                    no_expiry: ttl.is_none() != self.is_odd(),
                    condition,
                }
                .operation()
            }
            3 => TtlRequest { key }.operation(),
            _ => InspectRequest { key }.operation(),
        }
    }

    fn on_sorted_set(&mut self, key: String, ttl: Option<Duration>) -> Operation {
        let (member, reverse, min, max) = (self.name(), self.flip(), self.bound(), self.bound());
        match self.rng.random_range(0..9) {
            0 | 1 => {
                let members = self.list(4, |g| ScoredMember {
                    member: g.name(),
                    score: g.score(),
                });
                ZAddRequest {
                    key,
                    members,
                    ttl,
                    only_if_greater: self.flip(),
                }
                .operation()
            }
            2 => {
                let (by, request_id) = (self.maybe(Self::score), self.request_id());
                ZIncrByRequest {
                    key,
                    member,
                    by,
                    ttl,
                    request_id,
                    request_id_ttl: self.odd_duration(),
                }
                .operation()
            }
            3 => ZRankRequest {
                key,
                member,
                reverse,
            }
            .operation(),
            4 => ZCardRequest { key }.operation(),
            5 => {
                let (start, stop) = (self.integer(), self.maybe(Self::integer));
                ZRangeRequest {
                    key,
                    start,
                    stop,
                    reverse,
                }
                .operation()
            }
            6 => {
                let (offset, limit) = (
                    self.usual_or(&[0, 1], &ODD_INTEGERS),
                    self.maybe(Self::positive),
                );
                ZRangeByScoreRequest {
                    key,
                    min,
                    max,
                    reverse,
                    offset,
                    limit,
                }
                .operation()
            }
            7 => ZRemRequest {
                key,
                members: self.list(2, Self::name),
            }
            .operation(),
            _ => ZRemRangeByScoreRequest { key, min, max }.operation(),
        }
    }

    fn on_hash(&mut self, key: String, ttl: Option<Duration>) -> Operation {
        match self.rng.random_range(0..5) {
            0 => HGetRequest {
                key,
                field: self.name(),
                as_text: self.is_odd(),
            }
            .operation(),
            1 => HGetAllRequest { key }.operation(),
            2 => {
                let fields = self
                    .list(3, |g| (g.name(), g.value()))
                    .into_iter()
                    .collect();
                HSetRequest { key, fields, ttl }.operation()
            }
            3 => HDelRequest {
                key,
                fields: self.list(3, Self::name),
                if_value: None,
                if_text: self.is_odd().then(|| self.name()),
            }
            .operation(),
            _ => HDelRequest {
                key,
                fields: vec![self.name()],
                if_value: Some(self.value()),
                if_text: self.is_odd().then(|| self.name()),
            }
            .operation(),
        }
    }

    fn beyond_the_model(&mut self, key: String, ttl: Option<Duration>) -> Operation {
        let (field, lease) = (self.maybe(Self::name), self.name());
        match self.rng.random_range(0..13) {
            0..3 => {
                let (rules, cost) = (self.list(3, Self::rule), self.maybe(Self::positive));
                let (action, request_id) = (
                    self.usual_or(&[0, 0, 1, 2, 3, 4, 5], &[-1, 6]),
                    self.request_id(),
                );
                RateLimitRequest {
                    key,
                    rules,
                    cost,
                    action,
                    request_id,
                    costs: self
                        .is_odd()
                        .then(|| (self.name(), self.integer()))
                        .into_iter()
                        .collect(),
                    reservation: if action == 4 { lease } else { String::new() },
                    settle_within: self.odd_duration(),
                    ..Default::default()
                }
                .operation()
            }
            3 => ResetRateLimitRequest {
                key,
                subkey: self.name(),
            }
            .operation(),
            4 => {
                let (wait, refresh_before) = (Some(Duration::default()), self.ttl());
                GetOrLeaseRequest {
                    key,
                    field,
                    lease_ttl: ttl,
                    wait,
                    refresh_before,
                    tags: self.list(2, Self::key),
                    as_text: self.flip(),
                }
                .operation()
            }
            5 => {
                let (value, no_expiry) = (self.value(), self.no_expiry(ttl));
                FillRequest {
                    key,
                    field,
                    lease,
                    value,
                    ttl,
                    no_expiry,
                    jitter: self.odd_duration(),
                    ..Default::default()
                }
                .operation()
            }
            6 => ReleaseLeaseRequest {
                key,
                field,
                lease,
                failure: self.maybe(|g| LoadFailure {
                    message: g.name(),
                    retry_after: ttl,
                }),
            }
            .operation(),
            7 => RenewLeaseRequest {
                key,
                field,
                lease,
                lease_ttl: ttl,
                tags: self.list(1, Self::key),
            }
            .operation(),
            8 => InspectRateLimitRequest {
                key,
                subkey: self.name(),
            }
            .operation(),
            9 => AcquireRequest {
                key,
                holder: lease,
                limit: self.maybe(|g| g.positive() as i32),
                ttl,
                wait: None,
                fence: self.usual_or(&[0], &ODD_INTEGERS),
            }
            .operation(),
            10 => ReleaseRequest { key, holder: lease }.operation(),
            11 => ZRemRangeByRankRequest {
                key,
                start: self.integer(),
                stop: self.integer(),
            }
            .operation(),
            _ => PublishRequest {
                channel: key,
                data: self.data(publish_request::Data::Value),
            }
            .operation(),
        }
    }

    fn rule(&mut self) -> Rule {
        let calendar = self.is_odd().then(|| Calendar {
            unit: self.usual_or(&[1, 2, 3, 4], &[0, -1]),
            time_zone: self.usual_or(&["", "Pacific/Apia"], &ODD_TEXTS).into(),
            first_day: self.usual_or(&[0, 1], &[7, 31, i32::MAX]),
        });
        Rule {
            limit: self.positive(),
            period: calendar.is_none().then(|| self.duration()),
            algorithm: self.usual_or(&[1, 2, 3], &[0, 3, 3, 4]),
            burst: self.is_odd().then(|| self.positive()),
            subkey: self.name(),
            name: self.name(),
            calendar,
        }
    }
}
