//! The files in `deploy/` agree with the server.

use std::collections::BTreeSet;

use prost::Message;
use prost_types::FileDescriptorSet;
use serde_json::Value;
use tallybox::pb;
use tonic::{Code, Request, client::Grpc};
use tonic_prost::ProstCodec;

use crate::support::{Backend, Deployment, Tallybox, Topology, every_metric};

const DASHBOARD: &str = include_str!("../../deploy/grafana-dashboard.json");
const ALERTS: &str = include_str!("../../deploy/prometheus-alerts.yml");
const RETRY_READS: &str = include_str!("../../deploy/grpc-service-config.json");
const RETRY_WITH_IDS: &str = include_str!("../../deploy/grpc-service-config-request-id.json");

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("tallybox_"))
        .collect()
}

/// The methods that a service config retries, each checked to be CacheService's, and retried only
/// on UNAVAILABLE.
fn retried_methods(config: &str) -> BTreeSet<String> {
    let config: Value = serde_json::from_str(config).unwrap();
    let mut methods = BTreeSet::new();
    for entry in config["methodConfig"].as_array().unwrap() {
        let codes = &entry["retryPolicy"]["retryableStatusCodes"];
        assert_eq!(codes.as_array().unwrap(), &["UNAVAILABLE"]);
        for name in entry["name"].as_array().unwrap() {
            assert_eq!(name["service"], "tallybox.v1.CacheService");
            methods.insert(name["method"].as_str().unwrap().to_owned());
        }
    }
    methods
}

fn methods_with_a_request_id() -> BTreeSet<String> {
    let files = FileDescriptorSet::decode(pb::DESCRIPTORS).unwrap().file;
    let requests: BTreeSet<_> = files
        .iter()
        .flat_map(|file| &file.message_type)
        .filter(|message| message.field.iter().any(|f| f.name() == "request_id"))
        .map(|message| format!(".tallybox.v1.{}", message.name()))
        .collect();
    let services = files.iter().flat_map(|file| &file.service);
    services
        .flat_map(|service| &service.method)
        .filter(|method| requests.contains(method.input_type()))
        .map(|method| method.name().to_owned())
        .collect()
}

#[tokio::test]
async fn the_dashboard_and_the_alerts_name_only_metrics_that_the_server_has() {
    let metrics = every_metric().await;
    let served = metric_names(&metrics);

    for used in [DASHBOARD, ALERTS].map(metric_names) {
        assert!(!used.is_empty());
        let unknown: Vec<_> = used.difference(&served).collect();
        assert!(unknown.is_empty(), "{unknown:?} are not in {served:#?}");
    }
}

#[tokio::test]
async fn the_plain_service_config_retries_only_what_a_reader_may_call() {
    let launch = Tallybox::launch().config(
        r#"clients = [{ name = "reader", token = "a-token-that-only-reads", namespaces = ["*"], access = "read" }]"#,
    );
    let deployment = Deployment::start(Backend::shared(Topology::Standalone).await, launch).await;
    // Every request here has a string as its first field, and no need of another.
    let code_of = async |method: &str| {
        let mut request = Request::new("key".to_owned());
        let token = "Bearer a-token-that-only-reads".parse().unwrap();
        request.metadata_mut().insert("authorization", token);
        let path = format!("/tallybox.v1.CacheService/{method}");
        let codec = ProstCodec::<String, ()>::default();
        let mut grpc = Grpc::new(deployment.server.channel());
        grpc.ready().await.unwrap();
        let answer = grpc.unary(request, path.parse().unwrap(), codec).await;
        answer.map_or_else(|status| status.code(), |_| Code::Ok)
    };

    assert_eq!(code_of("GetDel").await, Code::PermissionDenied);
    for method in retried_methods(RETRY_READS) {
        assert_eq!(code_of(&method).await, Code::Ok, "{method}");
    }
}

#[test]
fn the_second_service_config_adds_just_the_methods_that_take_a_request_id() {
    let expected = &retried_methods(RETRY_READS) | &methods_with_a_request_id();

    assert_eq!(retried_methods(RETRY_WITH_IDS), expected);
}
