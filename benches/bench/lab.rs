//! Runs trials. Each measurement gets a new server, so that none inherits memory from another.

use std::{collections::HashMap, fmt, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};

use crate::{
    load::{
        Shape, clients,
        grpc::Wire,
        plain::{self, Protocol},
        redis_benchmark::{self, RedisBenchmark},
    },
    options::{Options, Peer},
    sample::{Meter, Sample},
    servers::{
        Baseline, Pid, Process, Redis, Setup, TOKEN, Tallybox, installed, start_webdis,
        wait_until_listening,
    },
    store::Store,
    work::Workload,
};

#[derive(Clone, Copy)]
pub enum Server<'a> {
    Tallybox(Setup),
    TallyboxOnCluster,
    Baseline(Baseline),
    Webdis,
    Redis,
    Peer(&'a Peer),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Unary,
    /// With this many operations in a message.
    Batch(usize),
    Pipeline(usize),
    Transaction(usize),
    Envoy,
    RustClient,
    /// With its pipelining off.
    UnaryRustClient,
    GeneratedClient,
    Http,
    Resp,
    RedisBenchmark,
}

/// One thing to measure. Trials that display alike are measured once.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub workload: Workload,
    pub server: Server<'a>,
    pub route: Route,
    pub shape: Shape,
    /// Takes half the time, being one of very many.
    pub is_brief: bool,
}

impl<'a> Trial<'a> {
    /// Unary calls to a plain Tallybox, in the default shape.
    pub fn of(workload: Workload) -> Self {
        Self {
            workload,
            server: Server::Tallybox(Setup::Plain),
            route: Route::Unary,
            shape: Shape::DEFAULT,
            is_brief: false,
        }
    }

    pub fn on(self, server: Server<'a>) -> Self {
        Self { server, ..self }
    }

    pub fn by(self, route: Route) -> Self {
        Self { route, ..self }
    }

    pub fn shaped(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    pub fn brief(mut self) -> Self {
        self.is_brief = true;
        self
    }

    /// The program that it needs and this machine lacks.
    pub fn missing_program(&self) -> Option<&'static str> {
        match self.route {
            Route::Http if installed(&["webdis"]).is_none() => Some("webdis"),
            Route::RedisBenchmark if redis_benchmark::program().is_none() => {
                Some("redis-benchmark")
            }
            _ => None,
        }
    }
}

/// The median sample of each trial, in the order of measuring.
pub struct Results(pub Vec<(String, Sample)>);

impl Results {
    pub fn of(&self, trial: &Trial) -> Sample {
        let name = trial.to_string();
        let found = self.0.iter().find(|(measured, _)| *measured == name);
        found.expect("the trial was measured").1
    }
}

pub struct Lab<'a> {
    options: &'a Options,
    standalone: Store,
    cluster: Option<Store>,
}

impl<'a> Lab<'a> {
    pub async fn open(options: &'a Options, redis_port: Option<u16>) -> Result<Self> {
        Ok(Self {
            options,
            standalone: Store::open(options, Redis::standalone(redis_port).await?).await?,
            cluster: None,
        })
    }

    /// Runs all trials once in each round, so that a slow spell of the machine hits them alike.
    pub async fn measure(&mut self, trials: &[Trial<'_>], rounds: usize) -> Result<Results> {
        let mut samples = HashMap::<_, Vec<_>>::new();
        let mut distinct = trials.to_vec();
        distinct.retain(|trial| samples.insert(trial.to_string(), Vec::new()).is_none());
        for round in 1..=rounds {
            for trial in &distinct {
                let name = trial.to_string();
                eprintln!("round {round} of {rounds}: {name}");
                let sample = self.run(trial).await.context(name.clone())?;
                samples.entry(name).or_default().push(sample);
            }
        }
        let names = distinct.iter().map(Trial::to_string);
        let medians = names.map(|name| (name.clone(), Sample::median(&samples[&name])));
        Ok(Results(medians.collect()))
    }

    /// Checks the final counts.
    pub async fn close(self) -> Result<()> {
        for store in self.cluster.iter().chain([&self.standalone]) {
            store.audit().await?;
        }
        Ok(())
    }

    async fn run(&mut self, trial: &Trial<'_>) -> Result<Sample> {
        let options = self.options;
        let store = match (trial.server, &mut self.cluster) {
            (Server::TallyboxOnCluster, Some(cluster)) => cluster,
            (Server::TallyboxOnCluster, none) => {
                none.insert(Store::open(options, Redis::cluster().await?).await?)
            }
            _ => &mut self.standalone,
        };
        store.fill(trial.workload).await?;

        let server = Running::start(trial.server, options, &store.redis).await?;
        let (address, pid) = server.location();
        let meter = Meter::new(pid, store.redis.pids())?;
        let duration = options.duration / if trial.is_brief { 2 } else { 1 };
        let (sample, operations) = send(trial, address, &meter, duration).await?;
        match server {
            Running::Tallybox(tallybox) => tallybox.finish().await?,
            Running::Other(_) => {}
            // A peer keeps its counts in a form of its own.
            Running::Already(..) => return Ok(sample),
        }
        store.record(trial.workload, operations);
        Ok(sample)
    }
}

enum Running {
    Tallybox(Tallybox),
    Other(Process),
    Already(SocketAddr, Option<Pid>),
}

impl Running {
    async fn start(server: Server<'_>, options: &Options, redis: &Redis) -> Result<Self> {
        let tallybox = |setup| Tallybox::start(options, redis, setup);
        Ok(match server {
            Server::Tallybox(setup) => Self::Tallybox(tallybox(setup).await?),
            Server::TallyboxOnCluster => Self::Tallybox(tallybox(Setup::Plain).await?),
            Server::Baseline(baseline) => Self::Other(baseline.start(redis).await?),
            Server::Webdis => Self::Other(start_webdis(redis).await?),
            Server::Redis => Self::Already(redis.address(), None),
            Server::Peer(peer) => {
                wait_until_listening(peer.address).await?;
                Self::Already(peer.address, peer.pid.map(Pid))
            }
        })
    }

