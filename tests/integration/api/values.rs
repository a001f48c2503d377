//! Get, MGet, GetEx, GetDel, Set, SetNX and SetXX.

use bytes::Bytes;
use futures_util::future::join_all;
use tallybox::pb::{self, get_response::Data};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    a_missing_key_is_an_answer,
    any_bytes_come_back_unchanged,
    text_and_bytes_are_the_same_value,
    an_empty_value_is_a_hit,
    values_are_plain_redis_strings,
    bytes_that_are_not_utf8_cannot_be_read_as_text,
    a_write_needs_a_value,
    set_replaces_a_key_of_any_type_and_its_ttl,
    compare_and_set_stores_only_over_the_expected_value,
    compare_and_set_keeps_the_ttl_unless_given_one,
    set_nx_stores_only_on_a_free_key,
    set_xx_never_brings_back_a_key,
    set_xx_keeps_the_ttl_unless_given_one,
    mget_answers_each_key_in_order,
    get_ex_renews_what_it_reads,
    of_many_callers_one_gets_what_get_del_removes,
    of_many_callers_one_wins_each_race_to_write,
);

const NOT_UTF8: Bytes = Bytes::from_static(b"\xFF\x00\r\n\xFE");

fn hit(data: Data) -> pb::GetResponse {
    pb::GetResponse {
        found: true,
        data: Some(data),
    }
}

async fn a_missing_key_is_an_answer(deployment: Deployment) {
    let client = deployment.client();

    assert_eq!(client.ok(get("k")).await, pb::GetResponse::default());
    assert_eq!(client.ok(get_text("k")).await, pb::GetResponse::default());
    assert!(!client.ok(get_ex("k", HOUR)).await.found);
    assert!(!client.ok(get_del("k")).await.found);
    assert!(!deployment.holds("k").await);
}

async fn any_bytes_come_back_unchanged(deployment: Deployment) {
    let client = deployment.client();
    let every_byte = Bytes::from_iter(0..=255);

    assert!(
        client
            .ok(set("k", "").with_value(every_byte.clone()))
            .await
            .stored
    );

    assert_eq!(
        client.ok(get("k")).await,
        hit(Data::Value(every_byte.clone()))
    );
    assert_eq!(client.ok(get_ex("k", HOUR)).await.value, every_byte);
    assert_eq!(client.ok(get_del("k")).await.value, every_byte);
}

async fn text_and_bytes_are_the_same_value(deployment: Deployment) {
    let client = deployment.client();

    client.ok(set_nx("k", "naïve ☃")).await;
    assert_eq!(
        client.ok(get("k")).await,
        hit(Data::Value(bytes("naïve ☃")))
    );

    client.ok(set_xx("k", "").with_value(bytes("雪"))).await;
    assert_eq!(client.ok(get_text("k")).await, hit(Data::Text("雪".into())));
}

async fn an_empty_value_is_a_hit(deployment: Deployment) {
    let client = deployment.client();
    let empty = hit(Data::Value(Bytes::new()));

    client.ok(set_nx("k", "").with_value(Bytes::new())).await;

    assert_eq!(client.ok(get("k")).await, empty);
    assert_eq!(client.ok(mget(&["k"])).await.results, [empty]);
    assert_eq!(
        client.ok(get_text("k")).await,
        hit(Data::Text(String::new()))
    );
    assert!(client.ok(get_ex("k", HOUR)).await.found);
    assert!(client.ok(get_del("k")).await.found);
}

async fn values_are_plain_redis_strings(deployment: Deployment) {
    let client = deployment.client();

    client.ok(set("ours", "from Tallybox")).await;
    deployment
        .redis::<()>("SET", "theirs", &["from Redis"])
        .await;

    assert_eq!(deployment.text_at("ours").await.unwrap(), "from Tallybox");
    assert_eq!(
        client.ok(get_text("theirs")).await,
        hit(Data::Text("from Redis".into()))
    );
}

async fn bytes_that_are_not_utf8_cannot_be_read_as_text(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "").with_value(NOT_UTF8)).await;
    let mget_text = pb::MGetRequest {
        as_text: true,
        ..mget(&["k"])
    };

    for read in operations![get_text("k"), mget_text] {
        assert_fails(
            client.run(read).await,
            Code::FailedPrecondition,
            "NOT_UTF8",
            "UTF-8",
        );
    }
}

async fn a_write_needs_a_value(deployment: Deployment) {
    let client = deployment.client();

    for write in operations![
        pb::SetRequest {
            data: None,
            ..set("k", "")
        },
        pb::SetNxRequest {
            data: None,
            ..set_nx("k", "")
        },
        pb::SetXxRequest {
            data: None,
            ..set_xx("k", "")
        },
        pb::PublishRequest {
            data: None,
            ..publish("k", "")
        },
    ] {
        assert_invalid(client.run(write).await, "value");
    }
    assert!(!deployment.holds("k").await);
}

