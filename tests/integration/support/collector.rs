//! An OTLP receiver, over gRPC and over HTTP.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::{ResourceSpans, Span},
};
use prost::Message;
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use super::Launch;

/// It serves until the test's runtime ends.
pub struct Collector {
    protocol: &'static str,
    address: SocketAddr,
    inbox: Inbox,
}

#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<ResourceSpans>>>);

impl Collector {
    pub async fn grpc() -> Self {
        let (collector, listener) = Self::bind("grpc").await;
        let service = TraceServiceServer::new(collector.inbox.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)));
        collector
    }

    pub async fn http() -> Self {
        let (collector, listener) = Self::bind("http/protobuf").await;
        let inbox = collector.inbox.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let inbox = inbox.clone();
                let service = service_fn(move |request| inbox.clone().post(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        collector
    }

    async fn bind(protocol: &'static str) -> (Self, TcpListener) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        (
            Self {
                protocol,
                address,
                inbox: Inbox::default(),
            },
            listener,
        )
    }

    /// Makes a server export here.
    pub fn receive_from(&self, launch: Launch) -> Launch {
        launch
            .env(
                "OTEL_EXPORTER_OTLP_ENDPOINT",
                format!("http://{}", self.address),
            )
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", self.protocol)
    }

    pub fn received(&self) -> Vec<ResourceSpans> {
        self.inbox.0.lock().unwrap().clone()
    }

    pub fn spans(&self) -> Vec<Span> {
        let scopes = self
            .received()
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        scopes.flat_map(|scope| scope.spans).collect()
    }
}

impl Inbox {
    fn keep(&self, export: ExportTraceServiceRequest) {
        self.0.lock().unwrap().extend(export.resource_spans);
    }

    async fn post(
        self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Empty<Bytes>>, Infallible> {
        assert_eq!(request.uri().path(), "/v1/traces");
        let body = request.into_body().collect().await.unwrap().to_bytes();
        self.keep(ExportTraceServiceRequest::decode(body).unwrap());
        Ok(http::Response::default())
    }
}

#[tonic::async_trait]
impl TraceService for Inbox {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.keep(request.into_inner());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
