//! The two tonic servers that Tallybox is compared with. The benchmark runs itself to start one.

use std::{env, net::SocketAddr, process::Command};

use anyhow::Result;
use clap::ValueEnum;
use deadpool_redis::{Config, Pool, Runtime};
use redis::{Cmd, FromRedisValue, cmd};
use tallybox::pb;
use tokio::runtime::Builder;
use tonic::{Request, Response, Status, transport::Server};

use super::{NAMESPACE, Process, Redis, process::free_address};
use crate::work::{SMALL_VALUE, value};
use stubs::cache_service_server::{CacheService, CacheServiceServer};

#[allow(clippy::all, dead_code)]
mod stubs {
    include!(concat!(env!("OUT_DIR"), "/stubs/tallybox.v1.rs"));
}

const FIXED_WINDOW: &str = include_str!("fixed_window.lua");

#[derive(Clone, Copy, ValueEnum)]
pub enum Baseline {
    /// As the libraries' examples teach: the default runtime, and a pool checkout for each call.
    Textbook,
    /// The ceiling for tonic: one thread that answers Get with a constant.
    Empty,
}

impl Baseline {
    pub async fn start(self, redis: &Redis) -> Result<Process> {
        let address = free_address()?;
        let name = self.to_possible_value().expect("no variant is hidden");
        let mut command = Command::new(env::current_exe()?);
        command
            .args(["--serve", name.get_name()])
            .env("LISTEN", address.to_string())
            .env("REDIS_URL", format!("redis://{}", redis.address()));
        Process::start(&mut command, address, &[]).await
    }

    /// The main function of the process that [`Self::start`] starts.
    pub fn serve(self) -> Result<()> {
        match self {
            Self::Textbook => serve(Builder::new_multi_thread(), Textbook::new()?),
            Self::Empty => serve(Builder::new_current_thread(), Empty),
        }
    }
}

fn serve(mut runtime: Builder, service: impl CacheService) -> Result<()> {
    let address: SocketAddr = env::var("LISTEN")?.parse()?;
    let serving = Server::builder().serve(address, CacheServiceServer::new(service));
    Ok(runtime.enable_all().build()?.block_on(serving)?)
}

type Answer<T> = Result<Response<T>, Status>;

struct Empty;

#[tonic::async_trait]
impl CacheService for Empty {
    async fn get(&self, _: Request<pb::GetRequest>) -> Answer<pb::GetResponse> {
        Ok(Response::new(pb::GetResponse {
            found: true,
            data: Some(pb::get_response::Data::Value(value(SMALL_VALUE))),
        }))
    }
}

struct Textbook {
    pool: Pool,
    fixed_window_sha: String,
}

impl Textbook {
    fn new() -> Result<Self> {
        let url = env::var("REDIS_URL")?;
        let mut connection = redis::Client::open(url.as_str())?.get_connection()?;
        let load = cmd("SCRIPT").arg("LOAD").arg(FIXED_WINDOW).take();
        Ok(Self {
            fixed_window_sha: load.query(&mut connection)?,
            pool: Config::from_url(url).create_pool(Some(Runtime::Tokio1))?,
        })
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Status> {
        let mut connection = self.pool.get().await.map_err(unavailable)?;
        let reply = command.query_async(&mut connection).await;
        reply.map_err(unavailable)
    }
}

#[tonic::async_trait]
impl CacheService for Textbook {
    async fn get(&self, request: Request<pb::GetRequest>) -> Answer<pb::GetResponse> {
        let key = stored(&request.get_ref().key);
        let value: Option<Vec<u8>> = self.query(cmd("GET").arg(key)).await?;
        Ok(Response::new(pb::GetResponse {
            found: value.is_some(),
            data: value.map(|value| pb::get_response::Data::Value(value.into())),
        }))
    }

    async fn set(&self, request: Request<pb::SetRequest>) -> Answer<pb::SetResponse> {
        let pb::SetRequest { key, data, .. } = request.into_inner();
        let Some(pb::set_request::Data::Value(value)) = data else {
            return Err(Status::invalid_argument("no value"));
        };
        let () = self
            .query(cmd("SET").arg(stored(&key)).arg(&*value))
            .await?;
        Ok(Response::new(pb::SetResponse { stored: true }))
    }

    async fn incr(&self, request: Request<pb::IncrRequest>) -> Answer<pb::IncrResponse> {
        let key = stored(&request.get_ref().key);
        let value = self.query(cmd("INCR").arg(key)).await?;
        Ok(Response::new(pb::IncrResponse { value }))
    }

    async fn incr_fixed_window(
        &self,
        request: Request<pb::IncrFixedWindowRequest>,
    ) -> Answer<pb::IncrFixedWindowResponse> {
        let pb::IncrFixedWindowRequest { key, window, .. } = request.into_inner();
        let window_ms = window.unwrap_or_default().seconds * 1000;
        let arguments = (&self.fixed_window_sha, 1, stored(&key), window_ms);
        let (count, left_ms): (i64, i32) = self.query(cmd("EVALSHA").arg(arguments)).await?;
        let reset_after = Some(prost_types::Duration {
            seconds: (left_ms / 1000).into(),
            nanos: left_ms % 1000 * 1_000_000,
        });
        Ok(Response::new(pb::IncrFixedWindowResponse {
            count,
            reset_after,
        }))
    }
}

fn stored(key: &str) -> String {
    format!("{NAMESPACE}{key}")
}

fn unavailable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}
