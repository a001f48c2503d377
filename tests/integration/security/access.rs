//! Credentials, namespaces and access. RPCs and operations come from the descriptors, so a new
//! one is tested as soon as it is declared, and counts as a write until it is listed here.

use prost::{Message, encoding};
use prost_types::FileDescriptorSet;
use tallybox::pb;
use tonic::{Code, Status};

use crate::support::{requests::*, *};

/// The RPCs that change nothing, and those that only carry operations.
const READS: [&str; 17] = [
    "InspectRateLimit",
    "Get",
    "MGet",
    "TTL",
    "Inspect",
    "Scan",
    "GetInt",
    "ZRank",
    "ZCard",
    "ZRange",
    "ZRangeByScore",
    "HGet",
    "HGetAll",
    "Subscribe",
    "Batch",
    "Pipeline",
    "Transaction",
];

const BATCH_ROUTES: [Route; 3] = [Route::Batch, Route::Pipeline, Route::Transaction];

/// Each client's token is its name.
async fn guarded() -> Deployment {
    let clients = [
        client_table("reader", "reader", &["shop"], "read"),
        client_table("writer", "writer", &["shop"], "write"),
        client_table("admin", "admin", &["shop"], "admin"),
        client_table("two", "two", &["shop", "bank"], "write"),
        client_table("any", "any", &["*"], "write"),
    ];
    Deployment::start(
        Backend::standalone(&[]).await,
        Tallybox::launch().config(clients.concat()),
    )
    .await
}

fn holder(deployment: &Deployment, token: &str) -> Client {
    deployment.server.client().with_token(token)
}

fn descriptors() -> FileDescriptorSet {
    FileDescriptorSet::decode(pb::DESCRIPTORS).unwrap()
}

/// Each as `package.Service/Method`.
fn every_rpc() -> Vec<String> {
    let mut rpcs = Vec::new();
    for file in descriptors().file {
        for service in &file.service {
            let prefix = format!("{}.{}", file.package(), service.name());
            rpcs.extend(
                service
                    .method
                    .iter()
                    .map(|method| format!("{prefix}/{}", method.name())),
            );
        }
    }
    assert!(rpcs.len() >= 40, "{rpcs:?}");
    rpcs
}

/// An empty operation of each kind, with the name of its RPC.
fn every_operation() -> Vec<(String, pb::Operation)> {
    let mut messages = descriptors()
        .file
        .into_iter()
        .flat_map(|file| file.message_type);
    let cases = messages
        .find(|message| message.name() == "Operation")
        .unwrap()
        .field;
    let empty = |case: prost_types::FieldDescriptorProto| {
        let mut encoded = Vec::new();
        encoding::message::encode(case.number().try_into().unwrap(), &(), &mut encoded);
        let rpc = case
            .type_name()
            .trim_start_matches(".tallybox.v1.")
            .trim_end_matches("Request");
        (rpc.to_owned(), pb::Operation::decode(&encoded[..]).unwrap())
    };
    cases.into_iter().map(empty).collect()
}

/// The reason, if an attempt was refused for who made it rather than for what it asked.
fn denial<T>(outcome: Result<T, Status>) -> Option<String> {
    let status = outcome.err()?;
    assert_ne!(status.code(), Code::Unimplemented, "{status:?}");
    matches!(
        status.code(),
        Code::Unauthenticated | Code::PermissionDenied
    )
    .then(|| error_info(&status).reason)
}

#[tokio::test]
async fn no_rpc_but_health_is_open_to_a_stranger() {
    let deployment = guarded().await;
    let peer = Peer::connect(deployment.server.address()).await;
    let reflection = ["v1", "v1alpha"]
        .map(|version| format!("grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"));
    let wrong = [
        "Bearer write",
        "Bearer writers",
        "Bearer WRITER",
        "Bearer ",
        "Basic writer",
        "writer",
    ];

    for rpc in every_rpc().iter().chain(&reflection) {
        assert_eq!(
            denial(peer.call(rpc, &[], &()).await).as_deref(),
            Some("INVALID_CREDENTIAL"),
            "{rpc}"
        );
        for header in wrong {
            let outcome = peer.call(rpc, &[("authorization", header)], &()).await;
            assert_fails(
                outcome,
                Code::Unauthenticated,
                "INVALID_CREDENTIAL",
                "authorization",
            );
        }
    }
    for rpc in reflection {
        let (answer, mut questions) = peer
            .open(&rpc, &[("authorization", "bearer reader")])
            .unwrap();
        questions.send_data(Default::default(), true).unwrap();
        answer.outcome().await.unwrap();
    }
    assert_eq!(
        check_health(&deployment.server.channel(), "")
            .await
            .unwrap(),
        ServingStatus::Serving
    );
}

#[tokio::test]
async fn no_rpc_enters_a_namespace_that_is_not_the_clients() {
    let deployment = guarded().await;
    let peer = Peer::connect(deployment.server.address()).await;

    for rpc in every_rpc() {
        for namespace in ["bank", "Shop", "shop.", "sho"] {
            let headers = [
                ("authorization", "Bearer admin"),
                ("tallybox-namespace", namespace),
            ];

            let outcome = peer.call(&rpc, &headers, &()).await;

            assert_eq!(
                denial(outcome).as_deref(),
                Some("NAMESPACE_DENIED"),
                "{rpc} in {namespace}"
            );
        }
    }
}

