//! Publish and Subscribe.

use bytes::Bytes;
use futures_util::future::join_all;
use tallybox::pb::{self, subscribe_response::Event};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(a_message_arrives_unchanged_and_in_order);
on_every_topology!(
    every_subscriber_on_every_replica_hears_a_message,
    a_subscriber_hears_only_its_channels_and_prefixes,
    a_message_that_matches_twice_arrives_once,
    the_empty_prefix_is_the_namespace_and_no_more,
    channels_are_plain_redis_channels_in_their_shortest_form,
    a_subscriber_that_leaves_takes_nothing_from_the_others,
    a_subscription_needs_a_channel_or_prefix,
);

/// Asserts the channels of the next messages, in any order: a cluster keeps none across channels.
async fn assert_hears(subscriber: &mut Subscriber, expected: &[&str]) {
    let mut heard = Vec::new();
    for _ in expected {
        match subscriber.next().await {
            Event::Message(message) => heard.push(message.channel),
            other => panic!("expected a message, got {other:?}"),
        }
    }
    heard.sort();
    assert_eq!(heard, expected);
}

async fn publish_on(client: &Client, channels: &[&str]) {
    for channel in channels {
        client.ok(publish(channel, "v")).await;
    }
}

async fn a_message_arrives_unchanged_and_in_order(deployment: Deployment) {
    let client = deployment.client();
    let mut subscriber = Subscriber::new(&client, subscribe(&["news"], &[])).await;
    let values = [Bytes::from_iter(0..=255), Bytes::new(), bytes("last")];

    let messages = values
        .clone()
        .map(|value| publish("news", "").with_value(value).operation());
    client.run_all(messages.into()).await.unwrap();

    for value in values {
        let expected = pb::ChannelMessage {
            channel: "news".into(),
            value,
            ..Default::default()
        };
        assert_eq!(subscriber.next().await, Event::Message(expected));
    }
}

async fn every_subscriber_on_every_replica_hears_a_message(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), deployment.client(), replica.client()];
    let subscribing = clients
        .iter()
        .map(|client| Subscriber::new(client, subscribe(&["news"], &[])));
    let subscribers = join_all(subscribing).await;

    clients[0].ok(publish("news", "☃")).await;

    for mut subscriber in subscribers {
        assert_eq!(subscriber.next().await, message("news", "☃"));
    }
}

async fn a_subscriber_hears_only_its_channels_and_prefixes(deployment: Deployment) {
    let client = deployment.client();
    let request = subscribe(&["exact", "star*"], &["a[1]:", "user:*"]);
    let mut subscriber = Subscriber::new(&client, request).await;

    publish_on(&client, &["exactly", "starry", "a1:x", "user"]).await;
    publish_on(&client, &["a[1]:x", "exact", "star*", "user:", "user:7"]).await;

    assert_hears(
        &mut subscriber,
        &["a[1]:x", "exact", "star*", "user:", "user:7"],
    )
    .await;
}

async fn a_message_that_matches_twice_arrives_once(deployment: Deployment) {
    let client = deployment.client();
    let request = subscribe(
        &["news", "news", &deployment.stored("news")],
        &["n", "ne", ""],
    );
    let mut subscriber = Subscriber::new(&client, request).await;

    for text in ["first", "second"] {
        client.ok(publish("news", text)).await;
        assert_eq!(subscriber.next().await, message("news", text));
    }
}

async fn the_empty_prefix_is_the_namespace_and_no_more(deployment: Deployment) {
    let (client, theirs) = (deployment.client(), deployment.neighbour());
    let mut ours = Subscriber::new(&client, subscribe(&[&theirs.stored("news")], &[""])).await;
    let mut their_own = Subscriber::new(&theirs.client(), subscribe(&[], &["*"])).await;

    theirs.client().ok(publish("news", "theirs")).await;
    assert_eq!(their_own.next().await, message("news", "theirs"));
    client.ok(publish("news", "ours")).await;

    assert_eq!(ours.next().await, message("news", "ours"));
}

async fn channels_are_plain_redis_channels_in_their_shortest_form(deployment: Deployment) {
    let client = deployment.client();
    let mut subscriber = Subscriber::new(&client, subscribe(&[], &[&deployment.stored("")])).await;
    let doubled = deployment.stored(&deployment.stored("news"));

    deployment
        .redis::<()>("PUBLISH", "news", &["from Redis"])
        .await;
    assert_eq!(subscriber.next().await, message("news", "from Redis"));

    client.ok(publish(&doubled, "v")).await;
    assert_eq!(subscriber.next().await, message(&doubled, "v"));
}

