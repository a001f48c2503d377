//! The routes that applications take: tonic's generated client, and Tallybox's Rust client.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tallybox::{
    client::{Client, Rule, Ttl},
    pb::{self, Algorithm, cache_service_client::CacheServiceClient, operation::Request},
};
use tonic::transport::{Channel, Endpoint};

use super::{Load, Shape, calling};
use crate::work::{Input, Workload, rpc::call_generated};

pub type Generated = CacheServiceClient<Channel>;

pub async fn channel(address: SocketAddr) -> Result<Channel> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?
        .connect()
        .await?)
}

/// Generated clients, each on a connection of its own.
pub async fn connect(address: SocketAddr, count: usize) -> Result<Vec<Generated>> {
    let channels = try_join_all((0..count).map(|_| channel(address))).await?;
    Ok(channels.into_iter().map(Generated::new).collect())
}

pub async fn generated(address: SocketAddr, workload: Workload, shape: Shape) -> Result<impl Load> {
    let clients = connect(address, shape.connections).await?;
    let requests = workload.requests();
    Ok(calling(shape, async move |turn| {
        let (position, request) = turn.request(&requests);
        let mut client = turn.connection(&clients).clone();
        workload.verify(
            position,
            &call_generated(&mut client, request.clone()).await?,
        )?;
        Ok(1)
    }))
}

/// All tasks share one client, as its manual advises.
pub async fn rust(
    address: SocketAddr,
    workload: Workload,
    shape: Shape,
    pipelining: bool,
) -> Result<impl Load> {
    let builder = Client::builder(address.to_string()).pipelining(pipelining);
    let client = builder.connect().await?;
    let requests = workload.requests();
    Ok(calling(shape, async move |turn| {
        let (_, request) = turn.request(&requests);
        let is_right = call_typed(&client, request.clone(), workload.input(0)).await?;
        ensure!(is_right, "wrong answer to {:.300}", format!("{request:?}"));
        Ok(1)
    }))
}

/// The client takes and gives plain types, so each request of the catalog is spelled in those.
/// Returns whether the answer is right.
#[rustfmt::skip]
async fn call_typed(client: &Client, request: Request, input: Input<'_>) -> Result<bool> {
    use Request::*;
    let (value, size) = (input.value(), input.size());
    let is_hit = |found: &Option<_>| found.as_ref() == Some(&value);
    let is_all_or_none = |count| count == 0 || count == size as u64;
    Ok(match request {
        Get(it) => is_hit(&client.get(it.key).await?),
        Mget(it) => client.mget(it.keys).await?.into_iter().filter(is_hit).count() == size,
        GetEx(it) => is_hit(&client.get_ex(it.key, time(it.ttl)?).await?),
        GetDel(it) => client.get_del(it.key).await?.is_none_or(|found| found == value),
        Set(it) => client.set(it.key, value).await?,
        SetNx(it) => !client.set_nx(it.key, value).ttl(time(it.ttl)?).await?,
        SetXx(it) => client.set_xx(it.key, value).await?,
        Delete(it) => client.del(it.keys).await? <= size as u64,
        Expire(it) => client.expire(it.key, time(it.ttl)?).await?,
        Ttl(it) => client.ttl(it.key).await? == self::Ttl::NoExpiry,
        Inspect(it) => client.inspect(it.key).await?.is_some_and(|key| key.length == size as u64),
        GetInt(it) => client.get_int(it.key).await? == Some(1),
        Incr(it) => client.incr(it.key).await? > 0,
        IncrFixedWindow(it) => client.incr_fixed_window(it.key, time(it.window)?).await?.count > 0,
        RateLimit(it) => client.rate_limit(it.key, [rule(&it.rules[0])?]).await?.allowed,
        ResetRateLimit(it) => client.reset_rate_limit(it.key).await.map(|()| true)?,
        Zadd(it) => {
            let members = it.members.into_iter().map(|scored| (scored.member, scored.score));
            is_all_or_none(client.zadd(it.key, members).await?)
        }
        ZincrBy(it) => client.zincr_by(it.key, it.member, 1.0).await? > 0.0,
        Zrank(it) => client.zrank(it.key, it.member).await?.is_some_and(|place| place.rank == 0),
        Zcard(it) => client.zcard(it.key).await? == size as u64,
        Zrange(it) => client.zrange(it.key, 0, -1).await?.len() == size,
        ZrangeByScore(it) => client.zrange_by_score(it.key, 0.0..).await?.len() == size,
        Zrem(it) => is_all_or_none(client.zrem(it.key, it.members).await?),
        ZremRangeByScore(it) => is_all_or_none(client.zrem_range_by_score(it.key, 0.0..).await?),
        Hget(it) => is_hit(&client.hget(it.key, it.field).await?),
        HgetAll(it) => client.hget_all(it.key).await?.len() == size,
        Hset(it) => is_all_or_none(client.hset(it.key, it.fields).await?),
        Hdel(it) => is_all_or_none(client.hdel(it.key, it.fields).await?),
        GetOrLease(it) => is_hit(&client.get_or_lease(it.key).await?.value),
        Fill(it) => !client.fill(it.key, it.lease, value).await?,
        ReleaseLease(it) => client.release_lease(it.key, it.lease).await.map(|()| true)?,
        Publish(it) => client.publish(it.channel, value).await.map(|()| true)?,
    })
}

fn rule(rule: &pb::Rule) -> Result<Rule> {
    let new = match rule.algorithm() {
        Algorithm::SlidingWindow => Rule::sliding_window,
        Algorithm::TokenBucket => Rule::token_bucket,
        Algorithm::FixedWindow | Algorithm::Unspecified => Rule::fixed_window,
    };
    Ok(new(rule.limit as u64, time(rule.period)?))
}

fn time(duration: Option<prost_types::Duration>) -> Result<Duration> {
    Ok(duration.unwrap_or_default().try_into()?)
}