async fn set_replaces_a_key_of_any_type_and_its_ttl(deployment: Deployment) {
    let client = deployment.client();
    client.ok(hset("k", &[("f", "v")]).with_ttl(HOUR)).await;

    assert!(client.ok(set("k", "new")).await.stored);

    assert_eq!(deployment.text_at("k").await.unwrap(), "new");
    assert_eq!(deployment.ttl_at("k").await, None);
}

async fn compare_and_set_stores_only_over_the_expected_value(deployment: Deployment) {
    let client = deployment.client();
    assert!(
        !client.ok(set("k", "new").if_text("")).await.stored,
        "missing is not empty"
    );
    client.ok(set("k", "").with_value(NOT_UTF8)).await;

    assert!(
        !client
            .ok(set("k", "new").if_text("other").with_ttl(HOUR))
            .await
            .stored
    );
    assert_eq!(deployment.ttl_at("k").await, None);
    assert!(client.ok(set("k", "").if_bytes(NOT_UTF8)).await.stored);
    assert!(client.ok(set("k", "last").if_text("")).await.stored);

    assert_eq!(deployment.text_at("k").await.unwrap(), "last");
}

async fn compare_and_set_keeps_the_ttl_unless_given_one(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "1").with_ttl(HOUR)).await;

    client.ok(set("k", "2").if_text("1")).await;
    deployment.assert_ttl("k", HOUR).await;

    client.ok(set("k", "3").if_text("2").with_ttl(DAY)).await;
    deployment.assert_ttl("k", DAY).await;

    client.ok(set("k", "4").if_text("3").with_no_expiry()).await;
    assert_eq!(deployment.ttl_at("k").await, None);
}

async fn set_nx_stores_only_on_a_free_key(deployment: Deployment) {
    let client = deployment.client();
    client.ok(hset("hash", &[("f", "v")])).await;

    assert!(client.ok(set_nx("k", "first").with_ttl(HOUR)).await.stored);
    assert!(!client.ok(set_nx("k", "second").with_ttl(DAY)).await.stored);
    assert!(!client.ok(set_nx("hash", "second")).await.stored);

    assert_eq!(deployment.text_at("k").await.unwrap(), "first");
    deployment.assert_ttl("k", HOUR).await;
}

async fn set_xx_never_brings_back_a_key(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "old")).await;
    assert!(client.ok(set_xx("k", "new")).await.stored);
    assert_eq!(deployment.text_at("k").await.unwrap(), "new");
    client.ok(del(&["k"])).await;

    assert!(!client.ok(set_xx("k", "late").with_ttl(HOUR)).await.stored);

    assert!(!deployment.holds("k").await);
}

async fn set_xx_keeps_the_ttl_unless_given_one(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "1").with_ttl(HOUR)).await;

    client.ok(set_xx("k", "2")).await;
    deployment.assert_ttl("k", HOUR).await;

    client.ok(set_xx("k", "3").with_ttl(DAY)).await;
    deployment.assert_ttl("k", DAY).await;

    client.ok(set_xx("k", "4").with_no_expiry()).await;
    assert_eq!(deployment.ttl_at("k").await, None);
}

async fn mget_answers_each_key_in_order(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{t}a", "A")).await;
    client.ok(set("{t}b", "B")).await;
    let keys = mget(&["{t}b", "{t}missing", "{t}a", "{t}b"]);

    let results = client
        .ok(pb::MGetRequest {
            as_text: true,
            ..keys
        })
        .await
        .results;

    let text = |text: &str| hit(Data::Text(text.into()));
    assert_eq!(
        results,
        [text("B"), pb::GetResponse::default(), text("A"), text("B")]
    );
    assert_eq!(client.ok(mget(&[])).await.results, []);
}

async fn get_ex_renews_what_it_reads(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("session", "v").with_ttl(HOUR)).await;

    let read = client.ok(get_ex("session", DAY)).await;

    assert_eq!((read.found, read.value), (true, bytes("v")));
    deployment.assert_ttl("session", DAY).await;
}

async fn of_many_callers_one_gets_what_get_del_removes(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("ticket", "once")).await;

    let answers = join_all((0..20).map(|_| client.ok(get_del("ticket")))).await;

    let winners: Vec<_> = answers
        .iter()
        .filter(|a| a.found)
        .map(|a| &a.value)
        .collect();
    assert_eq!(winners, ["once"]);
    assert!(!deployment.holds("ticket").await);
}

async fn of_many_callers_one_wins_each_race_to_write(deployment: Deployment) {
    let client = deployment.client();

    let created = join_all((0..20).map(|_| client.ok(set_nx("k", "old")))).await;
    let swapped = join_all((0..20).map(|_| client.ok(set("k", "new").if_text("old")))).await;

    assert_eq!(created.iter().filter(|answer| answer.stored).count(), 1);
    assert_eq!(swapped.iter().filter(|answer| answer.stored).count(), 1);
}