    fn location(&self) -> (SocketAddr, Option<Pid>) {
        match self {
            Self::Tallybox(Tallybox { process, .. }) | Self::Other(process) => {
                (process.address, Some(process.pid()))
            }
            Self::Already(address, pid) => (*address, *pid),
        }
    }
}

async fn send(
    trial: &Trial<'_>,
    address: SocketAddr,
    meter: &Meter,
    time: Duration,
) -> Result<(Sample, usize)> {
    let (work, shape) = (trial.workload, trial.shape);
    let token = matches!(trial.server, Server::Tallybox(Setup::Tokens)).then_some(TOKEN);
    let wire = async || Wire::open(&[address], token, shape).await;
    let gets = |protocol| plain::gets(address, protocol, work, shape);
    match trial.route {
        Route::Unary => meter.run(wire().await?.unary(work), time).await,
        Route::Batch(n) => meter.run(wire().await?.batch(work, n), time).await,
        Route::Pipeline(n) => meter.run(wire().await?.pipeline(work, n)?, time).await,
        Route::Transaction(n) => meter.run(wire().await?.transaction(work, n), time).await,
        Route::Envoy => meter.run(wire().await?.envoy(work), time).await,
        Route::Http => meter.run(gets(Protocol::Http).await?, time).await,
        Route::Resp => meter.run(gets(Protocol::Resp).await?, time).await,
        Route::RustClient | Route::UnaryRustClient => {
            let pipelining = trial.route == Route::RustClient;
            let load = clients::rust(address, work, shape, pipelining).await?;
            meter.run(load, time).await
        }
        Route::GeneratedClient => {
            let load = clients::generated(address, work, shape).await?;
            meter.run(load, time).await
        }
        Route::RedisBenchmark => {
            let load = RedisBenchmark::new(address, work, shape);
            meter.run(load, time).await
        }
    }
}

impl fmt::Display for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Tallybox(Setup::Plain | Setup::EnvoyLimits) => "Tallybox",
            Self::Tallybox(Setup::Tokens) => "Tallybox with tokens",
            Self::Tallybox(Setup::TwoWorkers) => "Tallybox with two workers",
            Self::Tallybox(Setup::Tracing { percent }) => {
                return write!(f, "Tallybox tracing {percent}%");
            }
            Self::TallyboxOnCluster => "Tallybox on a cluster",
            Self::Baseline(Baseline::Textbook) => "textbook baseline",
            Self::Baseline(Baseline::Empty) => "empty tonic handler",
            Self::Webdis => "Webdis",
            Self::Redis => "Redis",
            Self::Peer(peer) => &peer.name,
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Batch(size) => return write!(f, "Batch of {size}"),
            Self::Pipeline(size) => return write!(f, "Pipeline of {size}"),
            Self::Transaction(size) => return write!(f, "Transaction of {size}"),
            Self::Unary | Self::Envoy => "unary",
            Self::RustClient => "Rust client",
            Self::UnaryRustClient => "Rust client on unary calls",
            Self::GeneratedClient => "generated client",
            Self::Http => "HTTP",
            Self::Resp => "direct",
            Self::RedisBenchmark => "redis-benchmark",
        })
    }
}

impl fmt::Display for Trial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}, {}", self.server, self.workload, self.route)?;
        match self.shape {
            Shape::DEFAULT => Ok(()),
            Shape {
                rate: Some(rate), ..
            } => write!(f, ", open loop at {rate}/s"),
            shape => write!(f, ", {}×{}", shape.connections, shape.streams),
        }
    }
}