#[tokio::test]
async fn every_rpc_asks_for_its_access() {
    let deployment = guarded().await;
    let peer = Peer::connect(deployment.server.address()).await;

    for rpc in every_rpc() {
        let (service, method) = rpc.split_once('/').unwrap();
        let allowed = [
            READS.contains(&method),
            service != "tallybox.v1.AdminService",
            true,
        ];
        for (token, allowed) in ["reader", "writer", "admin"].into_iter().zip(allowed) {
            let outcome = peer
                .call(&rpc, &[("authorization", &format!("Bearer {token}"))], &())
                .await;

            assert_eq!(
                denial(outcome).as_deref(),
                (!allowed).then_some("ACCESS_DENIED"),
                "{rpc} by {token}"
            );
        }
    }
}

#[tokio::test]
async fn every_operation_asks_for_its_access_on_every_route() {
    let deployment = guarded().await;
    let [reader, writer] = ["reader", "writer"].map(|token| holder(&deployment, token));

    for route in BATCH_ROUTES {
        for (rpc, operation) in every_operation() {
            let read = reader.clone().through(route).run(operation.clone()).await;
            let written = writer.clone().through(route).run(operation).await;

            let expected = (!READS.contains(&&*rpc)).then_some("ACCESS_DENIED");
            assert_eq!(denial(read).as_deref(), expected, "{rpc} by {route:?}");
            assert_eq!(denial(written), None, "{rpc} by {route:?}");
        }
    }
}

#[tokio::test]
async fn a_denied_write_changes_nothing_and_spares_the_reads_beside_it() {
    let deployment = guarded().await;
    let reader = holder(&deployment, "reader").through(Route::Batch);

    let results = reader
        .run_all(operations![set("k", "v"), get("k")])
        .await
        .unwrap();

    let responses: Vec<_> = results
        .into_iter()
        .filter_map(|result| result.response)
        .collect();
    let [
        pb::operation_result::Response::Error(error),
        pb::operation_result::Response::Get(read),
    ] = &responses[..]
    else {
        panic!("{responses:?}");
    };
    assert_eq!((&*error.reason, read.found), ("ACCESS_DENIED", false));
}

#[tokio::test]
async fn a_reader_may_peek_at_a_rate_limit_but_not_charge_or_refund_it() {
    use pb::RateLimitAction::{Peek, Refund, Unspecified};
    let deployment = guarded().await;
    let rule = pb::Rule {
        limit: 1,
        period: proto(secs(60)),
        ..Default::default()
    };

    for route in Route::ALL {
        let reader = holder(&deployment, "reader").through(route);
        for (action, expected) in [
            (Peek, None),
            (Unspecified, Some("ACCESS_DENIED")),
            (Refund, Some("ACCESS_DENIED")),
        ] {
            let request = pb::RateLimitRequest {
                key: "k".into(),
                rules: vec![rule.clone()],
                action: action.into(),
                ..Default::default()
            };

            assert_eq!(
                denial(reader.call(request).await).as_deref(),
                expected,
                "{action:?} by {route:?}"
            );
        }
    }
}

#[tokio::test]
async fn only_an_admin_empties_a_namespace() {
    let deployment = guarded().await;
    let [writer, admin] = ["writer", "admin"].map(|token| holder(&deployment, token));
    writer.ok(set("k", "v")).await;
    let everything = pb::RemovePrefixRequest {
        all: true,
        ..Default::default()
    };

    let by_writer = writer.grpc().remove_prefix(everything.clone()).await;
    let by_admin = admin.grpc().remove_prefix(everything).await;

    assert_fails(by_writer, Code::PermissionDenied, "ACCESS_DENIED", "admin");
    assert_eq!(by_admin.unwrap().into_inner().deleted, 1);
}

#[tokio::test]
async fn the_namespace_is_the_headers_or_the_clients_only_one_or_the_servers() {
    let deployment = guarded().await;

    holder(&deployment, "two")
        .in_namespace("bank")
        .ok(incr("named"))
        .await;
    holder(&deployment, "writer").ok(incr("bank:only")).await;
    holder(&deployment, "any").ok(incr("fallback")).await;
    let undecided = holder(&deployment, "two").call(incr("k")).await;

    assert_fails(
        undecided,
        Code::PermissionDenied,
        "NAMESPACE_DENIED",
        &deployment.namespace,
    );
    let mut stored: Vec<String> = deployment.backend.nodes[0].run(("KEYS", "*")).await;
    stored.sort();
    assert_eq!(
        stored,
        [
            "bank:named",
            "shop:bank:only",
            &deployment.stored("fallback")
        ]
    );
}

#[tokio::test]
async fn a_client_that_is_described_wrongly_stops_the_start_with_the_cause() {
    let good = client_table("checkout", "token", &["shop"], "read");
    for (config, cause) in [
        (good.replace("token = 'token'", ""), "exactly one of"),
        (format!("{good}token_file = 'other'"), "exactly one of"),
        (good.replace("'token'", "''"), "empty"),
        (good.replace("\"shop\"", ""), "namespaces"),
        (good.replace("shop", "shop*"), "namespace"),
        (good.replace("read", "root"), "access"),
        (
            good.replace("token =", "certificate_name ="),
            "tls_client_ca",
        ),
        (good.repeat(2), "same name"),
        (good.replace("checkout", "other") + &good, "same token"),
    ] {
        let output = Tallybox::launch().config(config).fails_to_start().await;

        assert!(output.contains(cause), "no {cause:?} in: {output}");
    }
}
