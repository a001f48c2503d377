//! The sorted set operations.

use tallybox::pb;

use crate::support::{requests::*, *};

through_every_route!(
    zadd_counts_only_new_members,
    only_if_greater_keeps_each_best_score,
    a_write_renews_the_ttl_only_if_given_one,
    an_empty_list_of_members_does_nothing,
    zincr_by_counts_from_zero,
    scores_come_back_exactly,
    a_score_that_is_not_a_number_is_refused,
    zrank_gives_rank_and_score_from_either_end,
    zrange_reads_by_rank,
    zrange_by_score_reads_within_bounds,
    zrange_by_score_skips_and_limits,
    malformed_bounds_are_refused,
    removals_count_what_they_removed,
    a_missing_set_is_empty,
    a_member_may_be_any_text,
    ten_thousand_members_are_written_with_their_ttl,
);

const BOARD: [(&str, f64); 4] = [("a", 1.0), ("b", 2.0), ("c", 2.0), ("d", 4.5)];

async fn client_with_board(deployment: &Deployment) -> Client {
    let client = deployment.client();
    client.ok(zadd("z", &BOARD)).await;
    client
}

fn names(members: &[pb::ScoredMember]) -> String {
    members
        .iter()
        .map(|scored| scored.member.as_str())
        .collect()
}

async fn everything(client: &Client) -> Vec<pb::ScoredMember> {
    client.ok(zrange("z", 0, None)).await.members
}

async fn zadd_counts_only_new_members(deployment: Deployment) {
    let client = deployment.client();

    assert_eq!(
        client.ok(zadd("z", &[("a", 5.0), ("b", 2.0)])).await.added,
        2
    );
    assert_eq!(
        client
            .ok(zadd("z", &[("a", 1.0), ("c", 9.0), ("c", 3.0)]))
            .await
            .added,
        1
    );

    assert_eq!(
        everything(&client).await,
        scored(&[("a", 1.0), ("b", 2.0), ("c", 3.0)])
    );
    assert_eq!(client.ok(zcard("z")).await.count, 3);
    assert_eq!(deployment.redis::<f64>("ZSCORE", "z", &["c"]).await, 3.0);
}

async fn only_if_greater_keeps_each_best_score(deployment: Deployment) {
    let client = deployment.client();
    for ttl in [None, proto(HOUR)] {
        client.ok(del(&["z"])).await;
        client.ok(zadd("z", &[("a", 5.0), ("b", 5.0)])).await;
        let scores = zadd("z", &[("a", 1.0), ("b", 9.0), ("c", 2.0)]);

        let answer = client
            .ok(pb::ZAddRequest {
                only_if_greater: true,
                ttl,
                ..scores
            })
            .await;

        assert_eq!(answer.added, 1);
        assert_eq!(
            everything(&client).await,
            scored(&[("c", 2.0), ("a", 5.0), ("b", 9.0)])
        );
    }
}

async fn a_write_renews_the_ttl_only_if_given_one(deployment: Deployment) {
    let client = deployment.client();

    client.ok(zadd("z", &BOARD).with_ttl(HOUR)).await;
    client.ok(zadd("z", &BOARD)).await;
    client.ok(zincr("z", "a")).await;
    deployment.assert_ttl("z", HOUR).await;

    client.ok(zincr("z", "a").with_ttl(DAY)).await;
    deployment.assert_ttl("z", DAY).await;

    client.ok(zadd("z", &BOARD[1..]).with_ttl(HOUR)).await;
    deployment.assert_ttl("z", HOUR).await;
}

async fn an_empty_list_of_members_does_nothing(deployment: Deployment) {
    let client = client_with_board(&deployment).await;

    assert_eq!(client.ok(zadd("z", &[]).with_ttl(HOUR)).await.added, 0);
    assert_eq!(client.ok(zrem("z", &[])).await.removed, 0);

    assert_eq!(deployment.ttl_at("z").await, None);
}

