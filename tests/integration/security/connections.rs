//! Peers that stall, fall silent or stay too long, and a server that is out of file descriptors.

use bytes::Bytes;
use tallybox::pb;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{requests::*, *};

/// A client's half of the HTTP/2 handshake: the preface, and an empty SETTINGS frame.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn impatient(flag: &str, patience: &str) -> Deployment {
    Deployment::on_shared_redis(Tallybox::launch().flag(flag, patience)).await
}

async fn wait_for_hang_up(mut socket: TcpStream) {
    _ = in_time("the server hangs up", socket.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn a_peer_that_stalls_in_the_handshake_is_dropped_and_an_idle_one_is_not() {
    let deployment = impatient("--handshake-timeout", "2s").await;
    let server = &deployment.server;
    let idle = Peer::connect(server.address()).await;
    idle.call("Get", &[], &get("k")).await.unwrap();

    for sent in [b"", &GREETING[..10]] {
        let mut stalled = TcpStream::connect(server.address()).await.unwrap();
        stalled.write_all(sent).await.unwrap();
        wait_for_hang_up(stalled).await;
    }

    assert!(idle.call("Get", &[], &get("k")).await.is_ok());
}

#[tokio::test]
async fn a_peer_that_never_finishes_a_request_is_dropped() {
    let deployment = impatient("--stall-timeout", "300ms").await;
    let request = framed(&set("k", "v"));

    for (rpc, sent) in [
        ("Set", Bytes::new()),
        ("Set", request.slice(..7)),
        ("Pipeline", request.slice(..7)),
        ("grpc.health.v1.Health/Check", Bytes::new()),
    ] {
        let peer = Peer::connect(deployment.server.address()).await;
        let (_answer, mut body) = peer.open(rpc, &[]).unwrap();
        body.send_data(sent, false).unwrap();

        eventually("the peer is dropped", async || peer.is_closed()).await;
    }

    assert!(!deployment.client().ok(get("k")).await.found);
    deployment
        .wait_for_gauge("tallybox_calls_in_flight", 0)
        .await;
}

#[tokio::test]
async fn a_peer_that_stops_reading_is_dropped_and_a_quiet_stream_is_not() {
    let deployment =
        Deployment::on_shared_redis(Tallybox::launch().flag("--stall-timeout", "1s")).await;
    let client = deployment.client();
    client.ok(set("large", &"v".repeat(200_000))).await;
    let mut subscriber = Subscriber::new(&client, subscribe(&["news"], &[])).await;
    let mut pipeline = Pipeline::open(&client).await;
    let batch = pb::PipelineRequest {
        operations: operations![get("large")],
        ..Default::default()
    };
    let [unary, piped] = [
        Peer::connect(deployment.server.address()).await,
        Peer::connect(deployment.server.address()).await,
    ];

    let _unread = [
        unary.send("Get", &[], framed(&get("large"))),
        piped.send("Pipeline", &[], framed(&batch)),
    ];

    eventually("both are dropped", async || {
        unary.is_closed() && piped.is_closed()
    })
    .await;
    deployment
        .wait_for_gauge("tallybox_bytes_in_flight", 0)
        .await;
    pipeline.send(operations![publish("news", "still here")]);
    assert!(pipeline.next().await.is_ok() && subscriber.try_next().await.is_ok());
}

#[tokio::test]
async fn a_held_back_pipeline_of_tiny_frames_is_not_taken_for_an_attack() {
    let deployment = Deployment::holding_writes(Tallybox::launch()).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let (answer, mut body) = peer.open("Pipeline", &[]).unwrap();
    let write = pb::PipelineRequest {
        operations: operations![incr("k")],
        ..Default::default()
    };
    body.send_data(framed(&write), false).unwrap();
    deployment.wait_for_held_write().await;

    for id in 1..=15_000 {
        let tiny = pb::PipelineRequest {
            id,
            ..Default::default()
        };
        body.send_data(framed(&tiny), id == 15_000).unwrap();
    }
    // The first call may overtake those frames, but the second cannot.
    for _ in 0..2 {
        peer.call("grpc.health.v1.Health/Check", &[], &())
            .await
            .unwrap();
    }
    deployment.release_writes().await;

    assert!(in_time("the answers", answer.outcome()).await.is_ok());
}

#[tokio::test]
async fn a_peer_that_ignores_keepalive_pings_is_dropped() {
    let launch = Tallybox::launch()
        .flag("--keepalive-interval", "50ms")
        .flag("--keepalive-timeout", "50ms");
    let deployment = Deployment::on_shared_redis(launch.flag("--handshake-timeout", "1h")).await;
    let mut mute = TcpStream::connect(deployment.server.address())
        .await
        .unwrap();

    mute.write_all(GREETING).await.unwrap();

    wait_for_hang_up(mute).await;
    deployment.wait_for_gauge("tallybox_connections", 0).await;
}

#[tokio::test]
async fn a_clients_keepalive_pings_are_answered_however_frequent() {
    let deployment = Deployment::standalone().await;
    let socket = TcpStream::connect(deployment.server.address())
        .await
        .unwrap();
    socket.set_nodelay(true).unwrap();
    let (_no_calls, mut connection) = h2::client::handshake(socket).await.unwrap();
    let mut pinger = connection.ping_pong().unwrap();
    let driver = tokio::spawn(connection);

    for _ in 0..200 {
        in_time("a pong", pinger.ping(h2::Ping::opaque()))
            .await
            .unwrap();
    }

    assert!(!driver.is_finished());
}

#[tokio::test]
async fn an_old_connection_is_asked_to_leave_and_its_calls_finish() {
    let deployment =
        Deployment::holding_writes(Tallybox::launch().flag("--max-connection-age", "1s")).await;
    let peer = Peer::connect(deployment.server.address()).await;
    let held = peer.send("Incr", &[], framed(&incr("k"))).unwrap();
    deployment.wait_for_held_write().await;

    let refusal = eventually_some("GOAWAY", async || {
        peer.open("grpc.health.v1.Health/Check", &[]).err()
    })
    .await;
    deployment.release_writes().await;

    assert_eq!(refusal.reason(), Some(h2::Reason::NO_ERROR));
    held.outcome().await.unwrap();
    eventually("the connection closes", async || peer.is_closed()).await;
}

#[cfg(target_os = "linux")]
mod file_descriptors {
    use std::fs;

    use rustix::process::{Resource, Rlimit, prlimit};

    use super::*;

    #[tokio::test]
    async fn the_server_raises_its_soft_limit() {
        let deployment =
            Deployment::on_shared_redis(Tallybox::launch().after_shell("ulimit -Sn 200")).await;

        let limits =
            fs::read_to_string(format!("/proc/{}/limits", deployment.server.child.pid())).unwrap();

        let line = limits
            .lines()
            .find_map(|line| line.strip_prefix("Max open files"))
            .unwrap();
        assert!(
            line.split_whitespace()
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
                > 200,
            "{line}"
        );
    }

    #[tokio::test]
    async fn a_server_that_runs_out_says_so_serves_on_and_recovers() {
        let deployment =
            Deployment::on_shared_redis(Tallybox::launch().flag("--workers", "1")).await;
        let (client, server) = (deployment.client(), &deployment.server);
        client.ok(get("k")).await;
        let scarce = Rlimit {
            current: Some(64),
            maximum: Some(64),
        };
        prlimit(Some(server.child.pid()), Resource::Nofile, scarce).unwrap();

        let mut crowd = Vec::new();
        for _ in 0..100 {
            crowd.push(TcpStream::connect(server.address()).await.unwrap());
        }

        server.wait_for_log("cannot accept").await;
        client.ok(get("k")).await;

        drop(crowd);
        assert!(
            in_time("a new connection", deployment.client().call(get("k")))
                .await
                .is_ok()
        );
    }
}
