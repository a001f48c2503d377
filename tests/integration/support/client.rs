//! A client that sends any operation by any route.

use std::collections::{BTreeSet, HashMap};

use futures_util::future::BoxFuture;
use tallybox::pb::{
    self, cache_service_client::CacheServiceClient, operation::Request as AnyRequest,
    operation_result::Response as AnyResponse,
};
use tonic::{
    Code, Request, Status,
    metadata::MetadataMap,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};
use tonic_types::{ErrorDetails, StatusExt};

pub type Grpc = CacheServiceClient<InterceptedService<Channel, Headers>>;

/// The ways in which an operation can reach the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Unary,
    Batch,
    Pipeline,
    Transaction,
}

impl Route {
    pub const ALL: [Self; 4] = [Self::Unary, Self::Batch, Self::Pipeline, Self::Transaction];
}

/// Clones share one connection.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    headers: MetadataMap,
    route: Route,
}

impl Client {
    pub fn new(channel: Channel) -> Self {
        Self {
            channel,
            headers: MetadataMap::new(),
            route: Route::Unary,
        }
    }

    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.insert(name, value.parse().unwrap());
        self
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        self.with_header("tallybox-namespace", namespace)
    }

    pub fn with_token(self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    pub fn through(self, route: Route) -> Self {
        Self { route, ..self }
    }

    /// The generated client, with this one's headers.
    pub fn grpc(&self) -> Grpc {
        CacheServiceClient::with_interceptor(self.channel.clone(), Headers(self.headers.clone()))
    }

    /// Runs one operation by this client's route. Its failure looks the same on every route.
    pub async fn call<C: Call>(&self, request: C) -> Result<C::Response, Status> {
        self.run(request.operation()).await.map(C::response)
    }

    /// As [`Self::call`], for an operation that must succeed.
    pub async fn ok<C: Call>(&self, request: C) -> C::Response {
        self.call(request).await.unwrap()
    }

    /// As [`Self::call`], for an operation of any kind.
    pub async fn run(&self, operation: pb::Operation) -> Result<AnyResponse, Status> {
        let results = self.run_all(vec![operation]).await?;
        let [result] = results.try_into().expect("one result per operation");
        outcome(result)
    }

    /// What becomes of each operation, where the call as a whole must succeed.
    pub async fn outcomes(
        &self,
        operations: Vec<pb::Operation>,
    ) -> Vec<Result<AnyResponse, Status>> {
        let count = operations.len();
        let mut outcomes = Vec::new();
        if self.route == Route::Unary {
            for operation in operations {
                outcomes.push(self.run(operation).await);
            }
        } else {
            outcomes.extend(
                self.run_all(operations)
                    .await
                    .unwrap()
                    .into_iter()
                    .map(outcome),
            );
        }
        assert_eq!(outcomes.len(), count, "one result per operation");
        outcomes
    }

    /// How many entries InvalidateTags removed.
    pub async fn invalidate(&self, tags: &[&str]) -> Result<i64, Status> {
        let tags = super::requests::strings(tags);
        let response = self
            .grpc()
            .invalidate_tags(pb::InvalidateTagsRequest { tags })
            .await;
        Ok(response?.into_inner().deleted)
    }

    /// Every key that Scan lists under `prefix`, sorted.
    pub async fn list(&self, prefix: &str) -> Vec<String> {
        let (mut request, mut keys) = (super::requests::scan(prefix), BTreeSet::new());
        loop {
            let page = self
                .grpc()
                .scan(request.clone())
                .await
                .unwrap()
                .into_inner();
            keys.extend(page.keys);
            if page.next_page_token.is_empty() {
                return keys.into_iter().collect();
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Runs the operations in one message, or in turn on the unary route.
    pub fn run_all(
        &self,
        operations: Vec<pb::Operation>,
    ) -> BoxFuture<'static, Result<Vec<pb::OperationResult>, Status>> {
        let (mut grpc, route) = (self.grpc(), self.route);
        Box::pin(async move {
            match route {
                Route::Unary => {
                    let mut results = Vec::new();
                    for operation in operations {
                        let response = unary(&mut grpc, operation.request.unwrap()).await?;
                        results.push(pb::OperationResult {
                            response: Some(response),
                        });
                    }
                    Ok(results)
                }
                Route::Batch => Ok(grpc
                    .batch(pb::BatchRequest { operations })
                    .await?
                    .into_inner()
                    .results),
                Route::Pipeline => {
                    let request = pb::PipelineRequest {
                        operations,
                        ..Default::default()
                    };
                    let mut answers = grpc
                        .pipeline(tokio_stream::once(request))
                        .await?
                        .into_inner();
                    Ok(answers
                        .message()
                        .await?
                        .expect("an answer to each message")
                        .results)
                }
                Route::Transaction => {
                    let request = pb::TransactionRequest {
                        guards: Vec::new(),
                        operations,
                    };
                    let response = grpc.transaction(request).await?.into_inner();
                    assert!(response.committed, "only a guard stops a commit");
                    Ok(response.results)
                }
            }
        })
    }
}

#[derive(Clone)]
pub struct Headers(MetadataMap);

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request
            .metadata_mut()
            .as_mut()
            .extend(self.0.clone().into_headers());
        Ok(request)
    }
}

