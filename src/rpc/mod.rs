//! gRPC in and out.
//!
//! tonic's generated `services` take the calls, and read and write their messages with the `codec`.
//! [`Router::serve`] does what every call has in common: credentials, admission, the deadline, the
//! counting of its bytes, and its records.

mod codec;
mod headers;
mod items;
mod methods;
mod request_body;
mod response_body;
mod services;
mod standard;
mod streams;

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::FutureExt;
use http::{StatusCode, header::CONTENT_TYPE};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};
use tonic::{Status, body::Body};

use self::{
    headers::Known, methods::Method, request_body::RequestBody, response_body::ResponseBody,
    standard::StandardServices,
};
use crate::{
    engine::{Call, Observation, Session},
    error::{Error, Result},
};

pub type Response = http::Response<Body>;

pub struct Router {
    methods: HashMap<&'static str, Method>,
    pub standard: StandardServices,
}

impl Router {
    pub async fn new() -> anyhow::Result<Self> {
        Ok(Self {
            methods: methods::all()?,
            standard: StandardServices::new().await?,
        })
    }

    pub async fn serve(
        &self,
        session: &Arc<Session>,
        request: http::Request<Incoming>,
        arrived: Instant,
    ) -> Response {
        if let Some(refusal) = refuse_other_protocols(&request) {
            return refusal;
        }
        let path = request.uri().path().strip_prefix('/').unwrap_or_default();
        let Some(method) = self.methods.get(path) else {
            // Boxed, to keep it out of every call's future.
            return self.standard.serve(session, request).boxed().await;
        };
        let known = Known::find(request.headers());
        let mut observation =
            Observation::start(&session.engine, method.rpc, known.parent, arrived);
        let call = (known.for_call(observation.started))
            .and_then(|headers| Call::admit(session, headers, &mut observation));

        let outcome = match call {
            Ok(call) => answer(method, Arc::new(call), request).await,
            Err(error) => Err(error),
        };
        observation.finish(outcome.as_ref().err());
        outcome.unwrap_or_else(failure)
    }
}

async fn answer(
    method: &Method,
    call: Arc<Call>,
    request: http::Request<Incoming>,
) -> Result<Response> {
    let request = request.map(|body| RequestBody::new(body, call.clone(), method.streams_requests));
    let response = codec::CALL.scope(call.clone(), method.service.serve(call.clone(), request));
    let response = match call.deadline {
        Some(deadline) => {
            (timeout_at(deadline, response).await).or(Err(Error::DeadlineExceeded))?
        }
        None => response.await,
    };
    // A status among the headers is a failure: this server's own, or that of tonic's reading.
    if let Some(error) = call.failure() {
        return Err(error);
    }
    if let Some(status) = Status::from_header_map(response.headers()) {
        return Err(codec::explain(&status, &call));
    }
    Ok(response.map(|body| Body::new(ResponseBody::new(body, call, method.streams_replies))))
}

fn failure(error: Error) -> Response {
    Status::from(error).into_http()
}

/// gRPC answers 200 even to a failed call, which an HTTP probe would take for health.
fn refuse_other_protocols(request: &http::Request<Incoming>) -> Option<Response> {
    let content_type = request.headers().get(CONTENT_TYPE);
    let subtype = content_type.and_then(|it| it.as_bytes().strip_prefix(b"application/grpc"));
    let status = match subtype {
        _ if request.method() != http::Method::POST => StatusCode::METHOD_NOT_ALLOWED,
        Some([] | [b'+' | b';', ..]) => return None,
        _ => StatusCode::UNSUPPORTED_MEDIA_TYPE,
    };
    let mut response = Response::default();
    *response.status_mut() = status;
    Some(response)
}
