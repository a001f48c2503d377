//! Rules with names, costs and calendars of their own, and showing what was used.

use std::time::{SystemTime, UNIX_EPOCH};

use tallybox::pb::{self, Algorithm, CalendarUnit};

use super::rate_limits::ALGORITHMS;
use crate::support::{requests::*, *};

through_every_route!(
    rules_of_one_period_count_apart_under_their_names,
    a_named_rule_keeps_its_usage_when_it_changes,
    a_forced_charge_leaves_a_debt,
    a_calendar_window_ends_with_the_local_day,
    usage_is_shown_without_its_rules_until_it_is_reset,
    a_wrong_request_is_refused_by_field,
);

pub fn remaining(decision: &pb::RateLimitResponse) -> Vec<i64> {
    decision.rules.iter().map(|rule| rule.remaining).collect()
}

async fn rules_of_one_period_count_apart_under_their_names(deployment: Deployment) {
    let client = deployment.client();
    let unnamed = rule(Algorithm::FixedWindow, 60, HOUR);
    let requests = unnamed.clone().named("requests");
    let tokens = rule(Algorithm::FixedWindow, 10_000, HOUR).named("tokens");
    let all = rate_limit("k", &[&unnamed, &requests, &tokens]);

    client
        .ok(rate_limit("k", &[&tokens]).with_amount(700))
        .await;
    let decision = client
        .ok(all
            .with_amount(2)
            .with_costs(&[("requests", 0), ("tokens", 300)]))
        .await;

    assert_eq!(remaining(&decision), [58, 60, 9_000]);
    assert_eq!(
        (&*decision.rules[2].name, decision.rules[2].limit),
        ("tokens", 10_000)
    );
}

async fn a_named_rule_keeps_its_usage_when_it_changes(deployment: Deployment) {
    let client = deployment.client();
    for algorithm in ALGORITHMS {
        let charge =
            |limit, period| rate_limit("k", &[&rule(algorithm, limit, period).named("plan")]);
        client.ok(charge(5, DAY).with_amount(5)).await;

        let longer = client.ok(charge(5, 30 * DAY)).await;
        assert!(!longer.allowed);
        assert_eq!(remaining(&client.ok(charge(7, DAY)).await), [1]);

        let shorter = client.ok(charge(6, HOUR)).await;
        assert!(!shorter.allowed && duration(shorter.retry_after) <= HOUR);
    }
}

async fn a_forced_charge_leaves_a_debt(deployment: Deployment) {
    let client = deployment.client();
    for algorithm in ALGORITHMS {
        let charge = rate_limit("k", &[&rule(algorithm, 10, DAY).named("tokens")]);
        let free = charge.clone().with_costs(&[("tokens", 0)]);
        assert!(
            client
                .ok(charge.clone().with_amount(10).force())
                .await
                .allowed
        );
        assert!(client.ok(free.clone()).await.allowed);

        let past = charge
            .with_amount(10)
            .force()
            .with_id(&format!("{algorithm:?}"));
        for replayed in [false, true] {
            let decision = client.ok(past.clone()).await;
            assert_eq!((decision.allowed, decision.replayed), (false, replayed));
        }

        let in_debt = client.ok(free).await;
        assert!(!in_debt.allowed);
        assert_about(duration(in_debt.retry_after), DAY);
    }
}

async fn a_calendar_window_ends_with_the_local_day(deployment: Deployment) {
    let client = deployment.client();
    // A zone in which it is now about noon, so that no day ends during the test.
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs();
    let hours_behind = (now % 86_400 / 3_600) as i64 - 12;
    let daily = |behind: i64| calendar_rule(1, CalendarUnit::Day, &format!("Etc/GMT{behind:+}"));

    for (behind, allowed) in [
        (hours_behind, true),
        (hours_behind + 1, true),
        (hours_behind, false),
    ] {
        let decision = client.ok(rate_limit("k", &[&daily(behind)])).await;

        assert_eq!(decision.allowed, allowed);
        let left = 86_400 - (now as i64 - behind * 3_600) % 86_400;
        assert_about(duration(decision.rules[0].reset_after), secs(left as u64));
    }
    let usage = client.ok(inspect_rate_limit("k")).await.rules;
    assert!(
        usage
            .iter()
            .map(|it| (&*it.name, duration(it.period)))
            .eq([("", DAY); 2])
    );
}

