//! Callers of GetOrLease who wait for another's Fill.

use std::time::Instant;

use tallybox::pb::{self, GetOrLeaseResponse};
use tokio::task::JoinSet;

use crate::support::{requests::*, *};

on_every_topology!(
    a_thousand_misses_over_two_replicas_cause_one_load,
    one_waiter_takes_over_from_a_loader_that_died,
    one_waiter_takes_over_a_released_or_voided_lease,
    waiters_get_what_is_written_without_a_fill,
    waiters_on_different_entries_are_apart,
    a_wait_that_runs_out_is_an_answer,
    an_operation_in_a_batch_does_not_wait,
    a_waiter_that_left_takes_no_lease_with_it,
);

const WAITERS: &str = "tallybox_waiters";

fn patient(key: &str) -> pb::GetOrLeaseRequest {
    get_or_lease(key).with_lease_ttl(HOUR).with_wait(HOUR)
}

/// Calls that run in the background.
#[derive(Default)]
struct Crowd(JoinSet<Result<GetOrLeaseResponse, tonic::Status>>);

impl Crowd {
    fn add(&mut self, size: usize, client: &Client, request: &pb::GetOrLeaseRequest) {
        for _ in 0..size {
            let (client, request) = (client.clone(), request.clone());
            self.0.spawn(async move { client.call(request).await });
        }
    }

    /// `size` callers on each replica, all of them waiting by the time this returns.
    async fn waiting(
        size: usize,
        replicas: &[&Deployment],
        request: &pb::GetOrLeaseRequest,
    ) -> Self {
        let mut crowd = Self::default();
        for replica in replicas {
            crowd.add(size, &replica.client(), request);
            replica.wait_for_gauge(WAITERS, size).await;
        }
        crowd
    }

    async fn next(&mut self) -> GetOrLeaseResponse {
        let answer = in_time("a waiter is answered", self.0.join_next()).await;
        answer.unwrap().unwrap().unwrap()
    }

    async fn assert_all_get(mut self, value: &str) {
        while !self.0.is_empty() {
            let answer = self.next().await;
            assert_eq!(
                (answer.found, answer.value, &*answer.lease),
                (true, bytes(value), "")
            );
        }
    }

    /// The first caller to be answered has the lease, and all the others get what it loads.
    async fn assert_one_loads(mut self, client: &Client) {
        let loader = self.next().await;
        assert!(!loader.found);
        assert!(client.ok(fill("k", &loader.lease, "loaded")).await.stored);
        self.assert_all_get("loaded").await;
    }
}

async fn a_thousand_misses_over_two_replicas_cause_one_load(deployment: Deployment) {
    let replica = deployment.replica().await;
    let mut crowd = Crowd::default();

    crowd.add(500, &deployment.client(), &patient("k"));
    crowd.add(500, &replica.client(), &patient("k"));

    eventually("all but one wait", async || {
        let here = deployment.server.metric(WAITERS, &[]).await;
        here + replica.server.metric(WAITERS, &[]).await == 999.0
    })
    .await;
    crowd.assert_one_loads(&deployment.client()).await;
}

async fn one_waiter_takes_over_from_a_loader_that_died(deployment: Deployment) {
    let (client, replica) = (deployment.client(), deployment.replica().await);
    let mut crowd = Crowd::default();
    client
        .ok(get_or_lease("k").with_lease_ttl(millis(300)))
        .await;

    crowd.add(20, &client, &patient("k"));
    crowd.add(20, &replica.client(), &patient("k"));

    crowd.assert_one_loads(&client).await;
}

async fn one_waiter_takes_over_a_released_or_voided_lease(deployment: Deployment) {
    let (client, replica) = (deployment.client(), deployment.replica().await);
    for releases in [true, false] {
        client.ok(del(&["k"])).await;
        let lease = client.ok(patient("k")).await.lease;
        let crowd = Crowd::waiting(20, &[&deployment, &replica], &patient("k")).await;

        let ending = if releases {
            release_lease("k", &lease).operation()
        } else {
            del(&["k"]).operation()
        };
        client.run(ending).await.unwrap();

        crowd.assert_one_loads(&client).await;
    }
}

async fn waiters_get_what_is_written_without_a_fill(deployment: Deployment) {
    deployment.client().ok(patient("k")).await;
    let crowd = Crowd::waiting(5, &[&deployment], &patient("k")).await;

    deployment
        .redis::<()>("SET", "k", &["by another Redis client"])
        .await;

    crowd.assert_all_get("by another Redis client").await;
}

