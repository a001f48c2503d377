//! Each failure has its code, its reason and a message that names the cause.

use tallybox::pb::{self, Algorithm, operation_result::Response};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    an_empty_key_is_refused,
    an_operation_on_another_type_fails_and_changes_nothing,
    one_key_of_another_type_fails_a_whole_mget,
);

fn hourly(limit: i64) -> pb::Rule {
    rule(Algorithm::FixedWindow, limit, HOUR)
}

async fn an_empty_key_is_refused(deployment: Deployment) {
    let client = deployment.client();

    for operation in catalog::all("") {
        let is_publish = matches!(operation.request, Some(pb::operation::Request::Publish(_)));
        assert_invalid(
            client.run(operation).await,
            if is_publish { "channel" } else { "key" },
        );
    }
    assert!(deployment.stored_keys().await.is_empty());
}

async fn an_operation_on_another_type_fails_and_changes_nothing(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("string", "1")).await;
    client.ok(zadd("zset", &[("m", 1.0)])).await;
    client.ok(hset("hash", &[("f", "v")])).await;

    for (key, misfits) in [
        ("string", [catalog::on_sorted_sets, catalog::on_hashes]),
        ("zset", [catalog::on_strings, catalog::on_hashes]),
        ("hash", [catalog::on_strings, catalog::on_sorted_sets]),
    ] {
        let before: Vec<u8> = deployment.redis("DUMP", key, &[]).await;
        for operation in misfits.map(|on_other_type| on_other_type(key)).concat() {
            println!("{operation:?}");
            assert_fails(
                client.run(operation).await,
                Code::FailedPrecondition,
                "WRONG_TYPE",
                "type",
            );
        }
        assert_eq!(deployment.redis::<Vec<u8>>("DUMP", key, &[]).await, before);
        assert_eq!(deployment.ttl_at(key).await, None);
    }
    assert!(deployment.helper_keys().await.is_empty());
}

async fn one_key_of_another_type_fails_a_whole_mget(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{t}string", "v")).await;
    client.ok(hset("{t}hash", &[("f", "v")])).await;

    let result = client.call(mget(&["{t}string", "{t}hash"])).await;

    assert_fails(result, Code::FailedPrecondition, "WRONG_TYPE", "type");
}

#[tokio::test]
async fn error_info_names_the_field_and_the_setting() {
    let deployment = Deployment::standalone().await;
    let metadata = async |key: &str| {
        error_info(&deployment.client().call(get(key)).await.unwrap_err()).metadata
    };

    let (empty, long) = (metadata("").await, metadata(&"k".repeat(9_000)).await);

    assert_eq!(empty["field"], "key");
    assert_eq!(
        (&*long["field"], &*long["setting"]),
        ("key", "max_key_size")
    );
}

#[tokio::test]
async fn out_of_memory_writes_fail_while_reads_and_removals_work() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let redis = &deployment.backend.nodes[0];

    for route in Route::ALL {
        let client = deployment.client().through(route);
        redis.run::<()>(("CONFIG", "SET", "maxmemory", 0)).await;
        for key in ["a", "b", "c", "d"] {
            client.ok(set(key, "v")).await;
        }
        client.ok(hset("h", &[("f", "v")])).await;
        redis.run::<()>(("CONFIG", "SET", "maxmemory", 1)).await;

        for write in operations![
            set("new", "v"),
            set("a", "new").if_text("v"),
            incr("new"),
            incr("new").with_id("id"),
            incr_window("new", HOUR),
            rate_limit("new", &[&hourly(5)]),
            zadd("new", &[("m", 1.0)]).with_ttl(HOUR),
            hset("new", &[("f", "v")]).with_ttl(HOUR),
        ] {
            let result = client.run(write).await;
            assert_fails(
                result,
                Code::ResourceExhausted,
                "REDIS_OUT_OF_MEMORY",
                "memory",
            );
        }
        assert!(client.ok(get("a")).await.found);
        assert!(client.ok(get_or_lease("a")).await.found);
        assert_eq!(client.ok(hget_all("h")).await.fields.len(), 1);
        assert_eq!(client.ok(del(&["a"])).await.deleted, 1);
        assert_eq!(client.ok(del(&["b"]).if_text("v")).await.deleted, 1);
        assert!(client.ok(get_del("c")).await.found);
        assert_eq!(client.ok(hdel("h", &["f"])).await.removed, 1);
        client
            .grpc()
            .remove_prefix(remove_prefix("d"))
            .await
            .unwrap();
        assert!(deployment.stored_keys().await.is_empty());
    }
}