async fn usage_is_shown_without_its_rules_until_it_is_reset(deployment: Deployment) {
    let client = deployment.client();
    let rules = ALGORITHMS.map(|algorithm| rule(algorithm, 3, DAY).with_subkey("ada"));
    let named = rules.clone().map(|rule| rule.named("plan"));
    for rules in [rules, named] {
        client
            .ok(rate_limit("k", &rules.each_ref()).with_amount(3))
            .await;
    }

    let mut usage = client
        .ok(inspect_rate_limit("k").with_subkey("ada"))
        .await
        .rules;

    usage.sort_by_key(|rule| (rule.name.clone(), rule.algorithm));
    let expected = ["", "plan"].map(|name| ALGORITHMS.map(|algorithm| (name, algorithm, DAY, 3)));
    let shown = usage
        .iter()
        .map(|it| (&*it.name, it.algorithm(), duration(it.period), it.used));
    assert_eq!(shown.collect::<Vec<_>>(), expected.concat());
    usage
        .iter()
        .for_each(|rule| assert_about(duration(rule.reset_after), DAY));

    for (subkey, found) in [("", false), ("ada", true), ("ada", false)] {
        assert_eq!(
            client
                .ok(reset_rate_limit("k").with_subkey(subkey))
                .await
                .found,
            found
        );
    }
    assert_eq!(
        client
            .ok(inspect_rate_limit("k").with_subkey("ada"))
            .await
            .rules,
        []
    );
}

async fn a_wrong_request_is_refused_by_field(deployment: Deployment) {
    let client = deployment.client();
    let hourly = rule(Algorithm::FixedWindow, 5, HOUR).named("a");
    let monthly = calendar_rule(5, CalendarUnit::Month, "");
    let from_day = |first_day| pb::Rule {
        calendar: monthly.calendar.clone().map(|calendar| pb::Calendar {
            first_day,
            ..calendar
        }),
        ..monthly.clone()
    };
    for (mention, wrong) in [
        ("name", hourly.clone().named("no spaces")),
        ("same name", rule(Algorithm::FixedWindow, 9, DAY).named("a")),
        (
            "Mars/Olympus",
            calendar_rule(5, CalendarUnit::Day, "Mars/Olympus"),
        ),
        (
            "time_zone",
            calendar_rule(5, CalendarUnit::Day, "Etc/Unknown"),
        ),
        ("unit", calendar_rule(5, CalendarUnit::Unspecified, "")),
        ("first_day", from_day(32)),
        ("first_day", from_day(-1)),
        (
            "calendar",
            pb::Rule {
                period: proto(HOUR),
                ..monthly.clone()
            },
        ),
        (
            "calendar",
            pb::Rule {
                algorithm: Algorithm::TokenBucket.into(),
                ..monthly.clone()
            },
        ),
    ] {
        assert_invalid(
            client.call(rate_limit("k", &[&hourly, &wrong])).await,
            mention,
        );
    }

    let good = rate_limit("k", &[&hourly]);
    for (mention, request) in [
        ("`tokens`", good.clone().with_costs(&[("tokens", 1)])),
        ("costs", good.clone().with_costs(&[("a", -1)])),
        ("subkey", good.clone().with_subkey("ada")),
        (
            "policy",
            pb::RateLimitRequest {
                policy: "free".into(),
                ..good.clone()
            },
        ),
        ("reservation", settle(&good, "")),
        ("reservation", settle(&good, "token").force()),
        (
            "settle_within",
            pb::RateLimitRequest {
                settle_within: proto(2 * DAY),
                ..good.reserve()
            },
        ),
    ] {
        assert_invalid(client.call(request).await, mention);
    }
    assert!(deployment.stored_keys().await.is_empty());
}
