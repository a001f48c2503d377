//! `make stress`: abuses a server that has default settings and a distant Redis, while a
//! well-behaved caller must go on being served and memory must stay under a cap. It needs Linux.

mod bystander;
// The benchmark uses the rest of it.
#[allow(dead_code)]
#[path = "../harness/mod.rs"]
mod harness;
mod scenarios;
mod soak;
// The integration tests use the rest of it.
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../tests/integration/support/mod.rs"]
mod support;

use std::{path::PathBuf, time::Duration};

use clap::{Parser, ValueEnum};
use humantime::parse_duration;

use self::{
    bystander::Bystander,
    harness::{
        site::{OWN_BINARY, at_distance, launch},
        usage::{OVERLOAD_MIB, Usage, raise_descriptor_limit},
    },
    support::{Backend, Deployment, millis, secs},
};

/// No scenario takes longer, the lengths that the options give aside.
const TIME_LIMIT: Duration = secs(300);

#[derive(Parser)]
#[command(bin_name = "make stress ARGS=")]
struct Options {
    /// What to run; everything unless given
    scenarios: Vec<Scenario>,
    /// The server to abuse; this source tree's unless given
    #[arg(long, value_name = "FILE", default_value = OWN_BINARY, hide_default_value = true)]
    binary: PathBuf,
    /// How far away Redis is. Each scenario runs at each distance, and the soak at the first
    #[arg(long, value_name = "TIMES", default_value = "1ms,5ms", value_delimiter = ',', value_parser = parse_duration)]
    round_trips: Vec<Duration>,
    /// How long a flood of calls, or a pause of Redis, lasts
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    time: Duration,
    /// How long the soak lasts
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    soak: Duration,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    IdleConnections,
    CallsInFlight,
    MixedTraffic,
    Overload,
    OverloadWithDeadlines,
    RedisPaused,
    RedisPausedWithDeadlines,
    UnreadReplies,
    IdleStreams,
    Soak,
}

impl Scenario {
    /// In MiB. Connections and streams that stay open take memory beyond the cap on bytes.
    fn memory_cap(self) -> f64 {
        match self {
            Self::IdleConnections | Self::CallsInFlight => 1024.0,
            _ => OVERLOAD_MIB,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    raise_descriptor_limit();
    let chosen = match &options.scenarios[..] {
        [] => Scenario::value_variants(),
        named => named,
    };
    for &scenario in chosen {
        let about = scenario.to_possible_value().unwrap();
        let distances = match scenario {
            Scenario::Soak => &options.round_trips[..1],
            _ => &options.round_trips,
        };
        for &round_trip in distances {
            println!("{}, with Redis {round_trip:?} away", about.get_name());
            run(scenario, round_trip, &options).await;
        }
    }
}

async fn run(scenario: Scenario, round_trip: Duration, options: &Options) {
    let near = Deployment::start(Backend::standalone(&[]).await, launch(&options.binary)).await;
    let (deployment, _proxy) = &at_distance(&near, round_trip).await;
    drop(near);
    let (bystander, time) = (Bystander::start(deployment), options.time);
    let abuse = async {
        use scenarios::*;
        match scenario {
            Scenario::IdleConnections => idle_connections(deployment).await,
            Scenario::CallsInFlight => calls_in_flight(deployment).await,
            Scenario::MixedTraffic => steady_mix(deployment, time).await,
            Scenario::Overload => overload(deployment, time, None).await,
            Scenario::OverloadWithDeadlines => overload(deployment, time, DEADLINE).await,
            Scenario::RedisPaused => redis_paused(deployment, &bystander, time, None).await,
            Scenario::RedisPausedWithDeadlines => {
                redis_paused(deployment, &bystander, time, DEADLINE).await;
            }
            Scenario::UnreadReplies => unread_replies(deployment).await,
            Scenario::IdleStreams => idle_streams(deployment).await,
            Scenario::Soak => soak::run(deployment, options.soak).await,
        }
        for gauge in ["tallybox_calls_in_flight", "tallybox_bytes_in_flight"] {
            deployment.wait_for_gauge(gauge, 0).await;
        }
    };
    let (usage, cap) = (Usage::of_server(&deployment.server), scenario.memory_cap());
    let passes_the_cap = async {
        while usage.peak_mib() < cap {
            tokio::time::sleep(millis(50)).await;
        }
    };
    let time_limit = TIME_LIMIT + time + options.soak;
    tokio::select! {
        () = abuse => {}
        () = passes_the_cap => panic!("the server passed its memory cap of {cap} MiB"),
        () = tokio::time::sleep(time_limit) => panic!("the scenario ran out of time"),
    }

    let peak = usage.peak_mib();
    println!("  peak memory: {peak:.0} MiB");
    bystander.finish();
    assert!(peak < cap, "the server passed its memory cap of {cap} MiB");
    assert!(deployment.server.stop().await.success());
}