#[tokio::test]
async fn a_transaction_whose_first_write_is_refused_changes_nothing() {
    for (setting, code, reason) in [
        ("maxmemory", Code::ResourceExhausted, "REDIS_OUT_OF_MEMORY"),
        (
            "min-replicas-to-write",
            Code::Unavailable,
            "REDIS_UNAVAILABLE",
        ),
    ] {
        let launch = Tallybox::launch().without("--redis-timeout");
        let deployment = Deployment::start(Backend::standalone(&[]).await, launch).await;
        let (client, redis) = (deployment.client(), &deployment.backend.nodes[0]);
        client.ok(set("from", "precious")).await;
        redis.run::<()>(("CONFIG", "SET", setting, 1)).await;

        for first in operations![
            set("to", "precious"),
            incr("to").with_id("id"),
            rate_limit("to", &[&hourly(5)])
        ] {
            let rest = operations![del(&["from"]), publish("moves", "done")];
            let request = pb::TransactionRequest {
                operations: [vec![first], rest].concat(),
                ..Default::default()
            };
            assert_fails(client.grpc().transaction(request).await, code, reason, "");
        }

        assert!(deployment.holds("from").await);
        assert_eq!(redis.calls_of("publish").await, 0);
    }
}

#[tokio::test]
async fn out_of_memory_a_denial_is_not_failed_by_the_charge_beside_it() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client().through(Route::Batch);
    let charge = |key, id| rate_limit(key, &[&hourly(1)]).with_id(id).operation();
    client.run(charge("spent", "")).await.unwrap();
    let redis = &deployment.backend.nodes[0];
    redis.run::<()>(("CONFIG", "SET", "maxmemory", 1)).await;

    for id in ["", "id"] {
        let outcomes = client
            .outcomes(vec![charge("spent", id), charge("new", id)])
            .await;

        let [denied, failed] = outcomes.try_into().unwrap();
        assert!(matches!(denied, Ok(Response::RateLimit(it)) if !it.allowed));
        assert_fails(failed, Code::ResourceExhausted, "REDIS_OUT_OF_MEMORY", "");
    }
}

#[tokio::test]
async fn a_refusal_inside_a_script_keeps_its_cause() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let confine = ("ACL", "SETUSER", "default", "-time");
    deployment.backend.nodes[0].run::<()>(confine).await;

    for route in Route::ALL {
        let client = deployment.client().through(route);
        let status = client
            .call(rate_limit("k", &[&hourly(1)]))
            .await
            .unwrap_err();

        // The two are Redis 7.0's words and Valkey's.
        let causes = ["can't run this command or subcommand", "'time' command"];
        assert!(
            causes.iter().any(|cause| status.message().ends_with(cause)),
            "{status:?}"
        );
    }
}

#[tokio::test]
async fn a_refusal_by_the_acl_of_redis_is_passed_on() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let confine = ("ACL", "SETUSER", "default", "resetkeys", "~elsewhere:*");
    deployment.backend.nodes[0].run::<()>(confine).await;

    for route in Route::ALL {
        for operation in operations![get("k"), incr_window("k", HOUR)] {
            let result = deployment.client().through(route).run(operation).await;
            assert_fails(
                result,
                Code::FailedPrecondition,
                "REDIS_REFUSED",
                "permissions",
            );
        }
    }
}

#[tokio::test]
async fn a_message_that_does_not_decode_is_the_callers_fault() {
    let deployment = Deployment::standalone().await;
    let mut grpc = tonic::client::Grpc::new(deployment.server.channel());
    // As a request to Get or Batch, its first field is a key that is not UTF-8, or half a message.
    let garbage = bytes::Bytes::from_static(b"\xFF");

    for rpc in ["Get", "Batch"] {
        let path = format!("/tallybox.v1.CacheService/{rpc}").parse().unwrap();
        let codec = tonic_prost::ProstCodec::<bytes::Bytes, ()>::default();
        grpc.ready().await.unwrap();

        let result = grpc
            .unary(tonic::Request::new(garbage.clone()), path, codec)
            .await;

        assert_invalid(result, "request");
    }
}
