//! One client connection, from its handshakes to its end.

use std::{
    convert::Infallible,
    future::pending,
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    select,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;

use super::{strangers::Visit, tls, turns::TakingTurns};
use crate::{
    config::Connections,
    engine::{Engine, Session, Transfers},
    rpc::Router,
};

/// The client's HTTP/2 preface and the header of its first SETTINGS frame.
const GREETING_BYTES: usize = 24 + 9;
/// What a peer may send ahead of the server's reading, which only a held-back Pipeline makes use of.
const STREAM_WINDOW: u32 = 256 << 10;
/// Far more, so that such a Pipeline does not stall other calls. Also, h2 hangs up once unread small
/// frames, at 256 bytes each, come to half of this, and a stream's window holds 50,000 of them.
const CONNECTION_WINDOW: u32 = 32 << 20;
const LARGEST_FRAME: u32 = 128 << 10;
const SEND_BUFFER_PER_STREAM: usize = 128 << 10;

/// What the connections share.
pub struct Front {
    pub engine: Arc<Engine>,
    pub router: Router,
    pub tls: ArcSwapOption<ServerConfig>,
}

/// An accepted connection. Those bound for a worker are not yet tied to a runtime.
pub enum Accepted {
    Grpc(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
    Health(TcpStream),
}

struct Connection {
    front: Arc<Front>,
    session: Arc<Session>,
    health_only: bool,
}

impl Front {
    pub async fn serve(self: Arc<Self>, accepted: Accepted, worker: usize, visit: Arc<Visit>) {
        let ended = select! {
            ended = self.greet_and_serve(accepted, worker, &visit) => ended,
            () = visit.evicted.notified() => Err(io::Error::other("it gave way to a new one")),
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a connection ended early");
        }
    }

    async fn greet_and_serve(
        self: &Arc<Self>,
        accepted: Accepted,
        worker: usize,
        visit: &Visit,
    ) -> io::Result<()> {
        let greet_by = Instant::now() + self.settings().handshake_timeout;
        let health_only = matches!(accepted, Accepted::Health(_));
        let open = |names| Connection {
            front: self.clone(),
            session: visit
                .session
                .get_or_init(|| Session::new(&self.engine, worker, names))
                .clone(),
            health_only,
        };
        let stream = match accepted {
            Accepted::Unix(stream) => {
                return open(Vec::new())
                    .run(UnixStream::from_std(stream)?, greet_by)
                    .await;
            }
            Accepted::Grpc(stream) => TcpStream::from_std(stream)?,
            Accepted::Health(stream) => stream,
        };
        stream.set_nodelay(true)?;
        let Some(tls) = self.tls.load_full().filter(|_| !health_only) else {
            return open(Vec::new()).run(stream, greet_by).await;
        };
        // Boxed, so that plain connections do not carry room for TLS.
        Box::pin(async {
            let handshake = timeout_at(greet_by, TlsAcceptor::from(tls).accept(stream));
            let Some(stream) = self.engine.stopping.run_until_cancelled(handshake).await else {
                return Ok(());
            };
            let stream = stream??;
            open(tls::certificate_names(stream.get_ref().1))
                .run(stream, greet_by)
                .await
        })
        .await
    }

    fn settings(&self) -> &Connections {
        &self.engine.config.settings.connections
    }
}

impl Connection {
    async fn run(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        greet_by: Instant,
    ) -> io::Result<()> {
        let this = Arc::new(self);
        let (settings, session) = (this.front.settings(), &this.session);

        // hyper would wait for ever for the greeting, and does not say when it has come.
        let received = Arc::new(AtomicUsize::new(0));
        let counter = received.clone();
        let stream = InspectReader::new(TakingTurns::new(stream, session.clone()), move |bytes| {
            _ = counter.fetch_add(bytes.len(), Relaxed)
        });
        let greeted = || received.load(Relaxed) >= GREETING_BYTES;

        let answer = |request| {
            let (this, arrived) = (this.clone(), Instant::now());
            async move {
                let (router, session) = (&this.front.router, &this.session);
                Ok::<_, Infallible>(match this.health_only {
                    true => Box::pin(router.standard.serve_health(session, request)).await,
                    false => router.serve(session, request, arrived).await,
                })
            }
        };
        let mut http = pin!(
            http2_settings(settings).serve_connection(TokioIo::new(stream), service_fn(answer))
        );

        let mut stalled = pin!(async {
            select! {
                true = async { sleep_until(greet_by).await; !greeted() } => "the peer did not finish its handshake",
                () = stall(&session.transfers, settings.stall_timeout) => "the peer stopped sending or reading",
            }
        });
        let mut closing = pin!(this.time_to_close());
        let mut open = true;
        loop {
            select! {
                biased;
                ended = &mut http => return ended.map_err(io::Error::other),
                cause = &mut stalled => return Err(io::Error::new(io::ErrorKind::TimedOut, cause)),
                () = &mut closing, if open => {
                    // Shutdown waits for no handshake. A connection that is only old may yet bring a call.
                    if !greeted() && this.front.engine.stopping.is_cancelled() {
                        return Ok(());
                    }
                    open = false;
                    session.closing.cancel();
                    http.as_mut().graceful_shutdown();
                }
            }
        }
    }

    /// The health port stays up through shutdown, to say NOT_SERVING while calls finish.
    async fn time_to_close(&self) {
        if self.health_only {
            return pending().await;
        }
        let age = self
            .front
            .settings()
            .max_connection_age
            .map_or(Duration::MAX, |age| {
                age.mul_f64(rand::random_range(0.9..1.1))
            });
        self.session.closing.run_until_cancelled(sleep(age)).await;
    }
}

fn http2_settings(settings: &Connections) -> http2::Builder<TokioExecutor> {
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new())
        .auto_date_header(false)
        .max_concurrent_streams(settings.max_streams as u32)
        // A client that cancels all its calls at once is not attacking.
        .max_pending_accept_reset_streams(settings.max_streams)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW)
        .max_frame_size(LARGEST_FRAME)
        .max_send_buf_size(SEND_BUFFER_PER_STREAM)
        .keep_alive_interval(settings.keepalive_interval)
        .keep_alive_timeout(settings.keepalive_timeout);
    http
}

/// Returns once the peer has kept the server waiting for `limit`, with no progress on any call.
async fn stall(transfers: &Transfers, limit: Duration) {
    const LOOKS: u32 = 4;
    let (mut last, mut unchanged) = (None, 0);
    while unchanged < LOOKS {
        sleep(limit / LOOKS).await;
        let now = transfers.awaited();
        unchanged = if now.is_some() && now == last {
            unchanged + 1
        } else {
            0
        };
        last = now;
    }
}
