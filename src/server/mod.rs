//! Puts the server together, runs it, and shuts it down in order.

mod connection;
mod files;
mod listeners;
mod scrape;
mod strangers;
mod tls;
mod turns;
mod workers;

use std::{future::pending, io, pin::pin, sync::Arc};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{net::TcpListener, runtime::Handle, select, time::timeout};
use tokio_util::task::TaskTracker;

pub use self::listeners::Listeners;
use self::{
    connection::{Accepted, Front},
    files::{Loaded, Watched},
    listeners::{UnixSocket, accept_each},
    strangers::Strangers,
    workers::Workers,
};
use crate::{
    backend::{Backends, Embedded},
    config::{BackendConfig, Config},
    engine::Engine,
    envoy,
    ops::SEQUENCE,
    rpc::Router,
    telemetry::{logs::Throttle, metrics::Metrics, traces::Traces},
};

/// The cap on the health port's connections, and on the metrics port's. They are apart from
/// `max_connections`, so that a full server can still be probed and scraped.
const SIDE_CONNECTIONS: usize = 256;

/// Reads every file that the settings name, and connects to nothing.
pub async fn check(config: &Config) -> Result<()> {
    files::load(config)?;
    if let Some(path) = &config.settings.envoy.envoy_limits {
        envoy::Limits::load_some(path)?;
    }
    Traces::from_env()?;
    Backends::new(config, &SEQUENCE, Arc::default())
        .await
        .map(drop)
}

/// Makes a backend the active one of its group, on every replica that has these settings.
pub async fn switch(config: &Config, backend: &str) -> Result<()> {
    let backends = Backends::new(config, &SEQUENCE, Arc::default()).await?;
    backends.order_switch(backend).await
}

/// Serves until `shutdown` completes, and then until the calls in flight have finished.
pub async fn serve(
    mut config: Config,
    listeners: Listeners,
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    raise_descriptor_limit();
    let watched = Watched::snapshot(&config);
    let loaded = files::load(&config)?;
    let mut shutdown = pin!(shutdown);

    let mut embedded = None;
    if config.backends.is_empty() {
        let started = select! {
            started = Embedded::start(config.settings.redis.data_dir.clone()) => embedded.insert(started?),
            () = &mut shutdown => return Ok(()),
        };
        tracing::info!(data_dir = %started.folder.display(), "started an embedded Redis");
        config.backends.push(BackendConfig::sole(
            started.url().into(),
            &config.settings.redis,
        )?);
    }

    let run = async {
        Server::start(config, loaded)
            .await?
            .run(listeners, watched, shutdown)
            .await
    };
    let outcome = select! {
        outcome = run => outcome,
        () = when_some(embedded.as_mut(), Embedded::supervise) => Ok(()),
    };
    if let Some(embedded) = embedded {
        embedded.stop().await;
    }
    outcome
}

struct Server {
    front: Arc<Front>,
    workers: Arc<Workers>,
    strangers: Strangers,
    refusals: Throttle,
}

impl Server {
    async fn start(
        config: Config,
        Loaded {
            clients,
            tls,
            envoy_limits,
        }: Loaded,
    ) -> Result<Self> {
        let worker_count = config.workers();
        let metrics = Arc::new(Metrics::default());
        let traces = Traces::from_env()?;
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            workers = worker_count,
            tracing = traces.is_some(),
            "starting Tallybox"
        );
        for backend in &config.backends {
            tracing::info!(backend = backend.name, address = %backend.url, "using Redis");
        }

