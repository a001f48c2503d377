//! Takes spans by OTLP over HTTP, and throws them away unread.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Result;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub struct Collector {
    pub address: SocketAddr,
    has_spans: Arc<AtomicBool>,
    _accepting: AbortOnDropHandle<()>,
}

impl Collector {
    pub async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let has_spans = Arc::<AtomicBool>::default();
        Ok(Self {
            address: listener.local_addr()?,
            has_spans: has_spans.clone(),
            _accepting: AbortOnDropHandle::new(tokio::spawn(accept(listener, has_spans))),
        })
    }

    pub fn has_spans(&self) -> bool {
        self.has_spans.load(Ordering::Relaxed)
    }
}

async fn accept(listener: TcpListener, has_spans: Arc<AtomicBool>) {
    while let Ok((stream, _)) = listener.accept().await {
        let has_spans = has_spans.clone();
        let service = service_fn(move |request| {
            has_spans.store(true, Ordering::Relaxed);
            discard(request)
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn discard(mut request: Request<Incoming>) -> hyper::Result<Response<String>> {
    while request.frame().await.transpose()?.is_some() {}
    Ok(Response::default())
}
