//! Rules from the settings file, and the callers that may use only those.

use tallybox::pb::{self, Algorithm};
use tonic::Code;

use super::named_rules::remaining;
use crate::support::{requests::*, *};

const DECISIONS: &str = "tallybox_policy_decisions_total";

fn policy(name: &str, requests: i64) -> String {
    format!(
        "[[namespaces.api.policies.{name}]]\n\
         name = 'requests'\nlimit = {requests}\nperiod = '1h'\nalgorithm = 'sliding_window'\nper_subkey = true\n\
         [[namespaces.api.policies.{name}]]\n\
         name = 'tokens'\nlimit = 1_000\nperiod = '30d'\n"
    )
}

fn charge(policy: &str) -> pb::RateLimitRequest {
    by_policy("acme", policy).with_subkey("ada")
}

async fn serving(topology: Topology, config: String) -> (Deployment, Client) {
    let backend = Backend::start(topology, &[]).await;
    let deployment = Deployment::start(backend, Tallybox::launch().config(config)).await;
    let client = deployment.client().in_namespace("api");
    (deployment, client)
}

#[tokio::test]
async fn a_subject_keeps_its_usage_from_one_policy_to_the_next() {
    for topology in [Topology::Standalone, Topology::Sentinel, Topology::Cluster] {
        let (_deployment, client) = serving(topology, policy("free", 1) + &policy("pro", 5)).await;
        for route in Route::ALL {
            let (client, key) = (client.clone().through(route), format!("{route:?}"));
            let charge = |policy, user| {
                by_policy(&key, policy)
                    .with_subkey(user)
                    .with_costs(&[("tokens", 100)])
            };

            assert_eq!(remaining(&client.ok(charge("free", "ada")).await), [0, 900]);
            assert_eq!(remaining(&client.ok(charge("free", "bob")).await), [0, 800]);
            assert!(!client.ok(charge("free", "ada")).await.allowed);
            assert_eq!(remaining(&client.ok(charge("pro", "ada")).await), [3, 700]);

            assert_invalid(client.call(charge("free", "")).await, "subkey");
            assert_fails(
                client.call(charge("gold", "ada")).await,
                Code::NotFound,
                "UNKNOWN_POLICY",
                "gold",
            );
            let elsewhere = client.clone().in_namespace("other");
            assert_fails(
                elsewhere.call(charge("free", "ada")).await,
                Code::NotFound,
                "UNKNOWN_POLICY",
                "free",
            );
        }
    }
}

#[tokio::test]
async fn a_changed_policy_applies_at_once_and_a_broken_one_never() {
    let (deployment, client) = serving(Topology::Standalone, policy("free", 1)).await;
    let (server, first) = (&deployment.server, charge("free").reserve().with_id("id"));
    let reservation = client.ok(first.clone()).await.reservation;
    let limit = async || client.ok(charge("free").peek()).await.rules[0].limit;

    server
        .home
        .write(Tallybox::CONFIG_FILE, policy("free", 2) + &policy("pro", 9));
    eventually("the new limit applies", async || limit().await == 2).await;

    assert_eq!(client.ok(first.clone()).await.reservation, reservation);
    assert_eq!(
        remaining(&client.ok(settle(&first, &reservation).with_amount(0)).await),
        [2, 1_000]
    );
    assert!(server.logged("need a restart").is_empty());

    server.home.write(Tallybox::CONFIG_FILE, policy("free", -3));
    server.wait_for_log("could not reload").await;
    assert_eq!(limit().await, 2);
}

#[tokio::test]
async fn check_names_what_is_wrong_with_a_policy() {
    let calendar =
        |table| policy("free", 1).replace("period = '30d'", &format!("calendar = {{ {table} }}"));
    let check = |config| Tallybox::launch().config(config).arg("check");
    assert!(
        check(calendar(
            "unit = 'month', time_zone = 'Europe/Berlin', first_day = 31"
        ))
        .run()
        .await
        .0
        .success()
    );

    for (mention, config) in [
        (
            "Europe/Bonn",
            calendar("unit = 'month', time_zone = 'Europe/Bonn'"),
        ),
        ("`unit`", calendar("unit = 'fortnight'")),
        ("`limit`", policy("free", -1)),
        ("`algorithm`", policy("free", 1).replace("sliding", "leaky")),
        ("`period`", policy("free", 1).replace("30d", "400d")),
        (
            "named `requests`",
            policy("free", 1).replace("tokens", "requests"),
        ),
    ] {
        let complaint = check(config).fails_to_start().await;
        assert!(
            complaint.contains(mention) && complaint.contains("`free`"),
            "{complaint}"
        );
    }
}

#[tokio::test]
async fn only_new_charges_and_reservations_count_as_decisions() {
    let (deployment, client) = serving(Topology::Standalone, policy("free", 2)).await;
    let reservation = client.ok(charge("free").reserve()).await.reservation;
    let calls = operations![
        charge("free").with_id("id"),
        charge("free").with_id("id"),
        charge("free"),
        charge("free").peek(),
        charge("free").force(),
        charge("free").refund(),
        settle(&charge("free"), &reservation),
    ];

    client.run_all(calls).await.unwrap();

    let server = &deployment.server;
    for (rule, result, count) in [
        ("requests", "allowed", 2.0),
        ("requests", "denied", 1.0),
        ("tokens", "allowed", 3.0),
    ] {
        let labels = [
            ("namespace", "api"),
            ("policy", "free"),
            ("rule", rule),
            ("result", result),
        ];
        assert_eq!(server.metric(DECISIONS, &labels).await, count);
    }
    assert_eq!(
        server
            .metric("tallybox_rate_limit_decisions_total", &[])
            .await,
        3.0
    );
}

#[tokio::test]
async fn limit_access_allows_policies_and_nothing_else() {
    let clients = ["limit", "read"].map(|access| client_table(access, access, &["api"], access));
    let (_deployment, client) =
        serving(Topology::Standalone, clients.concat() + &policy("free", 9)).await;
    let (gateway, reader) = (
        client.clone().with_token("limit"),
        client.with_token("read"),
    );
    let assert_denied =
        |outcome: Result<(), _>| assert_fails(outcome, Code::PermissionDenied, "ACCESS_DENIED", "");

    for route in Route::ALL {
        let gateway = gateway.clone().through(route);
        let reservation = gateway.ok(charge("free").reserve()).await.reservation;
        let settlement = settle(&charge("free"), &reservation).with_amount(0);
        for request in [
            settlement,
            charge("free").peek(),
            charge("free"),
            charge("free").force(),
        ] {
            assert!(gateway.ok(request).await.allowed);
        }

        let own_rule = rate_limit("acme", &[&rule(Algorithm::FixedWindow, 1, HOUR)]);
        for operation in [
            operations![charge("free").refund(), own_rule.peek()],
            catalog::all("k"),
        ]
        .concat()
        {
            assert_denied(gateway.run(operation).await.map(drop));
        }
    }
    let guards = vec![pb::Guard {
        key: "k".into(),
        condition: Some(pb::guard::Condition::Exists(true)),
    }];
    let guarded = pb::TransactionRequest {
        guards,
        operations: Vec::new(),
    };
    assert_denied(gateway.grpc().transaction(guarded).await.map(drop));
    assert_denied(gateway.grpc().scan(scan("")).await.map(drop));
    assert_denied(
        gateway
            .grpc()
            .subscribe(subscribe(&["c"], &[]))
            .await
            .map(drop),
    );
    assert_denied(gateway.invalidate(&["tag"]).await.map(drop));

    reader.ok(charge("free").peek()).await;
    assert_denied(reader.call(charge("free")).await.map(drop));
}
