//! Short ways to write requests: a function for the required fields, `with_*` for the rest.

use std::time::Duration;

use bytes::Bytes;
use tallybox::pb::*;

use super::{HOUR, proto};

pub fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

pub fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}

pub fn scored(members: &[(&str, f64)]) -> Vec<ScoredMember> {
    let scored = |&(member, score): &(&str, f64)| ScoredMember {
        member: member.into(),
        score,
    };
    members.iter().map(scored).collect()
}

macro_rules! constructors {
    ($($name:ident($($arg:ident: $type:ty),*) -> $request:ident { $($field:ident: $value:expr),* })*) => {$(
        pub fn $name($($arg: $type),*) -> $request {
            let mut request = $request::default();
            $(request.$field = $value.into();)*
            request
        }
    )*};
}

constructors! {
    get(key: &str) -> GetRequest { key: key }
    get_text(key: &str) -> GetRequest { key: key, as_text: true }
    mget(keys: &[&str]) -> MGetRequest { keys: strings(keys) }
    get_ex(key: &str, ttl: Duration) -> GetExRequest { key: key, ttl: proto(ttl) }
    get_del(key: &str) -> GetDelRequest { key: key }
    set(key: &str, text: &str) -> SetRequest { key: key, data: set_request::Data::Text(text.into()) }
    set_nx(key: &str, text: &str) -> SetNxRequest {
        key: key, data: set_nx_request::Data::Text(text.into())
    }
    set_xx(key: &str, text: &str) -> SetXxRequest {
        key: key, data: set_xx_request::Data::Text(text.into())
    }

    del(keys: &[&str]) -> DelRequest { keys: strings(keys) }
    expire(key: &str) -> ExpireRequest { key: key }
    ttl(key: &str) -> TtlRequest { key: key }
    inspect(key: &str) -> InspectRequest { key: key }
    scan(prefix: &str) -> ScanRequest { prefix: prefix }
    remove_prefix(prefix: &str) -> RemovePrefixRequest { prefix: prefix }

    get_int(key: &str) -> GetIntRequest { key: key }
    incr(key: &str) -> IncrRequest { key: key }
    incr_window(key: &str, window: Duration) -> IncrFixedWindowRequest {
        key: key, window: proto(window)
    }
    rule(algorithm: Algorithm, limit: i64, period: Duration) -> Rule {
        algorithm: algorithm, limit: limit, period: proto(period)
    }
    rate_limit(key: &str, rules: &[&Rule]) -> RateLimitRequest {
        key: key, rules: rules.iter().copied().cloned().collect::<Vec<_>>()
    }
    calendar_rule(limit: i64, unit: CalendarUnit, zone: &str) -> Rule {
        limit: limit, calendar: Calendar { unit: unit.into(), time_zone: zone.into(), first_day: 0 }
    }
    by_policy(key: &str, policy: &str) -> RateLimitRequest { key: key, policy: policy }
    inspect_rate_limit(key: &str) -> InspectRateLimitRequest { key: key }
    acquire(key: &str, holder: &str) -> AcquireRequest { key: key, holder: holder, ttl: proto(HOUR) }
    release(key: &str, holder: &str) -> ReleaseRequest { key: key, holder: holder }
    reset_rate_limit(key: &str) -> ResetRateLimitRequest { key: key }

    zadd(key: &str, members: &[(&str, f64)]) -> ZAddRequest { key: key, members: scored(members) }
    zincr(key: &str, member: &str) -> ZIncrByRequest { key: key, member: member }
    zrank(key: &str, member: &str) -> ZRankRequest { key: key, member: member }
    zcard(key: &str) -> ZCardRequest { key: key }
    zrange(key: &str, start: i64, stop: Option<i64>) -> ZRangeRequest {
        key: key, start: start, stop: stop
    }
    zrange_by_score(key: &str, min: &str, max: &str) -> ZRangeByScoreRequest {
        key: key, min: min, max: max
    }
    zrem(key: &str, members: &[&str]) -> ZRemRequest { key: key, members: strings(members) }
    zrem_by_rank(key: &str, start: i64, stop: i64) -> ZRemRangeByRankRequest {
        key: key, start: start, stop: stop
    }
    zrem_by_score(key: &str, min: &str, max: &str) -> ZRemRangeByScoreRequest {
        key: key, min: min, max: max
    }

    hget(key: &str, field: &str) -> HGetRequest { key: key, field: field }
    hget_all(key: &str) -> HGetAllRequest { key: key }
    hset(key: &str, fields: &[(&str, &str)]) -> HSetRequest {
        key: key,
        fields: fields
            .iter()
            .map(|&(field, value)| (field.to_owned(), bytes(value)))
            .collect::<std::collections::HashMap<_, _>>()
    }
    hdel(key: &str, fields: &[&str]) -> HDelRequest { key: key, fields: strings(fields) }

    get_or_lease(key: &str) -> GetOrLeaseRequest { key: key, wait: proto(Duration::ZERO) }
    patient_lease(key: &str) -> GetOrLeaseRequest {
        key: key, wait: proto(HOUR), lease_ttl: proto(HOUR)
    }
    fill(key: &str, lease: &str, value: &str) -> FillRequest {
        key: key, lease: lease, value: bytes(value)
    }
    renew_lease(key: &str, lease: &str) -> RenewLeaseRequest { key: key, lease: lease }
    release_lease(key: &str, lease: &str) -> ReleaseLeaseRequest { key: key, lease: lease }

    publish(channel: &str, text: &str) -> PublishRequest {
        channel: channel, data: publish_request::Data::Text(text.into())
    }
    subscribe(channels: &[&str], prefixes: &[&str]) -> SubscribeRequest {
        channels: strings(channels), prefixes: strings(prefixes)
    }
}

