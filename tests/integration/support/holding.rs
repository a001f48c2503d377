//! Keeping a call in flight for as long as a test needs.

use super::{Backend, Deployment, Launch, eventually};

impl Deployment {
    /// A deployment whose Redis answers reads and pings, but holds every write until released.
    pub async fn holding_writes(launch: Launch) -> Self {
        let launch = launch.flag("--redis-timeout", "1h");
        let deployment = Self::start(Backend::standalone(&[]).await, launch).await;
        deployment.hold_writes().await;
        deployment
    }

    pub async fn hold_writes(&self) {
        let pause = ("CLIENT", "PAUSE", 3_600_000, "WRITE");
        self.backend.nodes[0].run::<()>(pause).await;
    }

    pub async fn wait_for_held_write(&self) {
        let blocked = async || self.backend.nodes[0].info("blocked_clients").await;
        eventually("Redis holds a write", async || {
            blocked().await.is_some_and(|count| count != "0")
        })
        .await;
    }

    pub async fn release_writes(&self) {
        self.backend.nodes[0].run::<()>(("CLIENT", "UNPAUSE")).await;
    }
}
