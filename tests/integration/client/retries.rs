//! What callers see when answers are lost and servers come and go.

use std::{cell::Cell, time::Instant};

use futures_util::{TryStreamExt, future::join_all};
use tallybox::client::{Builder, Client, Code, ErrorReason, Event, Rule, Topic};

use super::{PIPELINING, builder, builder_at, connect};
use crate::support::{Deployment, HOUR, Proxy, Tallybox, eventually, free_port, in_time, millis};

/// A client whose answers can be lost on the way.
struct Lossy {
    client: Client,
    direct: Client,
    proxy: Proxy,
}

impl Lossy {
    async fn new(deployment: &Deployment, settings: impl Fn(Builder) -> Builder) -> Self {
        let deployment = deployment.neighbour();
        let proxy = Proxy::to(deployment.server.address()).await;
        let client = settings(builder_at(proxy.address(), &deployment))
            .connect()
            .await
            .unwrap();
        Self {
            client,
            direct: connect(&deployment).await,
            proxy,
        }
    }

    /// Breaks the connection in place of the call's answer, once `has_run` says that it has.
    async fn losing_answer<T>(
        &self,
        call: impl IntoFuture<Output = T>,
        has_run: impl AsyncFn(&Client) -> bool,
    ) -> T {
        self.client.get("opens the stream").await.unwrap();
        self.proxy.hold_replies();
        let interrupt = async {
            eventually("the call runs", async || has_run(&self.direct).await).await;
            self.proxy.close_connections().await;
        };
        tokio::join!(call, interrupt).0
    }

    async fn losing_write<T>(&self, key: &str, call: impl IntoFuture<Output = T>) -> T {
        let exists = async |direct: &Client| direct.inspect(key).await.unwrap().is_some();
        self.losing_answer(call, exists).await
    }
}

#[tokio::test]
async fn a_count_whose_answer_is_lost_is_retried_and_counts_once() {
    let deployment = Deployment::standalone().await;
    for pipelining in PIPELINING {
        let lossy = Lossy::new(&deployment, |builder| builder.pipelining(pipelining)).await;
        let client = &lossy.client;
        let limit = |client| Client::rate_limit(client, "r", [Rule::fixed_window(9, HOUR)]);
        let remaining = async || limit(&lossy.direct).peek().await.unwrap().rules[0].remaining;

        let count = lossy.losing_write("n", client.incr("n")).await;
        let window = lossy
            .losing_write("w", client.incr_fixed_window("w", HOUR))
            .await;
        let score = lossy
            .losing_write("z", client.zincr_by("z", "ada", 1.0))
            .await;
        let charge = lossy
            .losing_answer(limit(client), async |_| remaining().await < 9)
            .await;

        assert_eq!(
            (count.unwrap(), window.unwrap().count, score.unwrap()),
            (1, 1, 1.0)
        );
        assert!(charge.unwrap().allowed);
        assert_eq!(remaining().await, 8);
    }
}

#[tokio::test]
async fn any_other_write_whose_answer_is_lost_is_not_repeated() {
    let deployment = Deployment::standalone().await;
    for pipelining in PIPELINING {
        let lossy = Lossy::new(&deployment, |builder| builder.pipelining(pipelining)).await;
        let mut batch = lossy.client.batch();
        batch.add(lossy.client.incr("n"));

        let lock = lossy
            .losing_write("lock", lossy.client.set("lock", "mine"))
            .await;
        let batch = lossy.losing_write("n", batch.run()).await;

        for error in [lock.unwrap_err(), batch.unwrap_err()] {
            assert_eq!(
                (error.code(), error.reason()),
                (Code::Unknown, ErrorReason::OutcomeUnknown)
            );
        }
        assert_eq!(lossy.client.get_int("n").await.unwrap(), Some(1));
    }
}

#[tokio::test]
async fn a_read_whose_answer_is_lost_is_retried() {
    let deployment = Deployment::standalone().await;
    let lossy = Lossy::new(&deployment, |builder| builder).await;
    lossy.direct.set("k", "v").await.unwrap();
    let hits = async || {
        deployment
            .server
            .metric("tallybox_lookups_total", &[("result", "hit")])
            .await
    };

    let value = lossy
        .losing_answer(lossy.client.get("k"), async |_| hits().await > 0.0)
        .await;

    assert_eq!(value.unwrap().unwrap(), "v");
    assert_eq!(hits().await, 2.0);
}

#[tokio::test]
async fn without_retries_only_a_named_count_is_safe_to_make_again() {
    let deployment = Deployment::standalone().await;
    let lossy = Lossy::new(&deployment, |builder| builder.retries(0)).await;
    let named = || lossy.client.incr("named").request_id("order");

    let unnamed = lossy.losing_write("n", lossy.client.incr("n")).await;
    let lost = lossy.losing_write("named", named()).await;

    assert_eq!(unnamed.unwrap_err().reason(), ErrorReason::OutcomeUnknown);
    assert_eq!(lost.unwrap_err().code(), Code::Unavailable);
    assert_eq!(named().await.unwrap(), 1);
}

