//! Ties each operation's unary RPC to its case in a batch, so that one request takes any route.

use anyhow::Result;
use bytes::Bytes;
use prost::Message;
pub use tallybox::pb::envoy::service::ratelimit::v3 as envoy;
use tallybox::pb::{
    self, cache_service_client::CacheServiceClient, operation::Request, operation_result::Response,
};
use tonic::transport::Channel;

pub trait Rpc {
    const NAME: &str;
    type Reply;

    fn into_case(self) -> Request;
    fn decode(reply: Bytes) -> Result<Response>;
    fn reply(response: &Response) -> Option<&Self::Reply>;
}

macro_rules! rpcs {
    ($($name:literal $method:ident $case:ident $request:ident $reply:ident;)*) => {
        $(impl Rpc for pb::$request {
            const NAME: &str = $name;
            type Reply = pb::$reply;

            fn into_case(self) -> Request {
                Request::$case(self)
            }

            fn decode(reply: Bytes) -> Result<Response> {
                Ok(Response::$case(Message::decode(reply)?))
            }

            fn reply(response: &Response) -> Option<&Self::Reply> {
                match response {
                    Response::$case(reply) => Some(reply),
                    _ => None,
                }
            }
        })*

        /// The message of the unary RPC.
        pub fn encode(request: &Request) -> Vec<u8> {
            match request {
                $(Request::$case(request) => request.encode_to_vec(),)*
            }
        }

        pub async fn call_generated(
            client: &mut CacheServiceClient<Channel>,
            request: Request,
        ) -> Result<Response> {
            Ok(match request {
                $(Request::$case(it) => Response::$case(client.$method(it).await?.into_inner()),)*
            })
        }
    };
}

rpcs! {
    "Get" get Get GetRequest GetResponse;
    "MGet" m_get Mget MGetRequest MGetResponse;
    "GetEx" get_ex GetEx GetExRequest GetExResponse;
    "GetDel" get_del GetDel GetDelRequest GetDelResponse;
    "Set" set Set SetRequest SetResponse;
    "SetNX" set_nx SetNx SetNxRequest SetNxResponse;
    "SetXX" set_xx SetXx SetXxRequest SetXxResponse;
    "Del" del Delete DelRequest DelResponse;
    "Expire" expire Expire ExpireRequest ExpireResponse;
    "TTL" ttl Ttl TtlRequest TtlResponse;
    "Inspect" inspect Inspect InspectRequest InspectResponse;
    "GetInt" get_int GetInt GetIntRequest GetIntResponse;
    "Incr" incr Incr IncrRequest IncrResponse;
    "IncrFixedWindow" incr_fixed_window IncrFixedWindow IncrFixedWindowRequest IncrFixedWindowResponse;
    "RateLimit" rate_limit RateLimit RateLimitRequest RateLimitResponse;
    "ResetRateLimit" reset_rate_limit ResetRateLimit ResetRateLimitRequest ResetRateLimitResponse;
    "ZAdd" z_add Zadd ZAddRequest ZAddResponse;
    "ZIncrBy" z_incr_by ZincrBy ZIncrByRequest ZIncrByResponse;
    "ZRank" z_rank Zrank ZRankRequest ZRankResponse;
    "ZCard" z_card Zcard ZCardRequest ZCardResponse;
    "ZRange" z_range Zrange ZRangeRequest ZRangeResponse;
    "ZRangeByScore" z_range_by_score ZrangeByScore ZRangeByScoreRequest ZRangeByScoreResponse;
    "ZRem" z_rem Zrem ZRemRequest ZRemResponse;
    "ZRemRangeByScore" z_rem_range_by_score ZremRangeByScore ZRemRangeByScoreRequest ZRemRangeByScoreResponse;
    "HGet" h_get Hget HGetRequest HGetResponse;
    "HGetAll" h_get_all HgetAll HGetAllRequest HGetAllResponse;
    "HSet" h_set Hset HSetRequest HSetResponse;
    "HDel" h_del Hdel HDelRequest HDelResponse;
    "GetOrLease" get_or_lease GetOrLease GetOrLeaseRequest GetOrLeaseResponse;
    "Fill" fill Fill FillRequest FillResponse;
    "ReleaseLease" release_lease ReleaseLease ReleaseLeaseRequest ReleaseLeaseResponse;
    "Publish" publish Publish PublishRequest PublishResponse;
}
