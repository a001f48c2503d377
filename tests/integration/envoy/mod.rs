//! Envoy's rate limit protocol. Which limit applies to a descriptor is tested in `src/envoy`.

mod arbitrary;
mod counting;
mod files;
mod observing;

use tallybox::pb::envoy::service::ratelimit::v3::{
    RateLimitDescriptor, RateLimitRequest, RateLimitResponse, rate_limit_descriptor::Entry,
    rate_limit_service_client::RateLimitServiceClient,
};
use tonic::{IntoRequest, Status, transport::Channel};

use crate::support::{Deployment, Launch, Scratch, Tallybox};

/// Windows follow the clock, so tests count by the year to stay inside one.
fn yearly(limit: u32) -> String {
    format!(
        "domain: edge\ndescriptors:\n\
         - {{key: user, rate_limit: {{unit: year, requests_per_unit: {limit}}}}}\n"
    )
}

/// A call with a descriptor for each user.
fn users(names: &[&str]) -> RateLimitRequest {
    let descriptor = |name: &&str| RateLimitDescriptor {
        entries: vec![Entry {
            key: "user".into(),
            value: (*name).into(),
        }],
        ..Default::default()
    };
    RateLimitRequest {
        domain: "edge".into(),
        descriptors: names.iter().map(descriptor).collect(),
        hits_addend: 0,
    }
}

fn remaining(response: &RateLimitResponse) -> Vec<u32> {
    response
        .statuses
        .iter()
        .map(|status| status.limit_remaining)
        .collect()
}

/// A Tallybox that serves a folder of limit files, and a connection to it.
struct Limiter {
    deployment: Deployment,
    folder: Scratch,
    client: RateLimitServiceClient<Channel>,
}

impl Limiter {
    const FILE: &str = "edge.yaml";

    async fn standalone(launch: Launch, limits: &str) -> Self {
        Self::serving(launch, Self::folder_with(limits)).await
    }

    async fn serving(launch: Launch, folder: Scratch) -> Self {
        let launch = launch.flag("--envoy-limits", folder.path());
        Self::new(Deployment::on_shared_redis(launch).await, folder)
    }

    /// A replica of `deployment` that has these limits.
    async fn beside(deployment: &Deployment, limits: &str) -> Self {
        let folder = Self::folder_with(limits);
        let with_limits = |launch: Launch| launch.flag("--envoy-limits", folder.path());
        Self::new(deployment.replica_with(with_limits).await, folder)
    }

    fn new(deployment: Deployment, folder: Scratch) -> Self {
        let client = RateLimitServiceClient::new(deployment.server.channel());
        Self {
            deployment,
            folder,
            client,
        }
    }

    fn folder_with(limits: &str) -> Scratch {
        let folder = Scratch::new();
        folder.write(Self::FILE, limits);
        folder
    }

    fn server(&self) -> &Tallybox {
        &self.deployment.server
    }

    async fn call(
        &self,
        request: impl IntoRequest<RateLimitRequest>,
    ) -> Result<RateLimitResponse, Status> {
        Ok(self
            .client
            .clone()
            .should_rate_limit(request)
            .await?
            .into_inner())
    }

    async fn ok(&self, request: impl IntoRequest<RateLimitRequest>) -> RateLimitResponse {
        self.call(request).await.unwrap()
    }
}
