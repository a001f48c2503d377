//! The Rust client, against the real server.

mod cache;
mod calls;
mod connecting;
mod limits;
mod loading;
mod locks;
mod read_through;
mod retries;
mod sharing;
mod tracing;

use tallybox::client::{Builder, Client};

use crate::support::{Deployment, PATIENCE};

/// Whether calls share a stream. A promise that does not depend on it is tested both ways.
const PIPELINING: [bool; 2] = [true, false];

/// Settings for the deployment's namespace, at an address that leads to its server.
fn builder_at(address: impl ToString, deployment: &Deployment) -> Builder {
    let builder = Client::builder(address.to_string());
    builder.namespace(&deployment.namespace).timeout(PATIENCE)
}

fn builder(deployment: &Deployment) -> Builder {
    builder_at(deployment.server.address(), deployment)
}

async fn connect(deployment: &Deployment) -> Client {
    builder(deployment).connect().await.unwrap()
}

/// Plays a scenario with pipelining and without, each time in an empty namespace.
async fn both_ways(scenario: impl AsyncFn(Client)) {
    let deployment = Deployment::standalone().await;
    for pipelining in PIPELINING {
        let builder = builder(&deployment.neighbour()).pipelining(pipelining);
        scenario(builder.connect().await.unwrap()).await;
    }
}
