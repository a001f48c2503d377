//! TLS, client certificates, the Unix socket and the plain health port.

use std::{fs, path::Path};

use rcgen::{CertificateParams, SanType};
use tokio::{io::AsyncReadExt, net::TcpStream};
use tonic::{
    Code,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use crate::support::{requests::*, *};

const SPIFFE_ID: &str = "spiffe://example.test/checkout";

/// A server's certificate files, and their authority.
struct Site {
    authority: Authority,
    folder: Scratch,
}

impl Site {
    fn new() -> Self {
        let site = Self {
            authority: Authority::new(),
            folder: Scratch::new(),
        };
        site.install(&site.authority);
        site
    }

    fn install(&self, authority: &Authority) {
        let issued = authority.issue("server", &["127.0.0.1"]);
        self.folder.write("cert.pem", issued.cert);
        self.folder.write("key.pem", issued.key);
        self.folder.write("ca.pem", authority.pem());
    }

    fn tls(&self) -> Launch {
        let folder = self.folder.path();
        Tallybox::launch()
            .flag("--tls-cert", folder.join("cert.pem"))
            .flag("--tls-key", folder.join("key.pem"))
    }

    fn mutual_tls(&self) -> Launch {
        self.tls()
            .flag("--tls-client-ca", self.folder.path().join("ca.pem"))
    }

    fn client(&self, deployment: &Deployment, identity: Option<Issued>) -> Client {
        tls_client(deployment, &self.authority, identity)
    }
}

fn tls_client(deployment: &Deployment, trusted: &Authority, identity: Option<Issued>) -> Client {
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(trusted.pem()));
    if let Some(Issued { cert, key }) = identity {
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    let endpoint =
        Endpoint::from_shared(format!("https://{}", deployment.server.address())).unwrap();
    Client::new(endpoint.tls_config(tls).unwrap().connect_lazy())
}

fn certified(name: &str, access: &str) -> String {
    client_table(name, name, &["*"], access).replace("token =", "certificate_name =")
}

fn unix_channel(socket: &Path) -> Channel {
    Endpoint::from_shared(format!("unix://{}", socket.display()))
        .unwrap()
        .connect_lazy()
}

#[tokio::test]
async fn a_tls_port_serves_tls_and_nothing_else() {
    let site = Site::new();
    let deployment = Deployment::on_shared_redis(site.tls()).await;

    let plain = deployment.client().call(incr("k")).await;
    let encrypted = site.client(&deployment, None).call(incr("k")).await;

    assert!(plain.is_err());
    assert_eq!(encrypted.unwrap().value, 1);
}

#[tokio::test]
async fn mutual_tls_admits_only_current_certificates_of_its_authority() {
    let site = Site::new();
    let deployment = Deployment::on_shared_redis(site.mutual_tls()).await;
    let mut expired = CertificateParams::default();
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);

    for identity in [
        None,
        Some(Authority::new().issue("checkout", &[])),
        Some(site.authority.sign(&expired)),
    ] {
        assert!(
            site.client(&deployment, identity)
                .call(incr("k"))
                .await
                .is_err()
        );
    }

    let member = site.client(&deployment, Some(site.authority.issue("checkout", &[])));
    assert_eq!(member.ok(incr("k")).await.value, 1);
}