async fn zincr_by_counts_from_zero(deployment: Deployment) {
    let client = deployment.client();

    assert_eq!(client.ok(zincr("z", "a")).await.score, 1.0);
    assert_eq!(
        client.ok(zincr("z", "a").with_points(-2.5)).await.score,
        -1.5
    );
    assert_eq!(client.ok(zincr("z", "b").with_points(0.0)).await.score, 0.0);
}

async fn scores_come_back_exactly(deployment: Deployment) {
    let client = deployment.client();
    let finite = [
        0.1 + 0.2,
        -1e-300,
        2f64.powi(53) + 2.0,
        f64::MAX,
        f64::MIN_POSITIVE,
        5e-324,
    ];

    for score in finite.into_iter().chain([f64::INFINITY, f64::NEG_INFINITY]) {
        client.ok(zadd("z", &[("m", score)]).with_ttl(HOUR)).await;

        let unchanged = zincr("z", "m").with_points(0.0);
        assert_eq!(everything(&client).await, scored(&[("m", score)]));
        assert_eq!(
            client.ok(zrange_by_score("z", "", "")).await.members[0].score,
            score
        );
        assert_eq!(client.ok(zrank("z", "m")).await.score, score);
        assert_eq!(
            client.ok(unchanged.with_id(&score.to_string())).await.score,
            score
        );
    }
}

async fn a_score_that_is_not_a_number_is_refused(deployment: Deployment) {
    let client = deployment.client();

    assert_invalid(
        client.call(zadd("z", &[("a", 1.0), ("b", f64::NAN)])).await,
        "score",
    );
    for by in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        assert_invalid(client.call(zincr("z", "a").with_points(by)).await, "by");
    }
    assert!(!deployment.holds("z").await);
}

async fn zrank_gives_rank_and_score_from_either_end(deployment: Deployment) {
    let client = client_with_board(&deployment).await;
    let at = |rank, score| pb::ZRankResponse {
        found: true,
        rank,
        score,
    };

    assert_eq!(client.ok(zrank("z", "a")).await, at(0, 1.0));
    assert_eq!(client.ok(zrank("z", "c")).await, at(2, 2.0));
    assert_eq!(client.ok(zrank("z", "c").reversed()).await, at(1, 2.0));
    assert_eq!(
        client.ok(zrank("z", "x")).await,
        pb::ZRankResponse::default()
    );
}

async fn zrange_reads_by_rank(deployment: Deployment) {
    let client = client_with_board(&deployment).await;

    for (start, stop, ascending, descending) in [
        (0, None, "abcd", "dcba"),
        (0, Some(0), "a", "d"),
        (1, Some(2), "bc", "cb"),
        (-2, None, "cd", "ba"),
        (1, Some(-2), "bc", "cb"),
        (2, Some(1), "", ""),
        (4, None, "", ""),
        (0, Some(-5), "", ""),
        (i64::MIN, Some(i64::MAX), "abcd", "dcba"),
        (i64::MAX, Some(i64::MAX), "", ""),
    ] {
        let range = zrange("z", start, stop);
        assert_eq!(
            names(&client.ok(range.clone()).await.members),
            ascending,
            "{range:?}"
        );
        assert_eq!(
            names(&client.ok(range.reversed()).await.members),
            descending
        );
    }
}

async fn zrange_by_score_reads_within_bounds(deployment: Deployment) {
    let client = client_with_board(&deployment).await;

    for (min, max, ascending) in [
        ("", "", "abcd"),
        ("-inf", "+inf", "abcd"),
        ("2", "", "bcd"),
        ("(2", "", "d"),
        ("", "(2", "a"),
        ("2", "2", "bc"),
        ("(1", "4.5", "bcd"),
        ("-1e3", "2e0", "abc"),
        ("3", "2", ""),
    ] {
        let range = zrange_by_score("z", min, max);
        let descending: String = ascending.chars().rev().collect();
        assert_eq!(
            names(&client.ok(range.clone()).await.members),
            ascending,
            "{range:?}"
        );
        assert_eq!(
            names(&client.ok(range.reversed()).await.members),
            descending
        );
    }
}

