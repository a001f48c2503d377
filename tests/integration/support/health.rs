//! The standard health service, as a probe sees it.

use tonic::{Status, Streaming, transport::Channel};
pub use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_client::HealthClient};

use super::in_time;

pub async fn check_health(channel: &Channel, service: &str) -> Result<ServingStatus, Status> {
    let request = HealthCheckRequest {
        service: service.into(),
    };
    let mut client = HealthClient::new(channel.clone());
    Ok(in_time("a health check", client.check(request))
        .await?
        .into_inner()
        .status())
}

pub struct HealthWatch(Streaming<HealthCheckResponse>);

impl HealthWatch {
    pub async fn open(channel: &Channel, service: &str) -> Self {
        let request = HealthCheckRequest {
            service: service.into(),
        };
        let mut client = HealthClient::new(channel.clone());
        Self(client.watch(request).await.unwrap().into_inner())
    }

    /// `None` once the stream has ended.
    pub async fn next(&mut self) -> Option<ServingStatus> {
        let update = in_time("a health update", self.0.message()).await;
        Some(update.ok()??.status())
    }
}