#[tokio::test]
async fn a_name_in_the_certificate_says_which_client_calls() {
    let site = Site::new();
    let clients = ["checkout", "checkout.test", SPIFFE_ID].map(|name| certified(name, "read"));
    let deployment = Deployment::on_shared_redis(site.mutual_tls().config(clients.concat())).await;
    let mut by_uri = CertificateParams::default();
    by_uri.subject_alt_names = vec![SanType::URI(SPIFFE_ID.try_into().unwrap())];
    let authority = &site.authority;

    for identity in [
        authority.issue("checkout", &[]),
        authority.issue("other", &["checkout.test"]),
        authority.sign(&by_uri),
    ] {
        let client = site.client(&deployment, Some(identity));
        client.ok(get("k")).await;
        assert_fails(
            client.call(incr("k")).await,
            Code::PermissionDenied,
            "ACCESS_DENIED",
            "write",
        );
    }

    let unknown = site.client(&deployment, Some(authority.issue("other", &["*.test"])));
    assert_fails(
        unknown.call(get("k")).await,
        Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
}

#[tokio::test]
async fn with_optional_certificates_a_token_does_instead_and_outranks_one() {
    let site = Site::new();
    let clients =
        certified("checkout", "write") + &client_table("legacy", "legacy", &["*"], "read");
    let deployment = Deployment::on_shared_redis(
        site.mutual_tls()
            .arg("--tls-client-optional")
            .config(clients),
    )
    .await;
    let bare = site.client(&deployment, None);
    let member = site.client(&deployment, Some(site.authority.issue("checkout", &[])));

    member.ok(incr("k")).await;
    bare.clone().with_token("legacy").ok(get("k")).await;

    for stranger in [
        bare.clone(),
        bare.with_token("checkout"),
        member.clone().with_token("wrong"),
    ] {
        assert_fails(
            stranger.call(get("k")).await,
            Code::Unauthenticated,
            "INVALID_CREDENTIAL",
            "",
        );
    }
    assert_fails(
        member.with_token("legacy").call(incr("k")).await,
        Code::PermissionDenied,
        "ACCESS_DENIED",
        "",
    );
}

#[tokio::test]
async fn renewed_files_serve_new_connections_and_drop_no_call() {
    let site = Site::new();
    let deployment = Deployment::on_shared_redis(site.mutual_tls()).await;
    let connected = site.client(&deployment, Some(site.authority.issue("checkout", &[])));
    let mut subscriber = Subscriber::new(&connected, subscribe(&["news"], &[])).await;

    let successor = Authority::new();
    site.install(&successor);

    eventually("the new files are in use", async || {
        connected.ok(get("k")).await;
        let newcomer = tls_client(
            &deployment,
            &successor,
            Some(successor.issue("checkout", &[])),
        );
        newcomer.call(publish("news", "renewed")).await.is_ok()
    })
    .await;
    assert!(subscriber.try_next().await.is_ok());
    let outdated = tls_client(
        &deployment,
        &successor,
        Some(site.authority.issue("checkout", &[])),
    );
    assert!(outdated.call(get("k")).await.is_err());
}

#[tokio::test]
async fn a_key_that_does_not_match_is_never_put_to_use() {
    let site = Site::new();
    let deployment = Deployment::on_shared_redis(site.tls()).await;

    site.folder
        .write("key.pem", site.authority.issue("other", &[]).key);

    let failures = async || {
        deployment
            .server
            .metric("tallybox_reload_failures_total", &[])
            .await
    };
    eventually("the failure is counted", async || failures().await > 0.0).await;
    site.client(&deployment, None).ok(get("k")).await;
    assert!(site.tls().fails_to_start().await.contains("key"));
}

#[tokio::test]
async fn pem_files_work_as_editors_save_them() {
    let site = Site::new();
    for name in ["cert.pem", "key.pem", "ca.pem"] {
        let text = fs::read_to_string(site.folder.path().join(name)).unwrap();
        site.folder
            .write(name, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }

    let deployment = Deployment::on_shared_redis(site.mutual_tls()).await;

    let client = site.client(&deployment, Some(site.authority.issue("checkout", &[])));
    assert_eq!(client.ok(incr("k")).await.value, 1);
}

#[tokio::test]
async fn a_peer_that_stalls_in_the_tls_handshake_is_dropped() {
    let site = Site::new();
    let deployment =
        Deployment::on_shared_redis(site.tls().flag("--handshake-timeout", "100ms")).await;

    let mut silent = TcpStream::connect(deployment.server.address())
        .await
        .unwrap();

    assert_eq!(
        in_time("the hang-up", silent.read(&mut [0]))
            .await
            .unwrap_or(0),
        0
    );
}

#[tokio::test]
async fn the_health_port_is_plain_and_serves_only_health() {
    let site = Site::new();
    let deployment =
        Deployment::on_shared_redis(site.mutual_tls().flag("--health-listen", "127.0.0.1:0")).await;
    let address = deployment.server.listener("health");
    let peer = Peer::connect(address).await;

    let probe = Launch::bare()
        .arg("health")
        .flag("--health-listen", address.to_string());

    assert!(probe.run().await.0.success());
    for rpc in [
        "Get",
        "tallybox.v1.AdminService/Status",
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    ] {
        assert_eq!(
            peer.call(rpc, &[], &()).await.unwrap_err().code(),
            Code::Unimplemented,
            "{rpc}"
        );
    }
}

#[tokio::test]
async fn the_unix_socket_is_plain_and_asks_for_the_same_credentials() {
    let site = Site::new();
    let socket = site.folder.path().join("grpc.sock");
    let launch = site
        .tls()
        .flag("--unix-socket", &socket)
        .config(client_table("a", "sidecar", &["*"], "write"));
    let _deployment = Deployment::on_shared_redis(launch).await;
    let client = Client::new(unix_channel(&socket));

    assert_fails(
        client.call(incr("k")).await,
        Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
    assert_eq!(client.with_token("sidecar").ok(incr("k")).await.value, 1);
    assert!(
        Launch::bare()
            .arg("health")
            .flag("--unix-socket", &socket)
            .run()
            .await
            .0
            .success()
    );
}

#[tokio::test]
async fn a_socket_left_by_a_crash_is_replaced_but_a_live_one_or_a_file_is_not() {
    let folder = Scratch::new();
    let (socket, file) = (
        folder.path().join("grpc.sock"),
        folder.write("notes", "precious"),
    );
    let listening_on = |path| Tallybox::launch().flag("--unix-socket", path);
    let first = Deployment::on_shared_redis(listening_on(&socket)).await;

    assert!(
        listening_on(&socket)
            .fails_to_start()
            .await
            .contains("grpc.sock")
    );
    assert!(listening_on(&file).fails_to_start().await.contains("notes"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");

    first.server.kill().await;
    let _second = first.replica().await;

    assert_eq!(
        Client::new(unix_channel(&socket)).ok(incr("k")).await.value,
        1
    );
}
