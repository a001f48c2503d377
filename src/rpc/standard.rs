//! gRPC's standard services: health and reflection.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use hyper::body::Incoming;
use tonic::Status;
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tonic_reflection::{pb as reflection, server::Builder};
use tower::{ServiceExt, util::BoxCloneSyncService};

use super::{
    headers::Known,
    outbound::{self, Response},
};
use crate::{engine::Session, error::Error, pb};

/// These requests hold a name and no more.
const REQUEST_LIMIT: usize = 16 << 10;

/// The names under which health says whether Redis answers.
const READINESS: [&str; 3] = [
    "",
    "tallybox.v1.CacheService",
    "envoy.service.ratelimit.v3.RateLimitService",
];

type Request = http::Request<Incoming>;
type Service = BoxCloneSyncService<Request, Response, Infallible>;

pub struct StandardServices {
    reporter: HealthReporter,
    health: Service,
    reflection_v1: Service,
    reflection_v1alpha: Service,
}

impl StandardServices {
    pub async fn new() -> Result<Self> {
        let reporter = HealthReporter::new();
        reporter
            .set_service_status("liveness", ServingStatus::Serving)
            .await;
        let health = HealthServer::new(HealthService::from_health_reporter(reporter.clone()));
        let descriptors = [
            pb::DESCRIPTORS,
            // So that tools can show the ErrorInfo of a failure.
            tonic_types::pb::FILE_DESCRIPTOR_SET,
            tonic_health::pb::FILE_DESCRIPTOR_SET,
            reflection::v1::FILE_DESCRIPTOR_SET,
            reflection::v1alpha::FILE_DESCRIPTOR_SET,
        ];
        let describe = || {
            let builder = Builder::configure().include_reflection_service(false);
            descriptors
                .into_iter()
                .fold(builder, Builder::register_encoded_file_descriptor_set)
        };
        let services = Self {
            reporter,
            health: Service::new(health.max_decoding_message_size(REQUEST_LIMIT)),
            reflection_v1: Service::new(
                describe()
                    .build_v1()?
                    .max_decoding_message_size(REQUEST_LIMIT),
            ),
            reflection_v1alpha: Service::new(
                describe()
                    .build_v1alpha()?
                    .max_decoding_message_size(REQUEST_LIMIT),
            ),
        };
        services.set_ready(false).await;
        Ok(services)
    }

    pub async fn set_ready(&self, ready: bool) {
        for name in READINESS {
            self.reporter
                .set_service_status(
                    name,
                    if ready {
                        ServingStatus::Serving
                    } else {
                        ServingStatus::NotServing
                    },
                )
                .await;
        }
    }

    /// Needs no credential.
    pub async fn serve_health(&self, session: &Arc<Session>, request: Request) -> Response {
        match request.uri().path() {
            // Not admitted like a call: a probe that failed under load would only add to the load.
            "/grpc.health.v1.Health/Check" => answer(&self.health, request).await,
            "/grpc.health.v1.Health/Watch" => stream(&self.health, session, request, false).await,
            _ => Status::unimplemented("this address has no such method").into_http(),
        }
    }

    pub async fn serve(&self, session: &Arc<Session>, request: Request) -> Response {
        let service = match request.uri().path() {
            "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" => &self.reflection_v1,
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => {
                &self.reflection_v1alpha
            }
            _ => return self.serve_health(session, request).await,
        };
        stream(service, session, request, true).await
    }
}

async fn answer(service: &Service, request: Request) -> Response {
    let Ok(response) = service.clone().oneshot(request).await;
    response
}

/// A stream counts as a call, and ends at shutdown, which would otherwise wait for it.
async fn stream(
    service: &Service,
    session: &Arc<Session>,
    request: Request,
    for_clients_only: bool,
) -> Response {
    let known = if for_clients_only {
        session.authenticate(Known::find(request.headers()).authorization)
    } else {
        Ok(())
    };
    let admission = match known.and_then(|()| session.account.admit()) {
        Ok(admission) => admission,
        Err(error) => return outbound::failure(error),
    };
    let stopping = session.engine.stopping.clone();
    outbound::until(answer(service, request).await, async move {
        let _admission = admission;
        stopping.cancelled().await;
        Error::ShuttingDown
    })
}
