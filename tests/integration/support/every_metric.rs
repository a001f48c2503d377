//! A series with labels appears only with its first use.

use tallybox::pb::envoy::service::ratelimit::v3::{
    RateLimitDescriptor, RateLimitRequest, rate_limit_descriptor::Entry,
    rate_limit_service_client::RateLimitServiceClient,
};

use super::{Backend, Deployment, Scratch, Tallybox, requests::*};

/// The metrics of a server that has had a use for each.
pub async fn every_metric() -> String {
    let folder = Scratch::new();
    let limits = "{domain: edge, descriptors: [{key: user, rate_limit: {unit: day}}]}";
    let launch = Tallybox::launch()
        .flag("--envoy-limits", folder.write("edge.yaml", limits))
        .config("namespaces.api.policies.free = [{name = 'calls', limit = 1, period = '1h'}]");
    let deployment = Deployment::start(Backend::standalone(&[]).await, launch).await;
    let client = deployment.client().in_namespace("api");

    client.call(get("")).await.unwrap_err();
    client.ok(by_policy("acme", "free")).await;
    let (key, value) = ("user".into(), "ada".into());
    let request = RateLimitRequest {
        domain: "edge".into(),
        descriptors: vec![RateLimitDescriptor {
            entries: vec![Entry { key, value }],
            ..Default::default()
        }],
        hits_addend: 1,
    };
    let mut envoy = RateLimitServiceClient::new(deployment.server.channel());
    envoy.should_rate_limit(request).await.unwrap();
    deployment.server.metrics().await
}
