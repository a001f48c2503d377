//! Single gRPC calls on the channel, with the client's headers and no retries.

use futures_util::Stream;
use http::uri::PathAndQuery;
use opentelemetry::trace::SpanContext;
use prost::Message;
use tokio::time::Instant;
use tonic::{
    Extensions, Request, Streaming, client::Grpc, metadata::MetadataMap, transport::Channel,
};
use tonic_prost::ProstCodec;

use super::{Error, Result, error::causes, rpc::Rpc, trace::TraceParent};

#[derive(Clone)]
pub struct Connection {
    grpc: Grpc<Channel>,
    headers: MetadataMap,
}

impl Connection {
    pub fn new(channel: Channel, headers: MetadataMap) -> Self {
        // The server's `max_reply_size` is the limit, so that raising it needs no change here.
        let grpc = Grpc::new(channel).max_decoding_message_size(usize::MAX);
        Self { grpc, headers }
    }

    pub async fn unary<R: Rpc>(
        &self,
        message: R,
        trace: &SpanContext,
        deadline: Instant,
    ) -> Result<R::Response> {
        let mut grpc = self.ready().await?;
        let mut request = self.request(message, trace);
        request.set_timeout(deadline.saturating_duration_since(Instant::now()));
        let path = PathAndQuery::from_static(R::PATH);
        let response = grpc.unary(request, path, ProstCodec::default()).await;
        Ok(response.map_err(Error::from_status)?.into_inner())
    }

    /// Starts a streaming call, and returns once the server has accepted it.
    pub async fn open<T: Message + Default + 'static>(
        &self,
        path: &'static str,
        messages: impl Stream<Item: Message + 'static> + Send + 'static,
        trace: &SpanContext,
    ) -> Result<Streaming<T>> {
        let mut grpc = self.ready().await?;
        let request = self.request(messages, trace);
        let path = PathAndQuery::from_static(path);
        let response = grpc.streaming(request, path, ProstCodec::default()).await;
        Ok(response.map_err(Error::from_status)?.into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>> {
        let mut grpc = self.grpc.clone();
        grpc.ready()
            .await
            .map_err(|error| Error::unreachable(causes(&error)))?;
        Ok(grpc)
    }

    fn request<T>(&self, body: T, trace: &SpanContext) -> Request<T> {
        let mut headers = self.headers.clone();
        if let Some(parent) = TraceParent::of(trace) {
            let state = trace.trace_state().header();
            for (name, text) in [("traceparent", parent.to_string()), ("tracestate", state)] {
                if let Ok(value) = text.parse()
                    && !text.is_empty()
                {
                    headers.insert(name, value);
                }
            }
        }
        Request::from_parts(headers, Extensions::default(), body)
    }
}

/// The next message of a stream that is not expected to end.
pub async fn next_message<T>(stream: &mut Streaming<T>) -> Result<T> {
    let message = stream.message().await.map_err(Error::from_status)?;
    message.ok_or_else(|| Error::lost("the server ended the stream"))
}