async fn zrange_by_score_skips_and_limits(deployment: Deployment) {
    let client = client_with_board(&deployment).await;
    let page = |offset, limit| pb::ZRangeByScoreRequest {
        offset,
        limit,
        ..zrange_by_score("z", "2", "")
    };

    for (offset, limit, ascending, descending) in [
        (1, None, "cd", "cb"),
        (0, Some(2), "bc", "dc"),
        (2, Some(5), "d", "b"),
        (0, Some(0), "", ""),
        (1, Some(i64::MAX), "cd", "cb"),
        (i64::MAX, Some(i64::MAX), "", ""),
    ] {
        assert_eq!(
            names(&client.ok(page(offset, limit)).await.members),
            ascending
        );
        assert_eq!(
            names(&client.ok(page(offset, limit).reversed()).await.members),
            descending
        );
    }
    assert_invalid(client.call(page(-1, None)).await, "offset");
    assert_invalid(client.call(page(0, Some(-1))).await, "limit");
}

async fn malformed_bounds_are_refused(deployment: Deployment) {
    let client = client_with_board(&deployment).await;

    for bound in ["five", "nan", "(", "((1", "[1", "1 2"] {
        assert_invalid(client.call(zrange_by_score("z", bound, "")).await, "min");
        assert_invalid(client.call(zrem_by_score("z", "-inf", bound)).await, "max");
    }
    assert_invalid(client.call(zrem_by_score("z", "", "+inf")).await, "min");
    assert_invalid(client.call(zrem_by_score("z", "-inf", "")).await, "max");
    assert_eq!(everything(&client).await, scored(&BOARD));
}

async fn removals_count_what_they_removed(deployment: Deployment) {
    let client = client_with_board(&deployment).await;

    assert_eq!(client.ok(zrem_by_score("z", "(1", "2")).await.removed, 2);
    assert_eq!(names(&everything(&client).await), "ad");
    assert_eq!(client.ok(zrem("z", &["a", "b", "d", "a"])).await.removed, 2);

    assert!(!deployment.holds("z").await);
}

async fn a_missing_set_is_empty(deployment: Deployment) {
    let client = deployment.client();

    assert_eq!(everything(&client).await, []);
    assert_eq!(client.ok(zrange_by_score("z", "", "")).await.members, []);
    assert_eq!(client.ok(zcard("z")).await.count, 0);
    assert!(!client.ok(zrank("z", "a")).await.found);
    assert_eq!(client.ok(zrem("z", &["a"])).await.removed, 0);
    assert_eq!(
        client.ok(zrem_by_score("z", "-inf", "+inf")).await.removed,
        0
    );
}

async fn a_member_may_be_any_text(deployment: Deployment) {
    let client = deployment.client();
    let members = [
        ("", 1.0),
        ("NX", 2.0),
        ("a b\r\n\0", 3.0),
        ("007", 4.0),
        ("☃", 5.0),
    ];

    client.ok(zadd("z", &members).with_ttl(HOUR)).await;

    assert_eq!(everything(&client).await, scored(&members));
}

/// More than Lua can unpack at once.
async fn ten_thousand_members_are_written_with_their_ttl(deployment: Deployment) {
    let client = deployment.client();
    let names = Vec::from_iter((0..10_000).map(|number| number.to_string()));
    let members = Vec::from_iter(
        names
            .iter()
            .zip(0..)
            .map(|(name, n)| (&**name, f64::from(n))),
    );

    assert_eq!(
        client.ok(zadd("z", &members).with_ttl(HOUR)).await.added,
        10_000
    );

    deployment.assert_ttl("z", HOUR).await;
    assert_eq!(everything(&client).await, scored(&members));
    assert_eq!(
        client
            .ok(pb::ZRemRequest {
                key: "z".into(),
                members: names
            })
            .await
            .removed,
        10_000
    );
}
