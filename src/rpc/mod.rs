//! gRPC in and out. One table routes every method through the same admission, deadline and records.

mod census;
mod headers;
mod inbound;
mod outbound;
mod standard;
mod streams;

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};
use hyper::body::Incoming;
use prost::Message;
use tokio::time::timeout_at;

pub use self::outbound::Response;
use self::{headers::Known, inbound::Inbound, standard::StandardServices};
use crate::{
    engine::{Call, Observation, Rpc, Session},
    error::{Error, Result},
    ops::operations,
    pb,
    telemetry::metrics::Metrics,
};

type Handler = fn(Call, Incoming) -> BoxFuture<'static, Result<Response>>;

/// The handler of a unary method, from the `Call` method that answers it.
macro_rules! unary {
    ($answer:expr) => {
        |call, body| {
            async move {
                // Lives until the answer is ready, so that the request's bytes stay counted.
                let mut inbound = Inbound::new(&call, body);
                let request = receive(&call, &mut inbound).await?;
                let response = $answer(&call, request).await?;
                Ok(outbound::reply(response, call.admission))
            }
            .boxed()
        }
    };
}

macro_rules! plain_operations {
    ($($rpc:literal $case:ident $request:ident,)*) => {
        &[$((concat!("tallybox.v1.CacheService/", $rpc), unary!(Call::run::<pb::$request>)),)*]
    };
}

const OPERATIONS: &[(&str, Handler)] = operations!(plain_operations);

/// These come after the operations, and so GetOrLease and Acquire, which wait here, replace their
/// namesakes.
const OTHER_METHODS: &[(&str, Handler)] = &[
    (
        "tallybox.v1.CacheService/GetOrLease",
        unary!(Call::get_or_lease),
    ),
    ("tallybox.v1.CacheService/Acquire", unary!(Call::acquire)),
    (
        "tallybox.v1.CacheService/InvalidateTags",
        unary!(Call::run::<pb::InvalidateTagsRequest>),
    ),
    ("tallybox.v1.CacheService/Scan", unary!(Call::scan)),
    (
        "tallybox.v1.CacheService/RemovePrefix",
        unary!(Call::remove_prefix),
    ),
    ("tallybox.v1.CacheService/Batch", unary!(Call::batch)),
    (
        "tallybox.v1.CacheService/Transaction",
        unary!(Call::transaction),
    ),
    (streams::PIPELINE, |call, body| {
        streams::pipeline(call, body).boxed()
    }),
    ("tallybox.v1.CacheService/Subscribe", |call, body| {
        streams::subscribe(call, body).boxed()
    }),
    ("tallybox.v1.AdminService/Status", unary!(Call::status)),
    (
        "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit",
        unary!(Call::should_rate_limit),
    ),
];

pub struct Router {
    routes: HashMap<&'static str, (Rpc, Handler)>,
    pub standard: StandardServices,
}

impl Router {
    pub async fn new(metrics: &Metrics) -> anyhow::Result<Self> {
        let route = |&(method, handler)| (method, (Rpc::new(method, metrics), handler));
        let routes = OPERATIONS.iter().chain(OTHER_METHODS).map(route).collect();
        Ok(Self {
            routes,
            standard: StandardServices::new().await?,
        })
    }

    pub async fn serve(
        &self,
        session: &Arc<Session>,
        request: http::Request<Incoming>,
    ) -> Response {
        let method = request.uri().path().strip_prefix('/').unwrap_or_default();
        let Some((rpc, handler)) = self.routes.get(method) else {
            // Boxed, to keep it out of every call's future.
            return self.standard.serve(session, request).boxed().await;
        };
        let (http::request::Parts { headers, .. }, body) = request.into_parts();
        let known = Known::find(&headers);
        let observation = Observation::start(&session.engine, rpc, known.parent);

        let outcome = async {
            let headers = known.for_call(observation.started)?;
            let deadline = headers.deadline;
            let answer = handler(
                Call::admit(session.clone(), rpc, headers, observation.span())?,
                body,
            );
            match deadline {
                Some(deadline) => timeout_at(deadline, answer)
                    .await
                    .unwrap_or(Err(Error::DeadlineExceeded)),
                None => answer.await,
            }
        }
        .await;

        observation.finish(&session.engine, rpc, known.parent, outcome.as_ref().err());
        outcome.unwrap_or_else(outbound::failure)
    }
}

/// The one message of a call. Until it has come, the peer is the one being waited for.
async fn receive<M: Message + Default + 'static>(
    call: &Call,
    inbound: &mut Inbound<M>,
) -> Result<M> {
    let _transfer = call.session.account.transfer();
    inbound.only().await
}