#[tokio::test]
async fn without_retries_a_count_leaves_no_id_in_redis() {
    let deployment = Deployment::standalone().await;
    let client = builder(&deployment).retries(0).connect().await.unwrap();

    client.incr("n").await.unwrap();

    assert_eq!(
        deployment.stored_keys().await,
        [deployment.stored("n").into_bytes()]
    );
}

#[tokio::test]
async fn calls_made_while_the_server_is_away_go_through_once_it_is_there() {
    let deployment = Deployment::standalone().await;
    for pipelining in PIPELINING {
        let address = format!("127.0.0.1:{}", free_port());
        let builder = builder_at(&address, &deployment.neighbour()).pipelining(pipelining);
        let patient = builder.clone().retries(usize::MAX).connect_lazy().unwrap();

        let refused = builder.retries(1).connect_lazy().unwrap().incr("n").await;
        let arrival = deployment.replica_with(|launch| launch.flag("--listen", &address));
        let subscribe = patient.subscribe(&[Topic::Channel("news")]);
        let (stored, subscribed, _server) =
            tokio::join!(patient.set_nx("k", "v"), subscribe, arrival);

        assert_eq!(refused.unwrap_err().code(), Code::Unavailable);
        assert!(stored.unwrap());
        assert!(subscribed.is_ok());
    }
}

#[tokio::test]
async fn counts_stay_exact_while_the_server_is_stopped_and_killed() {
    let deployment = Deployment::standalone().await;
    let address = format!("127.0.0.1:{}", free_port());
    let client = builder_at(&address, &deployment)
        .retries(usize::MAX)
        .connect_lazy()
        .unwrap();
    let (counted, done) = (Cell::new(0), Cell::new(false));
    let count = async || {
        while !done.get() {
            client.incr("n").await.unwrap();
            counted.set(counted.get() + 1);
        }
    };
    let serve = async || {
        let replica = deployment
            .replica_with(|launch| launch.flag("--listen", &address))
            .await;
        let before = counted.get();
        eventually("counting goes on", async || counted.get() > before + 200).await;
        replica
    };
    let upheaval = async {
        serve().await.server.stop().await;
        serve().await.server.kill().await;
        let last = serve().await;
        done.set(true);
        last
    };

    let (_, _last) = tokio::join!(join_all((0..32).map(|_| count())), upheaval);

    assert_eq!(client.get_int("n").await.unwrap(), Some(counted.get()));
}

#[tokio::test]
async fn no_write_fails_when_the_server_retires_its_connections() {
    let launch = Tallybox::launch().flag("--max-connection-age", "100ms");
    let deployment = Deployment::on_shared_redis(launch).await;
    for pipelining in PIPELINING {
        let builder = builder(&deployment.neighbour()).pipelining(pipelining);
        let client = builder.retries(usize::MAX).connect().await.unwrap();
        let started = Instant::now();
        let write = async |writer| {
            for number in (0..).take_while(|_| started.elapsed() < millis(1000)) {
                assert!(
                    client
                        .set_nx(format!("{writer}:{number}"), "v")
                        .await
                        .unwrap()
                );
            }
        };

        join_all((0..16).map(write)).await;
    }
}

#[tokio::test]
async fn a_call_that_gets_no_answer_ends_at_its_timeout() {
    let deployment = Deployment::standalone().await;
    for pipelining in PIPELINING {
        let lossy = Lossy::new(&deployment, |builder| builder.pipelining(pipelining)).await;
        lossy.client.get("k").await.unwrap();
        lossy.proxy.silence_connections();

        let error = lossy
            .client
            .set("k", "v")
            .timeout(millis(50))
            .await
            .unwrap_err();

        assert_eq!(error.code(), Code::DeadlineExceeded);
    }
}

#[tokio::test]
async fn a_subscription_whose_connection_breaks_reports_a_gap_and_goes_on() {
    let deployment = Deployment::standalone().await;
    let lossy = Lossy::new(&deployment, |builder| builder).await;
    let mut events = lossy
        .client
        .subscribe(&[Topic::Channel("news")])
        .await
        .unwrap();
    let mut next = async || {
        in_time("an event", events.try_next())
            .await
            .unwrap()
            .unwrap()
    };

    lossy.proxy.close_connections().await;

    assert_eq!(next().await, Event::Gap);
    lossy.direct.publish("news", "back").await.unwrap();
    assert!(matches!(next().await, Event::Message { value, .. } if value == "back"));
}