/// The call that settles what `request` reserved, with no cost of its own yet.
pub fn settle(request: &RateLimitRequest, reservation: &str) -> RateLimitRequest {
    RateLimitRequest {
        key: request.key.clone(),
        rules: request.rules.clone(),
        policy: request.policy.clone(),
        subkey: request.subkey.clone(),
        action: RateLimitAction::Settle.into(),
        reservation: reservation.into(),
        ..Default::default()
    }
}

macro_rules! setters {
    ($(
        $trait:ident::$method:ident $args:tt { $($request:ident.$field:ident = $value:expr;)+ }
    )*) => {$(
        setters!(@trait $trait $method $args);
        $(setters!(@impl $trait $method $args $request $field $value);)+
    )*};
    (@trait $trait:ident $method:ident ($($arg:ident: $type:ty)?)) => {
        pub trait $trait {
            fn $method(self $(, $arg: $type)?) -> Self;
        }
    };
    (@impl $trait:ident $method:ident ($($arg:ident: $type:ty)?) $request:ident $field:ident $value:expr) => {
        impl $trait for $request {
            fn $method(mut self $(, $arg: $type)?) -> Self {
                self.$field = $value.into();
                self
            }
        }
    };
}

setters! {
    WithValue::with_value(value: Bytes) {
        SetRequest.data = set_request::Data::Value(value);
        SetNxRequest.data = set_nx_request::Data::Value(value);
        SetXxRequest.data = set_xx_request::Data::Value(value);
        PublishRequest.data = publish_request::Data::Value(value);
        FillRequest.value = value;
    }
    WithTtl::with_ttl(ttl: Duration) {
        SetRequest.ttl = proto(ttl);
        SetNxRequest.ttl = proto(ttl);
        SetXxRequest.ttl = proto(ttl);
        ExpireRequest.ttl = proto(ttl);
        ZAddRequest.ttl = proto(ttl);
        ZIncrByRequest.ttl = proto(ttl);
        HSetRequest.ttl = proto(ttl);
        FillRequest.ttl = proto(ttl);
        IncrRequest.ttl = proto(ttl);
        AcquireRequest.ttl = proto(ttl);
    }
    WithNoExpiry::with_no_expiry() {
        SetRequest.no_expiry = true;
        SetNxRequest.no_expiry = true;
        SetXxRequest.no_expiry = true;
        ExpireRequest.no_expiry = true;
        FillRequest.no_expiry = true;
    }
    IfText::if_text(text: &str) {
        SetRequest.condition = set_request::Condition::IfText(text.into());
        DelRequest.condition = del_request::Condition::IfText(text.into());
        HDelRequest.if_text = text.to_owned();
        ExpireRequest.condition = expire_request::Condition::IfText(text.into());
    }
    IfBytes::if_bytes(value: Bytes) {
        SetRequest.condition = set_request::Condition::IfValue(value);
        DelRequest.condition = del_request::Condition::IfValue(value);
        ExpireRequest.condition = expire_request::Condition::IfValue(value);
        HDelRequest.if_value = value;
    }
    WithAmount::with_amount(amount: i64) {
        IncrRequest.by = amount;
        IncrFixedWindowRequest.by = amount;
        RateLimitRequest.cost = amount;
    }
    WithPoints::with_points(points: f64) {
        ZIncrByRequest.by = points;
    }
    WithId::with_id(id: &str) {
        IncrRequest.request_id = id;
        IncrFixedWindowRequest.request_id = id;
        ZIncrByRequest.request_id = id;
        RateLimitRequest.request_id = id;
        SetNxRequest.request_id = id;
    }
    Peek::peek() {
        RateLimitRequest.action = RateLimitAction::Peek;
    }
    Refund::refund() {
        RateLimitRequest.action = RateLimitAction::Refund;
    }
    Force::force() {
        RateLimitRequest.action = RateLimitAction::Force;
    }
    Reserve::reserve() {
        RateLimitRequest.action = RateLimitAction::Reserve;
    }
    WithCosts::with_costs(costs: &[(&str, i64)]) {
        RateLimitRequest.costs = costs
            .iter()
            .map(|&(rule, cost)| (rule.to_owned(), cost))
            .collect::<std::collections::HashMap<_, _>>();
    }
    Named::named(name: &str) {
        Rule.name = name;
    }
    WithMin::with_min(min: i64) {
        IncrRequest.min = min;
    }
    WithMax::with_max(max: i64) {
        IncrRequest.max = max;
    }
    WithPlaces::with_places(limit: i32) {
        AcquireRequest.limit = limit;
    }
    WithFence::with_fence(fence: i64) {
        AcquireRequest.fence = fence;
    }
    WithTags::with_tags(tags: &[&str]) {
        GetOrLeaseRequest.tags = strings(tags);
        RenewLeaseRequest.tags = strings(tags);
    }
    WithJitter::with_jitter(jitter: Duration) {
        SetRequest.jitter = proto(jitter);
        FillRequest.jitter = proto(jitter);
    }
    InText::in_text() {
        GetExRequest.as_text = true;
        GetDelRequest.as_text = true;
        HGetRequest.as_text = true;
        GetOrLeaseRequest.as_text = true;
        SubscribeRequest.as_text = true;
    }
    Failing::failing_for(time: Duration) {
        ReleaseLeaseRequest.failure = LoadFailure { message: "no database".into(), retry_after: proto(time) };
    }
    WithBurst::with_burst(burst: i64) {
        Rule.burst = burst;
    }
    WithSubkey::with_subkey(subkey: &str) {
        Rule.subkey = subkey;
        RateLimitRequest.subkey = subkey;
        InspectRateLimitRequest.subkey = subkey;
        ResetRateLimitRequest.subkey = subkey;
    }
    Reversed::reversed() {
        ZRankRequest.reverse = true;
        ZRangeRequest.reverse = true;
        ZRangeByScoreRequest.reverse = true;
    }
    WithField::with_field(field: &str) {
        GetOrLeaseRequest.field = field.to_owned();
        FillRequest.field = field.to_owned();
        RenewLeaseRequest.field = field.to_owned();
        ReleaseLeaseRequest.field = field.to_owned();
    }
    WithLeaseTtl::with_lease_ttl(ttl: Duration) {
        GetOrLeaseRequest.lease_ttl = proto(ttl);
        RenewLeaseRequest.lease_ttl = proto(ttl);
    }
    WithWait::with_wait(wait: Duration) {
        GetOrLeaseRequest.wait = proto(wait);
        AcquireRequest.wait = proto(wait);
    }
    WithRefresh::with_refresh_before(margin: Duration) {
        GetOrLeaseRequest.refresh_before = proto(margin);
    }
}

/// A list of requests of any kinds, as operations.
macro_rules! operations {
    ($($request:expr),* $(,)?) => {
        vec![$($crate::support::Call::operation($request)),*]
    };
}
pub(crate) use operations;
