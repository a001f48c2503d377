//! Valid operations of every kind, for the promises that hold for all of them.

use tallybox::pb::{Algorithm, Operation};

use super::{HOUR, requests::*};

/// The operations that fail on a key which holds anything but a string.
pub fn on_strings(key: &str) -> Vec<Operation> {
    operations![
        get(key),
        mget(&[key]),
        get_ex(key, HOUR),
        get_or_lease(key),
        get_int(key),
        incr(key),
        incr(key).with_id("incr"),
        incr(key).with_max(100),
        incr_window(key, HOUR),
        incr_window(key, HOUR).with_id("window"),
        set(key, "1").if_text("4").with_ttl(HOUR),
        expire(key).if_text("1").with_ttl(HOUR),
        del(&[key]).if_text("2"),
        get_del(key),
    ]
}

/// The operations that fail on a key which holds anything but a sorted set.
pub fn on_sorted_sets(key: &str) -> Vec<Operation> {
    operations![
        zadd(key, &[("m", 1.0)]),
        zadd(key, &[("m", 1.0)]).with_ttl(HOUR),
        zincr(key, "m"),
        zincr(key, "m").with_ttl(HOUR).with_id("zincr"),
        zrank(key, "m"),
        zcard(key),
        zrange(key, 0, None),
        zrange_by_score(key, "", ""),
        zrem(key, &["m"]),
        zrem_by_rank(key, 0, -1),
        zrem_by_score(key, "-inf", "+inf"),
    ]
}

/// The operations that fail on a key which holds anything but a hash.
pub fn on_hashes(key: &str) -> Vec<Operation> {
    operations![
        hset(key, &[("f", "v")]),
        hset(key, &[("f", "v")]).with_ttl(HOUR),
        hget(key, "f"),
        hget_all(key),
        get_or_lease(key).with_field("g"),
        hdel(key, &["f"]).if_bytes(bytes("other")),
        hdel(key, &["f"]),
    ]
}

/// Every kind of operation, in an order in which all succeed on a key that starts out missing.
pub fn all(key: &str) -> Vec<Operation> {
    let hourly = rule(Algorithm::SlidingWindow, 10, HOUR);
    let on_any_type = operations![
        set_nx(key, "v"),
        set_xx(key, "v"),
        set(key, "v"),
        expire(key).with_ttl(HOUR),
        ttl(key),
        inspect(key),
        del(&[key]),
        reset_rate_limit(key),
        rate_limit(key, &[&hourly, &hourly.clone().with_subkey("s")]).with_id("limit"),
        rate_limit(key, &[&hourly]).reserve(),
        inspect_rate_limit(key),
        acquire(key, "holder"),
        release(key, "holder"),
        publish(key, "v"),
    ];
    let on_leases = operations![
        fill(key, "lapsed", "v"),
        renew_lease(key, "lapsed"),
        release_lease(key, "lapsed")
    ];
    [
        on_strings(key),
        on_sorted_sets(key),
        on_hashes(key),
        on_any_type,
        on_leases,
    ]
    .concat()
}
