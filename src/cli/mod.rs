//! The `tallybox` command.

mod arguments;
mod health;

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::Result;
use tokio::{
    runtime, select,
    signal::unix::{SignalKind, signal},
};

pub use self::arguments::command;
use self::arguments::{Action, Invocation};
use crate::{
    server::{self, Listeners},
    telemetry::logs,
};

/// Does what the process's arguments ask.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if tracing::dispatcher::has_been_set() => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let mut invocation = Invocation::parse(env::args_os().collect())?;
    #[expect(deprecated, reason = "ring builds with no more than a C compiler")]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    // On the main thread, because the embedded Redis lives only as long as the thread that starts it.
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        match invocation.action.take() {
            Some(Action::Health { service }) => health::probe(&invocation.settings, service).await,
            Some(Action::Check) => {
                let config = invocation.into_config()?;
                logs::init(&config.settings.serving);
                server::check(&config).await?;
                println!("The settings are valid.");
                Ok(())
            }
            Some(Action::Switch { backend }) => {
                server::switch(&invocation.into_config()?, &backend).await?;
                println!("Replicas that can reach `{backend}` will now use it.");
                Ok(())
            }
            None => {
                let config = invocation.into_config()?;
                logs::init(&config.settings.serving);
                let (shutdown, listeners) =
                    (stop_signal()?, Listeners::bind(&config.settings.serving)?);
                server::serve(config, listeners, shutdown).await
            }
        }
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    // Without a terminal, SIGHUP asks for a reload, and files reload by themselves. Listening for it
    // just once is enough to keep it from ending the process.
    if !io::stderr().is_terminal() {
        drop(signal(SignalKind::hangup())?);
    }
    Ok(async move {
        select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
