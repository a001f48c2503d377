//! TLS to Redis.

use super::*;
use crate::support::{Authority, Scratch, free_port};

/// A Redis whose TLS port wants a client certificate, and the files that a client needs.
struct Secured {
    _backend: Miniature,
    url: String,
    files: Scratch,
}

impl Secured {
    /// `host` is the name in the certificate of Redis.
    async fn start(topology: Topology, host: &str) -> Self {
        let (authority, files) = (Authority::new(), Scratch::new());
        let (server, client) = (
            authority.issue("redis", &[host]),
            authority.issue("tallybox", &[]),
        );
        let write = |name, pem| files.write(name, pem).display().to_string();
        write("client.pem", client.cert);
        write("client.key", client.key);
        write("stranger.pem", Authority::new().pem());
        let (ca, cert, key) = (
            write("ca.pem", authority.pem()),
            write("redis.pem", server.cert),
            write("redis.key", server.key),
        );
        let tls = [
            "--tls-ca-cert-file",
            &ca,
            "--tls-cert-file",
            &cert,
            "--tls-key-file",
            &key,
        ];
        let tls = [
            &tls[..],
            &[
                "--tls-cluster",
                "yes",
                "--tls-replication",
                "yes",
                "--tls-port",
            ],
        ]
        .concat();

        let (port, sentinel_port) = (free_port(), free_port());
        let mut backend =
            Miniature::start(topology, &[&tls[..], &[&port.to_string()]].concat()).await;
        backend
            .announce(port, &[&tls[..], &[&sentinel_port.to_string()]].concat())
            .await;
        let url = match topology {
            Topology::Sentinel => {
                format!("rediss+sentinel://127.0.0.1:{sentinel_port}/{SENTINEL_SERVICE}")
            }
            _ => format!("rediss://127.0.0.1:{port}"),
        };
        Self {
            _backend: backend,
            url,
            files,
        }
    }

    fn launch(&self) -> Launch {
        let file = |name| self.files.path().join(name);
        Tallybox::launch()
            .flag("--redis-url", &self.url)
            .flag("--redis-ca", file("ca.pem"))
            .flag("--redis-cert", file("client.pem"))
            .flag("--redis-key", file("client.key"))
    }
}

#[tokio::test]
async fn every_topology_is_reached_with_a_ca_and_a_client_certificate() {
    for topology in TOPOLOGIES {
        let redis = Secured::start(topology, "127.0.0.1").await;

        let server = redis.launch().start().await;

        assert_eq!(server.client().ok(incr("visits")).await.value, 1);
        assert!(Listener::on(&server).await.hears().await);
    }
}

#[tokio::test]
async fn with_no_ca_given_the_systems_roots_decide() {
    let redis = Secured::start(Topology::Standalone, "127.0.0.1").await;
    let launch = redis.launch().without("--redis-ca");

    let server = launch
        .env("SSL_CERT_FILE", redis.files.path().join("ca.pem"))
        .start()
        .await;

    assert_eq!(server.client().ok(incr("visits")).await.value, 1);
}

#[tokio::test]
async fn nothing_is_served_unless_both_sides_prove_who_they_are() {
    let redis = Secured::start(Topology::Standalone, "127.0.0.1").await;
    let impostor = Secured::start(Topology::Standalone, "another.example").await;
    let launches = [
        redis.launch().without("--redis-ca"),
        redis
            .launch()
            .flag("--redis-ca", redis.files.path().join("stranger.pem")),
        redis
            .launch()
            .without("--redis-cert")
            .without("--redis-key"),
        impostor.launch(),
    ];
    for launch in launches {
        let server = launch.start().await;

        assert!(!server.is_serving().await);
        assert_unavailable(server.client().call(incr("visits")).await);
    }
}

#[tokio::test]
async fn a_replaced_ca_file_is_used_with_no_restart() {
    let redis = Secured::start(Topology::Standalone, "127.0.0.1").await;
    let folder = redis.files.path();
    let server = redis
        .launch()
        .flag("--redis-ca", folder.join("stranger.pem"))
        .start()
        .await;

    std::fs::rename(folder.join("ca.pem"), folder.join("stranger.pem")).unwrap();

    server.wait_until_serving(true).await;
    assert_eq!(server.client().ok(incr("visits")).await.value, 1);
}

#[tokio::test]
async fn nodes_that_announce_ip_addresses_are_checked_against_a_name() {
    for topology in [Topology::Cluster, Topology::Sentinel] {
        let redis = Secured::start(topology, "localhost").await;
        let by_name = redis.url.replace("127.0.0.1", "localhost");

        for launch in [
            redis.launch().flag("--redis-url", by_name),
            redis.launch().flag("--redis-tls-name", "localhost"),
        ] {
            let server = launch.start().await;

            assert!(server.client().ok(incr("visits")).await.value > 0);
        }
    }
}
