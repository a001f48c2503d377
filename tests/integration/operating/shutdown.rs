//! SIGTERM.

use tokio::net::TcpStream;
use tonic::Code;

use crate::support::{ServingStatus::*, requests::*, *};

/// Longer than any test waits, so an exit proves that nothing held the server up.
fn patient() -> Launch {
    Tallybox::launch()
        .flag("--drain-timeout", "1h")
        .flag("--handshake-timeout", "1h")
}

#[tokio::test]
async fn open_streams_end_and_do_not_hold_up_the_exit() {
    let deployment = Deployment::on_shared_redis(patient()).await;
    let (client, server) = (deployment.client(), &deployment.server);
    let mut readiness = HealthWatch::open(&server.channel(), "").await;
    let _liveness = HealthWatch::open(&server.channel(), "liveness").await;
    let mut subscriber = Subscriber::new(&client, subscribe(&["news"], &[])).await;
    let mut pipeline = Pipeline::open(&client).await;
    assert_eq!(readiness.next().await, Some(Serving));

    let status = server.stop().await;

    assert_eq!(status.code(), Some(0));
    assert_eq!(readiness.next().await, Some(NotServing));
    assert_eq!(readiness.next().await, None);
    assert_fails(
        subscriber.try_next().await,
        Code::Unavailable,
        "SHUTTING_DOWN",
        "",
    );
    assert_fails(
        pipeline.next().await,
        Code::Unavailable,
        "SHUTTING_DOWN",
        "",
    );
}

#[tokio::test]
async fn idle_and_silent_connections_do_not_hold_up_the_exit() {
    let deployment = Deployment::on_shared_redis(patient()).await;
    let _idle = Peer::connect(deployment.server.address()).await;
    let _silent = TcpStream::connect(deployment.server.address())
        .await
        .unwrap();
    deployment.wait_for_gauge("tallybox_connections", 2).await;

    deployment.server.signal(Signal::INT);

    assert_eq!(deployment.server.wait().await.code(), Some(0));
}

#[tokio::test]
async fn a_request_to_reload_does_not_end_the_server() {
    let deployment = Deployment::on_shared_redis(patient()).await;

    deployment.server.signal(Signal::HUP);

    deployment.client().ok(incr("k")).await;
    assert_eq!(deployment.server.stop().await.code(), Some(0));
}

#[tokio::test]
async fn calls_in_flight_finish() {
    for route in Route::ALL {
        let deployment = Deployment::holding_writes(patient()).await;
        let (client, server) = (deployment.client().through(route), &deployment.server);
        let mut readiness = HealthWatch::open(&server.channel(), "").await;
        assert_eq!(readiness.next().await, Some(Serving));

        let (answer, ()) = tokio::join!(client.call(incr("k")), async {
            deployment.wait_for_held_write().await;
            server.signal(Signal::TERM);
            assert_eq!(readiness.next().await, Some(NotServing));
            deployment.release_writes().await;
        });

        assert_eq!(answer.unwrap().value, 1, "{route:?}");
        assert_eq!(server.wait().await.code(), Some(0));
    }
}

#[tokio::test]
async fn a_caller_that_waits_for_a_fill_is_sent_to_another_replica() {
    let deployment = Deployment::on_shared_redis(patient()).await;
    let (client, server) = (deployment.client(), &deployment.server);
    client.ok(patient_lease("k")).await;

    let (waited, status) = tokio::join!(client.call(patient_lease("k")), async {
        deployment.wait_for_gauge("tallybox_waiters", 1).await;
        server.stop().await
    });

    assert_fails(waited, Code::Unavailable, "SHUTTING_DOWN", "");
    assert_eq!(status.code(), Some(0));
}

#[tokio::test]
async fn a_call_that_never_finishes_holds_up_the_exit_only_for_the_drain_time() {
    let deployment =
        Deployment::holding_writes(Tallybox::launch().flag("--drain-timeout", "100ms")).await;
    let client = deployment.client();

    let (answer, status) = tokio::join!(client.call(incr("k")), async {
        deployment.wait_for_held_write().await;
        deployment.server.stop().await
    });

    assert!(answer.is_err());
    assert_eq!(status.code(), Some(0));
}
