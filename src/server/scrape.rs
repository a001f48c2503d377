//! The HTTP endpoint that Prometheus scrapes.

use std::{convert::Infallible, time::Duration};

use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Answers one request.
pub async fn serve(stream: TcpStream, is_serving: bool, render: impl Fn() -> String) {
    let answer = |request: Request<Incoming>| {
        let response = match request.uri().path() {
            "/metrics" => Response::builder()
                .header(CONTENT_TYPE, OPEN_METRICS)
                .body(render()),
            // What probes of envoyproxy/ratelimit ask for.
            "/healthcheck" if is_serving => Response::builder().body("OK".into()),
            "/healthcheck" => Response::builder()
                .status(StatusCode::SERVICE_UNAVAILABLE)
                .body("NOT_SERVING".into()),
            _ => Response::builder()
                .status(StatusCode::NOT_FOUND)
                .body("Metrics are at /metrics\n".into()),
        };
        std::future::ready(Ok::<_, Infallible>(response.unwrap_or_default()))
    };
    let connection = http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service_fn(answer));
    _ = timeout(TIME_LIMIT, connection).await;
}
