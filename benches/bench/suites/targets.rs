//! The targets. Each is a ratio within one run, so that it carries over to other machines.

use std::{fs, iter};

use anyhow::Result;

use crate::{
    chart::{self, Bar},
    lab::{Lab, Results, Route, Server, Trial},
    load::Shape,
    options::Options,
    report::{
        self, Target,
        Target::{AtLeast, AtMost},
        number,
    },
    sample::Figure::{self, IdleMemory, P50, P99, PeakMemory, Rate, ServerCpu},
    servers::{Baseline, Setup},
    work::{KIB, MIB, catalog::*},
};

const TEXTBOOK: Server = Server::Baseline(Baseline::Textbook);
const EMPTY: Server = Server::Baseline(Baseline::Empty);
const OPEN_LOOP: &str = "Get, open loop at half the baseline's peak";

struct Row<'a> {
    /// What `--filter` looks at.
    name: String,
    trial: Trial<'a>,
    figure: Figure,
    /// The figure is divided by the sum of theirs. With none, it is judged as it is.
    against: Vec<Trial<'a>>,
    target: Target,
}

fn row<'a>(
    name: impl Into<String>,
    trial: Trial<'a>,
    figure: Figure,
    target: Target,
    against: &[Trial<'a>],
) -> Row<'a> {
    Row {
        name: name.into(),
        trial,
        figure,
        against: against.to_vec(),
        target,
    }
}

pub async fn run(options: &Options) -> Result<()> {
    let mut lab = Lab::open(options, options.redis_port).await?;
    let get = Trial::of(GET.small(options.keys));
    let mut rows = unary(options, get);
    rows.extend(rate_limits(options));
    rows.extend(bulk(options, get));
    if options.selects(OPEN_LOOP) {
        rows.push(open_loop(&mut lab, options, get).await?);
    }
    rows.extend(costs(options, get));
    rows.retain(|row| options.selects(&row.name) && row.can_run());

    let trials: Vec<_> = rows.iter().flat_map(Row::trials).collect();
    let results = lab.measure(&trials, options.rounds()).await?;
    lab.close().await?;

    let columns = [
        "Work",
        "Figure",
        "Tallybox",
        "Against",
        "Its figure",
        "Result",
        "Target",
        "",
    ];
    report::table(
        "Targets",
        &columns,
        rows.iter().map(|row| row.cells(&results)),
    );
    if options.peers.is_empty() {
        println!("\nNo other server of Envoy's protocol was compared: see `--peer`.");
    }
    report::samples("The measurements behind the targets", &results.0);
    if let Some(path) = &options.chart {
        fs::write(path, chart::draw(&headlines(options, &trials, &results)))?;
    }
    Ok(())
}

#[rustfmt::skip]
fn unary<'a>(options: &Options, get: Trial<'a>) -> Vec<Row<'a>> {
    let [set, incr, window] = [&SET, &INCR, &INCR_FIXED_WINDOW].map(|work| Trial::of(work.small(options.keys)));
    let webdis = get.on(Server::Webdis).by(Route::Http).shaped(Shape::new(256, 1));
    let alone = get.shaped(Shape::new(1, 1));
    let both_hops = [alone.on(EMPTY), alone.on(Server::Redis).by(Route::Resp)];
    vec![
        row("Unary Get", get, Rate, AtLeast(2.0), &[webdis]),
        row("Unary Get", get, Rate, AtLeast(5.0), &[get.on(TEXTBOOK)]),
        row("Unary Get", get, ServerCpu, AtMost(1.5), &[get.on(EMPTY)]),
        row("Unary Set", set, Rate, AtLeast(5.0), &[set.on(TEXTBOOK)]),
        row("Unary Incr", incr, Rate, AtLeast(5.0), &[incr.on(TEXTBOOK)]),
        row("Unary IncrFixedWindow", window, Rate, AtLeast(4.5), &[window.on(TEXTBOOK)]),
        row("Get, one call in flight", alone, P50, AtMost(1.25), &both_hops),
        row("Memory, idle", get, IdleMemory, AtMost(20.0), &[]),
        row("Memory, 256 Gets in flight", get, PeakMemory, AtMost(64.0), &[]),
        row("Memory, 256 IncrFixedWindows in flight", window, PeakMemory, AtMost(64.0), &[]),
    ]
}

fn rate_limits(options: &Options) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for (keys, spread) in [(options.keys, "many keys"), (1, "hot key")] {
        let native = Trial::of(RATE_LIMIT.small(keys));
        let envoy = Trial::of(SHOULD_RATE_LIMIT.small(keys))
            .on(Server::Tallybox(Setup::EnvoyLimits))
            .by(Route::Envoy);
        let name = |trial: Trial| format!("{}, {spread}", trial.workload.work.name);
        rows.push(row(name(envoy), envoy, PeakMemory, AtMost(64.0), &[]));
        for peer in &options.peers {
            let theirs = [envoy.on(Server::Peer(peer))];
            if peer.name.to_lowercase().contains("memory") {
                rows.push(row(name(envoy), envoy, Rate, AtLeast(1.0), &theirs));
            } else {
                rows.extend(
                    [envoy, native].map(|it| row(name(it), it, Rate, AtLeast(4.0), &theirs)),
                );
            }
        }
    }
    rows
}

