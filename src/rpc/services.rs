//! tonic's generated services, implemented by the call that is being answered.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming, codec::CompressionEncoding::Gzip};
use tower::Service as _;

use self::{
    rls::rate_limit_service_server::{self, RateLimitService, RateLimitServiceServer},
    v1::{
        admin_service_server::{self, AdminService, AdminServiceServer},
        cache_service_server::{self, CacheService, CacheServiceServer},
    },
};
use super::{request_body::RequestBody, streams};
use crate::{
    engine::{Call, MayWait},
    error::Result,
    ops::{Procedure, operations},
    pb::{self, envoy::service::ratelimit::v3 as envoy},
};

#[allow(clippy::all)]
mod v1 {
    include!(concat!(env!("OUT_DIR"), "/server/tallybox.v1.rs"));
}

#[allow(clippy::all)]
mod rls {
    include!(concat!(
        env!("OUT_DIR"),
        "/server/envoy.service.ratelimit.v3.rs"
    ));
}

#[derive(Clone, Copy)]
pub enum Service {
    Cache,
    Admin,
    Envoy,
}

impl Service {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            cache_service_server::SERVICE_NAME => Some(Self::Cache),
            admin_service_server::SERVICE_NAME => Some(Self::Admin),
            rate_limit_service_server::SERVICE_NAME => Some(Self::Envoy),
            _ => None,
        }
    }

    pub async fn serve(
        self,
        call: Arc<Call>,
        request: http::Request<RequestBody>,
    ) -> super::Response {
        let limit = call.limits().max_request_size;
        macro_rules! serve {
            ($server:ident) => {
                $server::from_arc(call)
                    .accept_compressed(Gzip)
                    .max_decoding_message_size(limit)
                    .call(request)
            };
        }
        let Ok(response) = match self {
            Self::Cache => serve!(CacheServiceServer),
            Self::Admin => serve!(AdminServiceServer),
            Self::Envoy => serve!(RateLimitServiceServer),
        }
        .await;
        response
    }
}

type Answer<T> = Result<Response<T>, Status>;

/// The router turns the failure into a status, once it has recorded it.
fn answer<T>(call: &Call, outcome: Result<T>) -> Answer<T> {
    outcome.map(Response::new).map_err(|error| call.fail(error))
}

macro_rules! run {
    ($call:ident, $request:expr) => {
        $call.run($request)
    };
    ($call:ident, $request:expr, waits) => {
        $request.run_or_wait(&$call)
    };
}

macro_rules! cache_service {
    ($($method:ident $case:ident $request:ident $($waits:ident)?,)*) => {
        cache_service! {
            @unary
            $($method $request -> <pb::$request as Procedure>::Response =
                |call, request| run!(call, request $(, $waits)?);)*
            batch BatchRequest -> pb::BatchResponse = |call, request| call.batch(request);
            transaction TransactionRequest -> pb::TransactionResponse =
                |call, request| call.transaction(request);
            scan ScanRequest -> pb::ScanResponse = |call, request| call.scan(request);
            remove_prefix RemovePrefixRequest -> pb::RemovePrefixResponse =
                |call, request| call.remove_prefix(request);
            invalidate_tags InvalidateTagsRequest -> pb::InvalidateTagsResponse =
                |call, request| call.run(request);
        }
    };
    (@unary $($method:ident $type:ident -> $response:ty = |$call:ident, $request:ident| $body:expr;)*) => {
        #[tonic::async_trait]
        impl CacheService for Call {
            $(async fn $method(self: Arc<Self>, request: Request<pb::$type>) -> Answer<$response> {
                let ($call, $request) = (&*self, request.into_inner());
                answer($call, $body.await)
            })*

            type PipelineStream = BoxStream<'static, Result<pb::PipelineResponse, Status>>;

            async fn pipeline(
                self: Arc<Self>,
                request: Request<Streaming<pb::PipelineRequest>>,
            ) -> Answer<Self::PipelineStream> {
                Ok(Response::new(streams::pipeline(self, request.into_inner())))
            }

            type SubscribeStream = BoxStream<'static, Result<pb::SubscribeResponse, Status>>;

            async fn subscribe(
                self: Arc<Self>,
                request: Request<pb::SubscribeRequest>,
            ) -> Answer<Self::SubscribeStream> {
                answer(&self, streams::subscribe(self.clone(), request.into_inner()).await)
            }
        }
    };
}
operations!(cache_service);

#[tonic::async_trait]
impl AdminService for Call {
    async fn status(self: Arc<Self>, _: Request<pb::StatusRequest>) -> Answer<pb::StatusResponse> {
        answer(&self, Call::status(&self))
    }

    async fn top(self: Arc<Self>, request: Request<pb::TopRequest>) -> Answer<pb::TopResponse> {
        answer(&self, Call::top(&self, request.get_ref()))
    }
}

#[tonic::async_trait]
impl RateLimitService for Call {
    async fn should_rate_limit(
        self: Arc<Self>,
        request: Request<envoy::RateLimitRequest>,
    ) -> Answer<envoy::RateLimitResponse> {
        answer(&self, self.check_envoy_limits(request.into_inner()).await)
    }
}