        let backends = Backends::new(&config, &SEQUENCE, metrics.clone()).await?;
        backends.start().await?;
        let router = Router::new().await?;
        let workers = Arc::new(Workers::start(worker_count, &metrics)?);
        let engine = Arc::new(Engine::new(
            config,
            backends,
            clients,
            envoy_limits,
            metrics,
            traces,
        ));
        let delivering = engine.clone();
        workers.on_own_thread("pubsub", async move { delivering.deliver_messages().await })?;
        Ok(Self {
            front: Arc::new(Front {
                engine,
                router,
                tls: tls.into(),
            }),
            workers,
            strangers: Strangers::default(),
            refusals: Throttle::default(),
        })
    }

    async fn run(
        self,
        listeners: Listeners,
        watched: Watched,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let engine = self.front.engine.clone();
        let ready = *engine.backends.serving().borrow();
        self.front.router.standard.set_ready(ready).await;
        listeners.announce()?;
        let Listeners {
            grpc,
            unix,
            health,
            metrics,
        } = listeners;

        let calls = async {
            select! {
                () = shutdown => {}
                () = self.accept_calls(grpc, unix) => {}
                () = self.report_readiness(ready) => {}
            }
            self.drain().await;
        };
        let support = async {
            tokio::join!(
                engine.supervise(),
                watched.keep_loading(&self.front),
                when_some(health, |listener| self.accept_probes(listener)),
                when_some(metrics, |listener| self.accept_scrapes(listener)),
            )
        };
        select! {
            () = calls => {}
            _ = support => {}
        }

        // On another thread, because the gRPC exporter needs this one to do the exporting.
        tokio::task::spawn_blocking(move || engine.traces.iter().for_each(Traces::flush)).await?;
        Ok(())
    }

    async fn accept_calls(&self, grpc: TcpListener, unix: Option<UnixSocket>) {
        tokio::join!(
            accept_each(
                async || grpc.accept().await,
                |stream| self.assign(stream.into_std().map(Accepted::Grpc))
            ),
            when_some(unix, async |unix| {
                accept_each(
                    async || unix.listener.accept().await,
                    |stream| self.assign(stream.into_std().map(Accepted::Unix)),
                )
                .await;
            }),
        );
    }

    fn assign(&self, accepted: io::Result<Accepted>) {
        let engine = &self.front.engine;
        let limit = engine.config.settings.connections.max_connections;
        if self.workers.connections() >= limit && !self.strangers.evict_one() {
            engine.metrics.refused_connections.inc();
            if self.refusals.allows() {
                tracing::warn!(limit, "refusing connections: `max_connections` is reached");
            }
        } else if let Ok(accepted) = accepted {
            let visit = self.strangers.arrive();
            (self.workers).assign(|worker| self.front.clone().serve(accepted, worker, visit));
        }
    }

    async fn accept_probes(&self, listener: TcpListener) {
        accept_few(listener, |stream| {
            self.front
                .clone()
                .serve(Accepted::Health(stream), 0, Arc::default())
        })
        .await;
    }

    async fn accept_scrapes(&self, listener: TcpListener) {
        accept_few(listener, |stream| {
            let (engine, workers) = (self.front.engine.clone(), self.workers.clone());
            let is_serving = *engine.backends.serving().borrow() && !engine.stopping.is_cancelled();
            scrape::serve(stream, is_serving, move || {
                engine.measure();
                engine
                    .metrics
                    .tasks
                    .set((workers.tasks() + Handle::current().metrics().num_alive_tasks()) as i64);
                engine.metrics.render()
            })
        })
        .await;
    }

    async fn report_readiness(&self, mut ready: bool) {
        let mut serving = self.front.engine.backends.serving();
        while serving.wait_for(|serving| *serving != ready).await.is_ok() {
            ready = !ready;
            self.front.router.standard.set_ready(ready).await;
        }
    }

    async fn drain(&self) {
        let engine = &self.front.engine;
        tracing::info!("shutting down");
        self.front.router.standard.set_ready(false).await;
        engine.stopping.cancel();
        if timeout(
            engine.config.settings.serving.drain_timeout,
            self.workers.drained(),
        )
        .await
        .is_err()
        {
            tracing::warn!(
                connections = self.workers.connections(),
                "closing what is still open after `drain_timeout`"
            );
        }
    }
}

/// Serves a side port on this runtime.
async fn accept_few<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(tokio::net::TcpStream) -> F,
) {
    let open = TaskTracker::new();
    let take = |stream| {
        if open.len() < SIDE_CONNECTIONS {
            open.spawn(serve(stream));
        }
    };
    accept_each(async || listener.accept().await, take).await;
}

/// Runs an endless task if there is something to run it on, and otherwise waits for ever.
async fn when_some<T, F: Future<Output = ()>>(subject: Option<T>, task: impl FnOnce(T) -> F) {
    match subject {
        Some(subject) => task(subject).await,
        None => pending().await,
    }
}

/// Shells and service managers often start a process with a soft limit of 1,024.
fn raise_descriptor_limit() {
    // macOS reports no hard limit, but refuses more than this.
    const WITHOUT_HARD_LIMIT: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(WITHOUT_HARD_LIMIT);
    if current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(wanted),
                maximum,
            },
        )
    {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