/// Many operations to a message, and large values.
fn bulk<'a>(options: &Options, get: Trial<'a>) -> Vec<Row<'a>> {
    let half_of_redis = |name: String, trial: Trial<'a>| {
        let redis = trial.on(Server::Redis).by(Route::RedisBenchmark);
        row(name, trial, Rate, AtLeast(0.5), &[redis])
    };
    let mut rows = Vec::new();
    for route in [Route::Pipeline(100), Route::Batch(100)] {
        let name = |work| format!("{work} through {route}");
        let set = Trial::of(SET.small(options.keys));
        rows.push(row(name("Get"), get.by(route), Rate, AtLeast(5.0), &[get]));
        rows.push(half_of_redis(name("Get"), get.by(route)));
        rows.push(half_of_redis(name("Set"), set.by(route)));
    }
    let tasks = get.shaped(Shape::new(1, 256));
    let (client, unary) = (
        tasks.by(Route::RustClient),
        tasks.by(Route::UnaryRustClient),
    );
    rows.push(row(
        "Rust client, 256 tasks",
        client,
        Rate,
        AtLeast(4.0),
        &[unary],
    ));
    // 256 calls of 1 MiB would be past `max_bytes_in_flight`.
    for (size, shape) in [(64 * KIB, Shape::DEFAULT), (MIB, Shape::new(4, 8))] {
        for workload in [&GET, &SET].map(|work| work.sized(size, options.keys)) {
            let trial = Trial::of(workload).shaped(shape);
            rows.push(half_of_redis(workload.to_string(), trial));
        }
    }
    rows
}

async fn open_loop<'a>(lab: &mut Lab<'_>, options: &Options, get: Trial<'a>) -> Result<Row<'a>> {
    let textbook = get.on(TEXTBOOK);
    let peak = lab
        .measure(&[textbook], options.rounds())
        .await?
        .of(&textbook)[Rate];
    let paced = get.shaped(Shape {
        rate: Some((peak / 2.0).ceil() as u32),
        ..Shape::DEFAULT
    });
    Ok(row(
        OPEN_LOOP,
        paced,
        P99,
        AtMost(1.0),
        &[paced.on(TEXTBOOK)],
    ))
}

/// What a feature, or another RPC, costs next to a plain Get.
#[rustfmt::skip]
fn costs<'a>(options: &Options, get: Trial<'a>) -> Vec<Row<'a>> {
    let with = |setup| get.on(Server::Tallybox(setup));
    let mut rows = vec![
        row("Get on a cluster", get.on(Server::TallyboxOnCluster), ServerCpu, AtMost(1.3), &[get]),
        row("Get with tokens", with(Setup::Tokens), Rate, AtLeast(0.95), &[get]),
        row("Get, tracing 1%", with(Setup::Tracing { percent: 1 }), Rate, AtLeast(0.9), &[get]),
        row("Get, tracing 100%", with(Setup::Tracing { percent: 100 }), Rate, AtLeast(0.5), &[get]),
    ];
    for work in OPERATIONS.iter().filter(|work| work.name != GET.name) {
        let trial = Trial::of(work.small(options.keys)).brief();
        rows.push(row(format!("CPU of {}", work.name), trial, ServerCpu, AtMost(1.5), &[get]));
    }
    rows
}

impl<'a> Row<'a> {
    fn trials(&self) -> impl Iterator<Item = Trial<'a>> {
        iter::once(self.trial).chain(self.against.iter().copied())
    }

    fn can_run(&self) -> bool {
        let missing = self.trials().find_map(|trial| trial.missing_program());
        if let Some(program) = missing {
            println!("\nLeft out, for lack of {program}: {}.", self.name);
        }
        missing.is_none()
    }

    fn cells(&self, results: &Results) -> Vec<String> {
        let figure = |trial| results.of(trial)[self.figure];
        let ours = figure(&self.trial);
        let theirs = self.against.iter().map(figure).reduce(|a, b| a + b);
        let against: Vec<_> = self.against.iter().map(describe).collect();
        let mut cells = vec![
            self.name.clone(),
            self.figure.name().to_owned(),
            number(ours),
            against.join(" + "),
            theirs.map(number).unwrap_or_default(),
        ];
        cells.extend(self.target.judge(ours / theirs.unwrap_or(1.0)));
        cells
    }
}

fn describe(other: &Trial) -> String {
    match (other.server, other.route) {
        (_, Route::RedisBenchmark) => {
            let shape = other.shape;
            format!(
                "`redis-benchmark -c {} -P {}`",
                shape.connections, shape.streams
            )
        }
        (Server::Tallybox(_), route) => format!("plain {}, {route}", other.workload),
        (server, _) => server.to_string(),
    }
}

/// For each of the best-known calls, Tallybox and every rival that was measured on it.
fn headlines(options: &Options, trials: &[Trial], results: &Results) -> Vec<Vec<Bar>> {
    let works = [&GET, &SET, &INCR, &INCR_FIXED_WINDOW, &SHOULD_RATE_LIMIT];
    let bars = works.map(|work| {
        let prefix = work.small(options.keys).prefix();
        let mut bars: Vec<_> = trials
            .iter()
            .filter(|trial| trial.workload.prefix() == prefix && is_headline(trial))
            .map(|trial| Bar {
                label: format!("{}: {}", work.name, trial.server),
                rate: results.of(trial)[Rate],
                is_tallybox: matches!(trial.server, Server::Tallybox(_)),
            })
            .collect();
        bars.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        bars.dedup_by(|a, b| a.label == b.label);
        bars
    });
    bars.into_iter().filter(|bars| bars.len() > 1).collect()
}

fn is_headline(trial: &Trial) -> bool {
    match trial.server {
        Server::Webdis | Server::Peer(_) | Server::Tallybox(Setup::EnvoyLimits) => true,
        Server::Tallybox(Setup::Plain) | Server::Baseline(Baseline::Textbook) => {
            trial.route == Route::Unary && trial.shape == Shape::DEFAULT
        }
        _ => false,
    }
}
