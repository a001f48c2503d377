//! The table of unary RPCs: each request's path, its response, and its case in an `Operation`.

use prost::Message;

use super::{Error, Result};
use crate::pb::{self, operation::Request, operation_result::Response};

/// A request that can be sent as a call of its own.
pub trait Rpc: Message + Clone + 'static {
    type Response: Message + Default + 'static;
    const PATH: &'static str;
    /// How it travels among others, if it can.
    const SHARING: Option<Sharing<Self>>;
}

/// A request that can also be part of a Batch, a Pipeline message or a Transaction.
pub trait Operation: Rpc {
    fn pack(self) -> pb::Operation;
    fn unpack(result: pb::OperationResult) -> Result<Self::Response>;
}

/// The methods of [`Operation`], for code that takes any [`Rpc`].
pub struct Sharing<R: Rpc> {
    pub pack: fn(R) -> pb::Operation,
    pub unpack: fn(pb::OperationResult) -> Result<R::Response>,
}

/// A request's `request_id` and `request_id_ttl`.
pub type IdFields<'a> = (&'a mut String, &'a mut Option<prost_types::Duration>);

/// A request that an id makes safe to repeat.
pub trait Counted: Rpc {
    fn request_id(&mut self) -> IdFields<'_>;
}

macro_rules! rpcs {
    ($($service:ident / $method:ident: $request:ident => $response:ident;)*) => {$(
        rpcs!($service, $method, $request, $response, None);
    )*};
    ($service:ident, $method:ident, $request:ident, $response:ident, $sharing:expr) => {
        impl Rpc for pb::$request {
            type Response = pb::$response;
            const PATH: &'static str =
                concat!("/tallybox.v1.", stringify!($service), "/", stringify!($method));
            const SHARING: Option<Sharing<Self>> = $sharing;
        }
    };
}

macro_rules! operations {
    ($($method:ident as $case:ident: $request:ident => $response:ident;)*) => {$(
        rpcs!(
            CacheService, $method, $request, $response,
            Some(Sharing { pack: Self::pack, unpack: Self::unpack })
        );

        impl Operation for pb::$request {
            fn pack(self) -> pb::Operation {
                pb::Operation { request: Some(Request::$case(self)) }
            }

            fn unpack(result: pb::OperationResult) -> Result<pb::$response> {
                match result.response {
                    Some(Response::$case(response)) => Ok(response),
                    Some(Response::Error(error)) => Err(Error::from_operation(error)),
                    _ => Err(Error::mismatched_answer()),
                }
            }
        }
    )*};
}

macro_rules! counted {
    ($($request:ident),*) => {$(
        impl Counted for pb::$request {
            fn request_id(&mut self) -> IdFields<'_> {
                (&mut self.request_id, &mut self.request_id_ttl)
            }
        }
    )*};
}

rpcs! {
    CacheService / Scan: ScanRequest => ScanResponse;
    CacheService / RemovePrefix: RemovePrefixRequest => RemovePrefixResponse;
    CacheService / InvalidateTags: InvalidateTagsRequest => InvalidateTagsResponse;
    CacheService / Batch: BatchRequest => BatchResponse;
    CacheService / Transaction: TransactionRequest => TransactionResponse;
    AdminService / Status: StatusRequest => StatusResponse;
}

operations! {
    Get as Get: GetRequest => GetResponse;
    MGet as Mget: MGetRequest => MGetResponse;
    GetEx as GetEx: GetExRequest => GetExResponse;
    GetDel as GetDel: GetDelRequest => GetDelResponse;
    Set as Set: SetRequest => SetResponse;
    SetNX as SetNx: SetNxRequest => SetNxResponse;
    SetXX as SetXx: SetXxRequest => SetXxResponse;
    Del as Delete: DelRequest => DelResponse;
    Expire as Expire: ExpireRequest => ExpireResponse;
    TTL as Ttl: TtlRequest => TtlResponse;
    Inspect as Inspect: InspectRequest => InspectResponse;
    GetInt as GetInt: GetIntRequest => GetIntResponse;
    Incr as Incr: IncrRequest => IncrResponse;
    IncrFixedWindow as IncrFixedWindow: IncrFixedWindowRequest => IncrFixedWindowResponse;
    RateLimit as RateLimit: RateLimitRequest => RateLimitResponse;
    ResetRateLimit as ResetRateLimit: ResetRateLimitRequest => ResetRateLimitResponse;
    ZAdd as Zadd: ZAddRequest => ZAddResponse;
    ZIncrBy as ZincrBy: ZIncrByRequest => ZIncrByResponse;
    ZRank as Zrank: ZRankRequest => ZRankResponse;
    ZCard as Zcard: ZCardRequest => ZCardResponse;
    ZRange as Zrange: ZRangeRequest => ZRangeResponse;
    ZRangeByScore as ZrangeByScore: ZRangeByScoreRequest => ZRangeByScoreResponse;
    ZRem as Zrem: ZRemRequest => ZRemResponse;
    ZRemRangeByScore as ZremRangeByScore: ZRemRangeByScoreRequest => ZRemRangeByScoreResponse;
    HGet as Hget: HGetRequest => HGetResponse;
    HGetAll as HgetAll: HGetAllRequest => HGetAllResponse;
    HSet as Hset: HSetRequest => HSetResponse;
    HDel as Hdel: HDelRequest => HDelResponse;
    GetOrLease as GetOrLease: GetOrLeaseRequest => GetOrLeaseResponse;
    Fill as Fill: FillRequest => FillResponse;
    ReleaseLease as ReleaseLease: ReleaseLeaseRequest => ReleaseLeaseResponse;
    InspectRateLimit as InspectRateLimit: InspectRateLimitRequest => InspectRateLimitResponse;
    Acquire as Acquire: AcquireRequest => AcquireResponse;
    Release as Release: ReleaseRequest => ReleaseResponse;
    RenewLease as RenewLease: RenewLeaseRequest => RenewLeaseResponse;
    ZRemRangeByRank as ZremRangeByRank: ZRemRangeByRankRequest => ZRemRangeByRankResponse;
    Publish as Publish: PublishRequest => PublishResponse;
}

counted!(
    IncrRequest,
    IncrFixedWindowRequest,
    RateLimitRequest,
    SetNxRequest,
    ZIncrByRequest
);