async fn waiters_on_different_entries_are_apart(deployment: Deployment) {
    let neighbour = deployment.neighbour();
    let entries = [(&deployment, "a"), (&deployment, "b"), (&neighbour, "a")];
    let mut loads = Vec::new();
    for (owner, field) in entries {
        let (client, request) = (owner.client(), patient("h").with_field(field));
        let filling = fill("h", &client.ok(request.clone()).await.lease, "").with_field(field);
        let mut crowd = Crowd::default();
        crowd.add(3, &client, &request);
        loads.push((client, filling, crowd));
    }
    deployment.wait_for_gauge(WAITERS, 9).await;

    for ((client, filling, crowd), value) in loads.into_iter().zip(["1", "2", "3"]) {
        client.ok(filling.with_value(bytes(value))).await;
        crowd.assert_all_get(value).await;
    }
}

async fn a_wait_that_runs_out_is_an_answer(deployment: Deployment) {
    let client = deployment.client();
    client.ok(patient("k")).await;
    let _patient = Crowd::waiting(1, &[&deployment], &patient("k")).await;

    let answer = in_time("the wait", client.ok(patient("k").with_wait(millis(50)))).await;

    assert_eq!(answer, GetOrLeaseResponse::default());
}

async fn an_operation_in_a_batch_does_not_wait(deployment: Deployment) {
    deployment.client().ok(patient("k")).await;

    for route in [Route::Batch, Route::Pipeline, Route::Transaction] {
        let answer = in_time(
            "the call",
            deployment.client().through(route).ok(patient("k")),
        )
        .await;
        assert_eq!(answer, GetOrLeaseResponse::default());
    }
}

async fn a_waiter_that_left_takes_no_lease_with_it(deployment: Deployment) {
    let client = deployment.client();
    let lease = client.ok(patient("k")).await.lease;
    let leaving = Crowd::waiting(5, &[&deployment], &patient("k")).await;
    let mut staying = Crowd::default();
    staying.add(2, &client, &patient("k"));
    deployment.wait_for_gauge(WAITERS, 7).await;

    drop(leaving);
    deployment.wait_for_gauge(WAITERS, 2).await;
    client.ok(release_lease("k", &lease)).await;

    staying.assert_one_loads(&client).await;
}

#[tokio::test]
async fn an_unset_wait_ends_before_the_deadline() {
    let deployment = Deployment::standalone().await;
    let client = deployment.client();
    client.ok(patient("k")).await;

    // On a busy machine an answer can still come too late.
    let answer = eventually_some("a wait is answered", async || {
        let mut request = tonic::Request::new(pb::GetOrLeaseRequest {
            wait: None,
            ..patient("k")
        });
        request.set_timeout(secs(2));
        client.grpc().get_or_lease(request).await.ok()
    })
    .await;

    assert_eq!(answer.into_inner(), GetOrLeaseResponse::default());
}

#[tokio::test]
async fn a_lease_granted_to_a_caller_that_has_left_is_released() {
    for route in Route::ALL {
        let deployment = Deployment::private(Topology::Standalone).await;
        let client = deployment.client().through(route);
        // Otherwise the held call would only be told that Redis lacks the script.
        client.ok(patient("loads the script")).await;
        deployment.hold_writes().await;
        let mut leaving = Crowd::default();
        leaving.add(1, &client, &patient("k"));
        deployment.wait_for_held_write().await;
        drop(leaving);
        deployment
            .wait_for_gauge("tallybox_calls_in_flight", 0)
            .await;

        deployment.release_writes().await;

        let next = in_time("a lease", deployment.client().ok(patient("k"))).await;
        assert_ne!(next.lease, "");
    }
}

#[tokio::test]
async fn the_load_on_redis_does_not_grow_with_the_waiters() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let commands = async || {
        let total = deployment.backend.nodes[0]
            .info("total_commands_processed")
            .await;
        total.unwrap().parse::<u128>().unwrap()
    };
    deployment.client().ok(patient("k")).await;
    let _crowd = Crowd::waiting(500, &[&deployment], &patient("k")).await;

    let (started, before) = (Instant::now(), commands().await);
    tokio::time::sleep(millis(500)).await;
    let spent = commands().await - before;

    // A poll is one script of a few commands. A poll for each waiter would be hundreds.
    let polls = started.elapsed().as_millis() / 20 + 1;
    assert!(
        spent < 20 * polls,
        "{spent} commands in the time of {polls} polls"
    );
}
