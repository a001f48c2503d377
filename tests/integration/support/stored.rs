//! What Redis holds, asked without going through Tallybox.

use std::time::Duration;

use super::{Deployment, PATIENCE, eventually, millis};

impl Deployment {
    pub async fn text_at(&self, key: &str) -> Option<String> {
        self.redis("GET", key, &[]).await
    }

    pub async fn holds(&self, key: &str) -> bool {
        self.redis("EXISTS", key, &[]).await
    }

    /// The TTL of a key that must exist.
    pub async fn ttl_at(&self, key: &str) -> Option<Duration> {
        let left: i64 = self.redis("PTTL", key, &[]).await;
        assert_ne!(left, -2, "{key} is missing");
        left.try_into().ok().map(millis)
    }

    /// Asserts that the key was given `ttl` during this test.
    pub async fn assert_ttl(&self, key: &str, ttl: Duration) {
        let left = self.ttl_at(key).await;
        assert_about(left.unwrap_or_else(|| panic!("{key} has no TTL")), ttl);
    }

    pub async fn wait_until_gone(&self, key: &str) {
        eventually("the key expires", async || !self.holds(key).await).await;
    }

    /// The keys that Tallybox keeps for itself in this namespace.
    pub async fn helper_keys(&self) -> Vec<Vec<u8>> {
        let mut keys = self.stored_keys().await;
        keys.retain(|key| key.contains(&0xFF));
        keys
    }

    /// Waits until a gauge of this replica reads `value`.
    pub async fn wait_for_gauge(&self, name: &str, value: usize) {
        eventually(name, async || {
            self.server.metric(name, &[]).await == value as f64
        })
        .await;
    }
}

/// Asserts that `left` is what remains of `full`, which began during this test.
#[track_caller]
pub fn assert_about(left: Duration, full: Duration) {
    assert!(
        left <= full && left + 2 * PATIENCE > full,
        "{left:?} is not about {full:?}"
    );
}
