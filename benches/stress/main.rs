//! `make stress`: abuses the release binary, with default settings, while a well-behaved caller
//! must go on being served and memory must stay under a cap. It reads `/proc`, so it needs Linux.

mod bystander;
mod load;
mod memory;
mod scenarios;
mod soak;
// The integration tests use the rest of it.
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../tests/integration/support/mod.rs"]
mod support;

use std::time::Duration;

use clap::{Parser, ValueEnum};
use rustix::process::{Resource, getrlimit, setrlimit};

use self::{
    bystander::Bystander,
    support::{Backend, Deployment, Tallybox, secs},
};

/// No scenario takes longer, the soak's own length aside.
const TIME_LIMIT: Duration = secs(300);

#[derive(Parser)]
#[command(bin_name = "make stress ARGS=")]
struct Options {
    /// What to run; everything unless given
    scenarios: Vec<Scenario>,
    /// How long the soak lasts
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    soak: Duration,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    IdleConnections,
    CallsInFlight,
    Overload,
    RedisPaused,
    UnreadReplies,
    IdleStreams,
    Soak,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();

    let chosen = match &options.scenarios[..] {
        [] => Scenario::value_variants(),
        named => named,
    };
    for &scenario in chosen {
        println!("{}", scenario.to_possible_value().unwrap().get_name());
        run(scenario, options.soak).await;
    }
}

async fn run(scenario: Scenario, soak: Duration) {
    let defaults = Tallybox::launch().without("--redis-timeout");
    let deployment = Deployment::start(Backend::standalone(&[]).await, defaults).await;
    let bystander = Bystander::start(&deployment);
    let abuse = async {
        match scenario {
            Scenario::IdleConnections => scenarios::idle_connections(&deployment).await,
            Scenario::CallsInFlight => scenarios::calls_in_flight(&deployment).await,
            Scenario::Overload => scenarios::overload(&deployment).await,
            Scenario::RedisPaused => scenarios::redis_paused(&deployment, &bystander).await,
            Scenario::UnreadReplies => scenarios::unread_replies(&deployment).await,
            Scenario::IdleStreams => scenarios::idle_streams(&deployment).await,
            Scenario::Soak => soak::run(&deployment, soak).await,
        }
        deployment
            .wait_for_gauge("tallybox_calls_in_flight", 0)
            .await;
        deployment
            .wait_for_gauge("tallybox_bytes_in_flight", 0)
            .await;
    };
    tokio::select! {
        () = abuse => {}
        () = memory::passes_the_cap(&deployment.server) => panic!("the server passed its memory cap"),
        () = tokio::time::sleep(TIME_LIMIT + soak) => panic!("the scenario ran out of time"),
    }

    let peak = memory::peak(&deployment.server);
    println!("  peak memory: {peak} MiB");
    bystander.finish();
    assert!(peak < memory::CAP, "the server passed its memory cap");
    assert!(deployment.server.stop().await.success());
}
