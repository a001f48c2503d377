//! The gRPC routes: unary calls, Batch, Transaction, Pipeline and Envoy's protocol.

use std::{cell::RefCell, net::SocketAddr};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http::Uri;
use prost::Message;
use tallybox::pb;
use tokio::{sync::Mutex, task::unconstrained};

use super::{
    Load, Shape, calling,
    http2::{Connection, frame},
};
use crate::work::{
    self, Workload,
    rpc::{self, envoy},
};

const CACHE: &str = "tallybox.v1.CacheService";

/// The open connections of a shape.
pub struct Wire {
    shape: Shape,
    connections: Vec<Connection>,
}

impl Wire {
    /// Spreads the connections over the addresses.
    pub async fn open(addresses: &[SocketAddr], token: Option<&str>, shape: Shape) -> Result<Self> {
        let mut connections = Vec::new();
        for address in addresses.iter().cycle().take(shape.connections) {
            connections.push(Connection::open(*address, token).await?);
        }
        Ok(Self { shape, connections })
    }

    pub fn unary(self, workload: Workload) -> impl Load {
        let requests = workload.requests();
        let frames: Vec<_> = requests.iter().map(rpc::encode).map(frame).collect();
        let steps = workload.work.steps.iter();
        let steps: Vec<_> = steps.map(|it| (uri(CACHE, it.rpc), it.decode)).collect();
        calling(self.shape, async move |turn| {
            let (position, frame) = turn.request(&frames);
            let (_, (uri, decode)) = turn.request(&steps);
            let reply = turn.connection(&self.connections).unary(uri, frame).await?;
            workload.verify(position, &decode(reply)?)?;
            Ok(1)
        })
    }

    pub fn batch(self, workload: Workload, size: usize) -> impl Load {
        let frames = batches(workload, size, |_, operations| pb::BatchRequest {
            operations,
        });
        self.repeat(uri(CACHE, "Batch"), frames, move |position, reply| {
            let reply = pb::BatchResponse::decode(reply)?;
            verify(workload, position, size, &reply.results)
        })
    }

    pub fn transaction(self, workload: Workload, size: usize) -> impl Load {
        let frames = batches(workload, size, |_, operations| pb::TransactionRequest {
            operations,
            ..Default::default()
        });
        self.repeat(uri(CACHE, "Transaction"), frames, move |position, reply| {
            let reply = pb::TransactionResponse::decode(reply)?;
            ensure!(reply.committed, "not committed");
            verify(workload, position, size, &reply.results)
        })
    }

    /// One stream on each connection, and the shape's calls in flight are messages on it.
    pub fn pipeline(self, workload: Workload, size: usize) -> Result<impl Load> {
        let frames = batches(workload, size, |id, operations| pb::PipelineRequest {
            id,
            operations,
            ..Default::default()
        });
        let mut streams = Vec::new();
        for connection in &self.connections {
            let (requests, replies) = connection.stream(&uri(CACHE, "Pipeline"))?;
            streams.push((RefCell::new(requests), Mutex::new(replies)));
        }
        Ok(calling(self.shape, async move |turn| {
            let (position, frame) = turn.request(&frames);
            let (requests, replies) = turn.connection(&streams);
            requests.borrow_mut().send_data(frame.clone(), false)?;
            // The lock is fair, so callers that queue as they send read in the order of sending.
            let reply = unconstrained(replies.lock()).await.next().await?;
            let reply = pb::PipelineResponse::decode(reply)?;
            ensure!(reply.id == position as u64, "a reply is out of order");
            verify(workload, position, size, &reply.results)
        }))
    }

    pub fn envoy(self, workload: Workload) -> impl Load {
        let encode = |draw| frame(work::envoy_request(&[draw]).encode_to_vec());
        let frames = workload.draws().into_iter().map(encode).collect();
        let uri = uri(
            "envoy.service.ratelimit.v3.RateLimitService",
            "ShouldRateLimit",
        );
        self.repeat(uri, frames, |_, reply| {
            let reply = envoy::RateLimitResponse::decode(reply)?;
            let is_allowed = reply.overall_code() == envoy::rate_limit_response::Code::Ok;
            ensure!(is_allowed, "wrong reply: {reply:?}");
            Ok(1)
        })
    }

    fn repeat(
        self,
        uri: Uri,
        frames: Vec<Bytes>,
        verify: impl Fn(usize, Bytes) -> Result<usize> + 'static,
    ) -> impl Load {
        calling(self.shape, async move |turn| {
            let (position, frame) = turn.request(&frames);
            let connection = turn.connection(&self.connections);
            verify(position, connection.unary(&uri, frame).await?)
        })
    }
}

fn uri(service: &str, method: &str) -> Uri {
    let uri = format!("http://localhost/{service}/{method}");
    uri.parse().expect("names of RPCs are valid in a path")
}

/// The workload's requests, `size` to a message. `message` is given its position.
fn batches<M: Message>(
    workload: Workload,
    size: usize,
    message: impl Fn(u64, Vec<pb::Operation>) -> M,
) -> Vec<Bytes> {
    let requests = workload.requests();
    let mut operations = requests.iter().cycle().cloned().map(work::operation);
    let encode = |position| {
        let operations = operations.by_ref().take(size).collect();
        frame(message(position as u64, operations).encode_to_vec())
    };
    (0..requests.len().div_ceil(size)).map(encode).collect()
}

fn verify(
    workload: Workload,
    batch: usize,
    size: usize,
    results: &[pb::OperationResult],
) -> Result<usize> {
    ensure!(results.len() == size, "{} results of {size}", results.len());
    for (position, result) in (batch * size..).zip(results) {
        workload.verify(position, work::response(result)?)?;
    }
    Ok(size)
}
