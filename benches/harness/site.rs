//! Any server binary, near its Redis or far from it.

use std::{
    path::{self, Path},
    time::Duration,
};

use crate::support::{Deployment, Launch, Proxy, Tallybox};

/// The binary of this source tree.
pub const OWN_BINARY: &str = env!("CARGO_BIN_EXE_tallybox");

/// Starts `binary` with default settings, and metrics on.
pub fn launch(binary: &Path) -> Launch {
    Tallybox::launch()
        .without("--redis-timeout")
        .binary(path::absolute(binary).unwrap())
}

/// Another server on the same Redis, which is a round trip away for as long as the proxy lives.
pub async fn at_distance(near: &Deployment, round_trip: Duration) -> (Deployment, Proxy) {
    let proxy = Proxy::delayed(near.backend.nodes[0].address(), round_trip).await;
    let url = format!("redis://{}", proxy.address());
    let far = near.replica_with(|launch| launch.flag("--redis-url", url));
    (far.await, proxy)
}
