//! No call reads, lists, deletes or hears anything outside its namespace.

use tallybox::pb;

use crate::support::{requests::*, *};

through_every_route!(
    no_operation_touches_another_namespace,
    a_key_that_starts_with_its_namespace_is_left_as_it_is,
    a_key_that_names_another_namespace_stays_in_its_own,
);
on_every_topology!(a_namespace_is_apart_from_one_that_begins_with_its_name);

async fn no_operation_touches_another_namespace(deployment: Deployment) {
    let (ours, theirs) = (deployment.client(), deployment.neighbour());
    // Of a type on which most operations would fail.
    theirs.redis::<()>("RPUSH", "k", &["theirs"]).await;

    for operation in catalog::all("k") {
        ours.run(operation).await.unwrap();
    }

    assert_eq!(theirs.stored_keys().await, [theirs.stored("k").as_bytes()]);
    assert_eq!(theirs.ttl_at("k").await, None);
}

async fn a_key_that_starts_with_its_namespace_is_left_as_it_is(deployment: Deployment) {
    let client = deployment.client();

    client.ok(incr("c")).await;
    client.ok(incr(&deployment.stored("c"))).await;
    client.ok(incr(&format!("{}c", deployment.namespace))).await;

    assert_eq!(deployment.text_at("c").await.unwrap(), "2");
    assert!(
        deployment
            .holds(&format!("{}c", deployment.namespace))
            .await
    );
}

async fn a_key_that_names_another_namespace_stays_in_its_own(deployment: Deployment) {
    let theirs = deployment.neighbour();
    theirs.client().ok(set("k", "theirs")).await;
    let (client, their_key) = (deployment.client(), theirs.stored("k"));

    assert!(!client.ok(get(&their_key)).await.found);
    client.ok(set(&their_key, "ours")).await;

    assert_eq!(theirs.text_at("k").await.unwrap(), "theirs");
    assert_eq!(deployment.text_at(&their_key).await.unwrap(), "ours");
}

async fn a_namespace_is_apart_from_one_that_begins_with_its_name(deployment: Deployment) {
    let ours = deployment.client();
    let theirs = deployment
        .client()
        .in_namespace(&format!("{}-eu", deployment.namespace));
    theirs.ok(set("k", "v")).await;
    let everything = pb::RemovePrefixRequest {
        all: true,
        ..remove_prefix("")
    };

    assert!(ours.list("").await.is_empty());
    assert!(ours.list(&deployment.namespace).await.is_empty());
    ours.grpc().remove_prefix(everything).await.unwrap();

    assert_eq!(theirs.list("").await, ["k"]);
}

#[tokio::test]
async fn without_a_header_the_namespace_is_the_setting_or_else_default() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let unset = deployment
        .replica_with(|launch| launch.without("--namespace"))
        .await;

    deployment.server.client().ok(set("a", "v")).await;
    unset.server.client().ok(set("b", "v")).await;

    let mut keys: Vec<String> = deployment.backend.nodes[0].run(("KEYS", "*")).await;
    keys.sort();
    assert_eq!(keys, ["default:b".to_owned(), deployment.stored("a")]);
}

#[tokio::test]
async fn a_malformed_namespace_is_refused_by_every_kind_of_call() {
    let deployment = Deployment::standalone().await;
    let header = "tallybox-namespace";

    for name in ["", "a:b", "a*", "{a}", "a b", &"n".repeat(65)] {
        let client = deployment.client().in_namespace(name);
        for route in Route::ALL {
            assert_invalid(client.clone().through(route).call(get("k")).await, header);
        }
        assert_invalid(client.grpc().scan(scan("")).await, header);
        assert_invalid(
            client.grpc().remove_prefix(remove_prefix("k")).await,
            header,
        );
        assert_invalid(
            client.grpc().subscribe(subscribe(&["k"], &[])).await,
            header,
        );
    }
    let longest = deployment
        .client()
        .in_namespace(&format!("{:_<64}", "Az09.-"));
    assert!(!longest.ok(get("k")).await.found);
}

#[tokio::test]
async fn a_redis_user_confined_to_the_namespace_and_to_everyday_commands_is_enough() {
    for topology in [Topology::Standalone, Topology::Cluster] {
        let admin = Deployment::private(topology).await;
        let everything = admin.stored("*");
        let rules = format!(
            "on >secret ~{everything} &{everything} +@all -config -client -keys -debug -module"
        );
        for node in &admin.backend.nodes {
            node.run::<()>((
                "ACL",
                "SETUSER",
                "confined",
                Vec::from_iter(rules.split(' ')),
            ))
            .await;
        }
        let url = format!(
            "redis://confined:secret@{}",
            admin.backend.nodes[0].address()
        );
        let confined = admin
            .replica_with(|launch| launch.flag("--redis-url", url))
            .await;
        let client = confined.client();
        let mut subscriber = Subscriber::new(&client, subscribe(&["news"], &["k"])).await;

        for (route, key) in Route::ALL.into_iter().zip(["k1", "k2", "k3", "k4"]) {
            for operation in catalog::all(key) {
                client.clone().through(route).run(operation).await.unwrap();
            }
            assert_eq!(subscriber.next().await, message(key, "v"));
        }
        client.ok(set("k", "v")).await;
        assert_eq!(client.list("").await, ["k"]);
        assert_eq!(
            client
                .grpc()
                .remove_prefix(remove_prefix("k"))
                .await
                .unwrap()
                .get_ref()
                .deleted,
            1
        );
    }
}