fn outcome(result: pb::OperationResult) -> Result<AnyResponse, Status> {
    match result.response.expect("a result is never empty") {
        AnyResponse::Error(error) => Err(status_of(error)),
        response => Ok(response),
    }
}

/// The status with which the unary call would have failed.
pub fn status_of(error: pb::OperationError) -> Status {
    let details = ErrorDetails::with_error_info(error.reason, "tallybox", HashMap::new());
    Status::with_error_details(Code::from(error.code), error.message, details)
}

/// A request that can stand in a batch.
pub trait Call {
    type Response;

    fn operation(self) -> pb::Operation;

    /// Fails the test if `response` belongs to another kind of request.
    fn response(response: AnyResponse) -> Self::Response;
}

macro_rules! calls {
    ($($method:ident $case:ident($request:ident) -> $response:ident;)*) => {
        $(impl Call for pb::$request {
            type Response = pb::$response;

            fn operation(self) -> pb::Operation {
                pb::Operation { request: Some(AnyRequest::$case(self)) }
            }

            fn response(response: AnyResponse) -> Self::Response {
                match response {
                    AnyResponse::$case(response) => response,
                    other => panic!("expected a {}, got {other:?}", stringify!($response)),
                }
            }
        })*

        fn unary(grpc: &mut Grpc, request: AnyRequest) -> BoxFuture<'_, Result<AnyResponse, Status>> {
            match request {
                $(AnyRequest::$case(request) => Box::pin(async move {
                    Ok(AnyResponse::$case(grpc.$method(request).await?.into_inner()))
                }),)*
            }
        }
    };
}

calls! {
    get Get(GetRequest) -> GetResponse;
    m_get Mget(MGetRequest) -> MGetResponse;
    get_ex GetEx(GetExRequest) -> GetExResponse;
    get_del GetDel(GetDelRequest) -> GetDelResponse;
    set Set(SetRequest) -> SetResponse;
    set_nx SetNx(SetNxRequest) -> SetNxResponse;
    set_xx SetXx(SetXxRequest) -> SetXxResponse;
    del Delete(DelRequest) -> DelResponse;
    expire Expire(ExpireRequest) -> ExpireResponse;
    ttl Ttl(TtlRequest) -> TtlResponse;
    inspect Inspect(InspectRequest) -> InspectResponse;
    get_int GetInt(GetIntRequest) -> GetIntResponse;
    incr Incr(IncrRequest) -> IncrResponse;
    incr_fixed_window IncrFixedWindow(IncrFixedWindowRequest) -> IncrFixedWindowResponse;
    rate_limit RateLimit(RateLimitRequest) -> RateLimitResponse;
    reset_rate_limit ResetRateLimit(ResetRateLimitRequest) -> ResetRateLimitResponse;
    z_add Zadd(ZAddRequest) -> ZAddResponse;
    z_incr_by ZincrBy(ZIncrByRequest) -> ZIncrByResponse;
    z_rank Zrank(ZRankRequest) -> ZRankResponse;
    z_card Zcard(ZCardRequest) -> ZCardResponse;
    z_range Zrange(ZRangeRequest) -> ZRangeResponse;
    z_range_by_score ZrangeByScore(ZRangeByScoreRequest) -> ZRangeByScoreResponse;
    z_rem Zrem(ZRemRequest) -> ZRemResponse;
    z_rem_range_by_score ZremRangeByScore(ZRemRangeByScoreRequest) -> ZRemRangeByScoreResponse;
    h_get Hget(HGetRequest) -> HGetResponse;
    h_get_all HgetAll(HGetAllRequest) -> HGetAllResponse;
    h_set Hset(HSetRequest) -> HSetResponse;
    h_del Hdel(HDelRequest) -> HDelResponse;
    get_or_lease GetOrLease(GetOrLeaseRequest) -> GetOrLeaseResponse;
    fill Fill(FillRequest) -> FillResponse;
    release_lease ReleaseLease(ReleaseLeaseRequest) -> ReleaseLeaseResponse;
    inspect_rate_limit InspectRateLimit(InspectRateLimitRequest) -> InspectRateLimitResponse;
    acquire Acquire(AcquireRequest) -> AcquireResponse;
    release Release(ReleaseRequest) -> ReleaseResponse;
    renew_lease RenewLease(RenewLeaseRequest) -> RenewLeaseResponse;
    z_rem_range_by_rank ZremRangeByRank(ZRemRangeByRankRequest) -> ZRemRangeByRankResponse;
    publish Publish(PublishRequest) -> PublishResponse;
}
