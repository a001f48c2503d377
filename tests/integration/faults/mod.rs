//! Concurrent increments through two Tallybox processes while a fault strikes, and a check of
//! the history that they leave.
//!
//! `TALLYBOX_FAULT_SEED` seeds the callers and the timing, and `TALLYBOX_FAULT_STRIKES` says how
//! often each fault strikes. `make faults` runs a long round, and shows the times that it measured.

/// A test for each fault, which calls the `survive` of the module that it is in.
macro_rules! faults {
    ($($test:ident: $fault:ident,)*) => {$(
        #[tokio::test]
        async fn $test() {
            survive(Fault::$fault).await;
        }
    )*};
}

mod history;
mod load;
mod locks;
mod stage;
mod staleness;
mod timings;

use std::env;

use rand::{Rng, SeedableRng, rngs::StdRng};

use self::{load::Load, stage::Stage, timings::Timings};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LostReply,
    SilentConnection,
    PausedRedis,
    /// With an append-only file that is synced before each reply.
    Restart,
    ScriptFlush,
    Reshard,
    ClusterFailover,
    /// On an operator's order, with the old primary alive.
    SentinelFailover,
    SentinelPrimaryKilled,
    KilledTallybox,
}

impl Fault {
    /// Redis replicates after it replies, so a promoted replica may lack acknowledged writes,
    /// and their request ids. Counts can then be lost and handed out again, but never added.
    fn can_lose_writes(self) -> bool {
        matches!(
            self,
            Self::ClusterFailover | Self::SentinelFailover | Self::SentinelPrimaryKilled
        )
    }

    /// Whether every call without a request id must succeed.
    fn is_unnoticeable(self) -> bool {
        matches!(self, Self::ScriptFlush | Self::Reshard)
    }
}

fn setting(name: &str, default: u64) -> u64 {
    let text = env::var(name).unwrap_or_else(|_| default.to_string());
    text.parse()
        .unwrap_or_else(|_| panic!("{name} is not a number"))
}

async fn survive(fault: Fault) {
    let seed = setting("TALLYBOX_FAULT_SEED", 1);
    println!("TALLYBOX_FAULT_SEED={seed}");
    let mut random = StdRng::seed_from_u64(seed);
    let mut stage = Stage::set_for(fault).await;
    let load = Load::new(stage.clients(), random.random());
    let mut timings = Timings::default();

    let strikes = async {
        for _ in 0..setting("TALLYBOX_FAULT_STRIKES", 1) {
            load.wait_for_calls(random.random_range(200..400)).await;
            stage
                .strike(&mut random, &mut timings, &["plain", "once"])
                .await;
        }
        load.wait_for_calls(200).await;
        load.stop();
    };
    let (histories, ()) = tokio::join!(load.run(), strikes);

    let mut lost = 0;
    for history in &histories {
        let last = stage.count_in_redis(&history.key).await;
        if let Err(violation) = history.check(last, fault) {
            panic!("{violation}: {history}, and Redis holds {last}");
        }
        lost += history.counts.len().saturating_sub(last);
    }
    let sum = |part: fn(&history::History) -> usize| histories.iter().map(part).sum::<usize>();
    println!(
        "{fault:?}: {} acknowledged, {} unknown, {} refused, {} repeated with an id, at least {lost} lost{timings}",
        sum(|history| history.counts.len()),
        sum(|history| history.unknown),
        sum(|history| history.refused),
        sum(|history| history.repeated),
    );
}

faults! {
    counts_survive_a_lost_reply: LostReply,
    counts_survive_a_silent_connection: SilentConnection,
    counts_survive_a_paused_redis: PausedRedis,
    counts_survive_a_restart: Restart,
    counts_survive_a_script_flush: ScriptFlush,
    counts_survive_a_reshard: Reshard,
    counts_survive_a_killed_tallybox: KilledTallybox,
    a_cluster_failover_may_lose_counts_but_adds_none: ClusterFailover,
    a_sentinel_failover_may_lose_counts_but_adds_none: SentinelFailover,
    a_killed_sentinel_primary_may_lose_counts_but_adds_none: SentinelPrimaryKilled,
}
