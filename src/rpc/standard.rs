//! gRPC's standard services: health and reflection.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use hyper::body::Incoming;
use tonic::{
    Code, Status,
    body::Body,
    codec::{BufferSettings, EncodeBody},
    metadata::GRPC_CONTENT_TYPE,
};
use tonic_health::{
    ServingStatus,
    pb::{
        HealthCheckResponse, health_check_response::ServingStatus as WireStatus,
        health_server::HealthServer,
    },
    server::{HealthReporter, HealthService},
};
use tonic_prost::ProstEncoder;
use tonic_reflection::{pb as reflection, server::Builder};
use tower::{ServiceExt, util::BoxCloneSyncService};

use super::{Response, failure, headers::Known, refuse_other_protocols, response_body::until};
use crate::{
    auth::Credential,
    capacity::{Permit, Resource},
    engine::Session,
    error::Error,
    pb,
};

/// These requests hold a name and no more.
const REQUEST_LIMIT: usize = 16 << 10;

/// The names under which health says whether Redis answers. The whole server's changes last.
const READINESS: [&str; 4] = [
    "tallybox.v1.CacheService",
    "envoy.service.ratelimit.v3.RateLimitService",
    // What probes of envoyproxy/ratelimit ask for.
    "ratelimit",
    "",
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
        if let Some(refusal) = refuse_other_protocols(&request) {
            return refusal;
        }
        let watching = match request.uri().path() {
            "/grpc.health.v1.Health/Check" => false,
            "/grpc.health.v1.Health/Watch" => true,
            _ => return Status::unimplemented("this address has no such method").into_http(),
        };
        let permit = match session.own_account.admit(Resource::Probes) {
            Ok(permit) => permit,
            Err(error) => return failure(error),
        };
        let response = {
            // The answer waits for nothing but the request.
            let _transfer = session.transfers.begin();
            answer(&self.health, request).await
        };
        let status = Status::from_header_map(response.headers());
        let response = match status.map(|status| status.code()) {
            // tonic-health ends such a Watch, which the protocol keeps open.
            Some(Code::NotFound) if watching => {
                let unknown = HealthCheckResponse {
                    status: WireStatus::ServiceUnknown.into(),
                };
                let updates = stream::iter([Ok(unknown)]).chain(stream::pending());
                let encoder = ProstEncoder::new(BufferSettings::default());
                let body = EncodeBody::new_server(encoder, updates, None, Default::default(), None);
                let mut response = Response::new(Body::new(body));
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
                response
            }
            _ => response,
        };
        until_shutdown(response, session, permit)
    }

    pub async fn serve(&self, session: &Arc<Session>, request: Request) -> Response {
        let service = match request.uri().path() {
            "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" => &self.reflection_v1,
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => {
                &self.reflection_v1alpha
            }
            _ => return self.serve_health(session, request).await,
        };
        let credential = Credential::from_header(Known::find(request.headers()).authorization);
        let known = session.authenticate(&credential);
        let permit = match known.and_then(|()| session.own_account.admit(Resource::Calls)) {
            Ok(permit) => permit,
            Err(error) => return failure(error),
        };
        let response = until_shutdown(answer(service, request).await, session, permit);
        let session = session.clone();
        until(response, async move {
            session.revoked(|| session.authenticate(&credential)).await
        })
    }
}

async fn answer(service: &Service, request: Request) -> Response {
    let Ok(response) = service.clone().oneshot(request).await;
    response
}

/// Keeps a call's place while it streams, and ends it at shutdown, which would otherwise wait.
fn until_shutdown(response: Response, session: &Session, permit: Permit) -> Response {
    let stopping = session.engine.stopping.clone();
    until(response, async move {
        let _permit = permit;
        stopping.cancelled().await;
        Error::ShuttingDown
    })
}
