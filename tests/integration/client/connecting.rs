//! Addresses, TLS and credentials.

use tallybox::client::{Builder, Client, Code, ErrorReason, Result, Topic};

use super::{PIPELINING, builder, builder_at};
use crate::support::{Authority, Deployment, Scratch, Tallybox, free_port};

async fn write(builder: Builder) -> Result<bool> {
    builder.retries(0).connect().await?.set("k", "v").await
}

#[tokio::test]
async fn connecting_to_nothing_fails_with_the_cause() {
    let error = Client::connect(format!("127.0.0.1:{}", free_port()))
        .await
        .unwrap_err();

    assert_eq!(error.code(), Code::Unavailable);
    assert!(error.message().contains("refused"), "{error}");
}

#[tokio::test]
async fn a_unix_socket_carries_calls() {
    let folder = Scratch::new();
    let socket = folder.path().join("grpc.sock");
    let launch = Tallybox::launch().flag("--unix-socket", &socket);
    let deployment = Deployment::on_shared_redis(launch).await;

    write(builder_at(
        format!("unix://{}", socket.display()),
        &deployment,
    ))
    .await
    .unwrap();

    assert_eq!(deployment.redis::<String>("GET", "k", &[]).await, "v");
}

#[tokio::test]
async fn tls_checks_the_server_and_presents_an_identity() {
    let (authority, folder) = (Authority::new(), Scratch::new());
    let (server, caller) = (
        authority.issue("server", &["cache.test"]),
        authority.issue("shop", &[]),
    );
    let launch = Tallybox::launch()
        .flag("--tls-cert", folder.write("cert.pem", server.cert))
        .flag("--tls-key", folder.write("key.pem", server.key));
    let tls = Deployment::on_shared_redis(launch).await;
    let clients = folder.write("ca.pem", authority.pem());
    let mutual = tls
        .replica_with(|launch| launch.flag("--tls-client-ca", clients))
        .await;
    let trusting = |deployment| {
        builder(deployment)
            .ca_certificate(authority.pem())
            .server_name("cache.test")
    };

    assert!(write(trusting(&tls)).await.unwrap());
    assert!(
        write(trusting(&mutual).identity(&caller.cert, &caller.key))
            .await
            .unwrap()
    );
    for refused in [
        trusting(&tls).server_name("other.test"),
        trusting(&tls).ca_certificate(Authority::new().pem()),
        trusting(&mutual),
    ] {
        assert_eq!(write(refused).await.unwrap_err().code(), Code::Unavailable);
    }
}

#[tokio::test]
async fn the_token_and_the_namespace_go_with_every_kind_of_call() {
    let token = "0123456789abcdef0123456789abcdef";
    let config = format!(
        "[[clients]]\nname = 'shop'\ntoken = '{token}'\nnamespaces = ['tokens']\naccess = 'read'"
    );
    let deployment = Deployment::on_shared_redis(Tallybox::launch().config(config)).await;

    for pipelining in PIPELINING {
        let anonymous = builder(&deployment)
            .namespace("tokens")
            .pipelining(pipelining);
        let reader = anonymous.clone().token(format!("{token}\n"));
        let client = reader.clone().connect().await.unwrap();

        assert_eq!(client.get("k").await.unwrap(), None);
        assert!(client.subscribe(&[Topic::Prefix("")]).await.is_ok());
        for (builder, reason) in [
            (anonymous, ErrorReason::InvalidCredential),
            (
                reader.clone().namespace("other"),
                ErrorReason::NamespaceDenied,
            ),
            (
                reader.clone().namespace("no good"),
                ErrorReason::InvalidField,
            ),
            (reader, ErrorReason::AccessDenied),
        ] {
            assert_eq!(write(builder).await.unwrap_err().reason(), reason);
        }
    }
}