async fn a_subscriber_that_leaves_takes_nothing_from_the_others(deployment: Deployment) {
    let client = deployment.client();
    let request = subscribe(&["news"], &["user:"]);
    let leaving = Subscriber::new(&client, request.clone()).await;
    let mut staying = Subscriber::new(&client, request).await;

    drop(leaving);
    deployment.wait_for_gauge("tallybox_subscribers", 1).await;
    publish_on(&client, &["news", "user:7"]).await;

    assert_hears(&mut staying, &["news", "user:7"]).await;
}

async fn a_subscription_needs_a_channel_or_prefix(deployment: Deployment) {
    let mut grpc = deployment.client().grpc();

    assert_invalid(grpc.subscribe(subscribe(&[], &[])).await, "channel");
    assert_invalid(grpc.subscribe(subscribe(&[""], &["p"])).await, "channel");
}

async fn subscribed_connections(redis: &Redis) -> usize {
    redis
        .run::<String>(("CLIENT", "LIST", "TYPE", "pubsub"))
        .await
        .lines()
        .count()
}

#[tokio::test]
async fn subscribers_share_redis_connections_and_leave_no_subscription_behind() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let deployment = deployment
        .replica_with(|launch| launch.flag("--workers", "2"))
        .await;
    let redis = &deployment.backend.nodes[0];
    let clients = [(); 4].map(|()| deployment.client());

    let subscribers = join_all(
        (0..200)
            .zip(clients.iter().cycle())
            .map(|(number, client)| {
                let name = format!("topic{number}");
                Subscriber::new(
                    client,
                    subscribe(&[&name], if number % 2 == 0 { &["p"] } else { &[] }),
                )
            }),
    )
    .await;

    assert!((1..=2).contains(&subscribed_connections(redis).await));
    drop(subscribers);
    eventually("Redis has no subscriber", async || {
        subscribed_connections(redis).await == 0
    })
    .await;
}

#[tokio::test]
async fn after_a_lost_connection_the_stream_says_gap_and_goes_on() {
    for topology in [Topology::Standalone, Topology::Sentinel, Topology::Cluster] {
        let deployment = Deployment::private(topology).await;
        let client = deployment.client();
        let mut subscriber = Subscriber::new(&client, subscribe(&["news"], &["user:"])).await;

        for node in &deployment.backend.nodes {
            // Going on could also kill the connection that replaces it.
            if node
                .run::<usize>(("CLIENT", "KILL", "TYPE", "pubsub"))
                .await
                > 0
            {
                break;
            }
        }

        assert_eq!(subscriber.next().await, GAP);
        // A reader catches up when told of a gap, so nothing after that may be lost unannounced.
        publish_on(&client, &["news", "user:7"]).await;
        assert_hears(&mut subscriber, &["news", "user:7"]).await;
    }
}

#[tokio::test]
async fn a_slow_reader_gets_a_gap_and_holds_up_nobody() {
    const MESSAGES: usize = 150;
    let deployment = Deployment::standalone().await;
    let client = deployment.client();
    let mut slow = Subscriber::new(&deployment.client(), subscribe(&["news"], &[])).await;
    let mut quick = Subscriber::new(&deployment.client(), subscribe(&["news"], &[])).await;
    let text = "x".repeat(256 * 1024);

    for _ in 0..MESSAGES {
        client.ok(publish("news", &text)).await;
        assert!(quick.next().await == message("news", &text));
    }
    client.ok(publish("news", "while behind")).await;

    let mut heard = 0;
    while slow.next().await != GAP {
        heard += 1;
    }
    assert!(heard < MESSAGES);
    client.ok(publish("news", "caught up")).await;
    while slow.next().await != message("news", "caught up") {}
}

#[tokio::test]
async fn a_subscription_that_redis_refuses_fails_alone() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let confine = (
        "ACL",
        "SETUSER",
        "default",
        "resetchannels",
        format!("&{}", deployment.stored("*")),
    );
    deployment.backend.nodes[0].run::<()>(confine).await;
    let client = deployment.client();
    let mut permitted = Subscriber::new(&client, subscribe(&["news"], &[])).await;

    let refused = async {
        let outside = client.clone().in_namespace("elsewhere");
        outside
            .grpc()
            .subscribe(subscribe(&["news"], &[]))
            .await?
            .into_inner()
            .message()
            .await
    };

    let refusal = in_time("the refusal", refused).await;
    assert_fails(
        refusal,
        Code::FailedPrecondition,
        "REDIS_REFUSED",
        "permissions",
    );
    client.ok(publish("news", "v")).await;
    assert_eq!(permitted.next().await, message("news", "v"));
}
