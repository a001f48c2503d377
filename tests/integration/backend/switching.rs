//! Several `[[backends]]`, of which one is active.

use super::*;
use crate::support::{Backend, eventually_some, free_port};

/// The backends `west`, `east` and `south`, listed in that order, with weights 50, 100 and 10.
fn launch(east: &str, west: &str, south: &str) -> Launch {
    let table = |(name, url, weight)| {
        format!("[[backends]]\nname = '{name}'\nurl = '{url}'\nweight = {weight}\n")
    };
    let tables = [
        ("west", west, 50),
        ("east", east, 100),
        ("south", south, 10),
    ]
    .map(table);
    Tallybox::launch()
        .flag("--health-interval", "20ms")
        .config(tables.concat())
}

struct Regions {
    east: Redis,
    west: Redis,
    south: Redis,
}

impl Regions {
    async fn start() -> Self {
        let (east, west, south) =
            tokio::join!(Redis::start(&[]), Redis::start(&[]), Redis::start(&[]));
        Self { east, west, south }
    }

    fn launch(&self) -> Launch {
        launch(&self.east.url(), &self.west.url(), &self.south.url())
    }

    /// Kills `east`, and brings it back once `west` has taken over.
    async fn interrupt_east(&mut self, server: &Tallybox) {
        self.east.kill().await;
        wait_for(server, "west", |west| west.active).await;
        self.east.restart().await;
        wait_for(server, "east", |east| east.healthy).await;
    }
}

async fn active(server: &Tallybox) -> String {
    let active = server
        .backends()
        .await
        .into_iter()
        .filter(|backend| backend.active);
    active.map(|backend| backend.name).collect()
}

async fn wait_for(
    server: &Tallybox,
    name: &str,
    is_so: fn(&pb::BackendStatus) -> bool,
) -> pb::BackendStatus {
    eventually_some("the backend's status changes", async || {
        server
            .backends()
            .await
            .into_iter()
            .find(|backend| backend.name == name && is_so(backend))
    })
    .await
}

#[tokio::test]
async fn the_next_weight_takes_over_and_status_metrics_and_log_say_so() {
    let regions = Regions::start().await;
    let server = regions.launch().start().await;
    let (client, mut listener) = (server.client(), Listener::on(&server).await);
    assert_eq!(active(&server).await, "east");
    writes_reach(&client, "key", &regions.east).await;

    regions.east.kill().await;

    writes_reach(&client, "key", &regions.west).await;
    listener.resumes_after_gap().await;
    assert!(server.is_serving().await);
    assert_eq!(active(&server).await, "west");
    assert_ne!(
        wait_for(&server, "east", |east| !east.healthy)
            .await
            .last_error,
        ""
    );

    assert_eq!(
        server.metric("tallybox_backend_switches_total", &[]).await,
        1.0
    );
    for (name, is_healthy, is_active) in
        [("east", 0.0, 0.0), ("west", 1.0, 1.0), ("south", 1.0, 0.0)]
    {
        let labels = [("backend", name)];
        assert_eq!(
            server.metric("tallybox_backend_healthy", &labels).await,
            is_healthy,
            "{name}"
        );
        assert_eq!(
            server.metric("tallybox_backend_active", &labels).await,
            is_active,
            "{name}"
        );
    }
    let line = server.wait_for_log("switched backend").await.to_string();
    assert!(line.contains("east") && line.contains("west"), "{line}");
}

#[tokio::test]
async fn an_idle_backend_is_checked_and_passed_over_when_it_is_down() {
    let regions = Regions::start().await;
    let server = regions.launch().start().await;

    regions.west.kill().await;
    wait_for(&server, "west", |west| !west.healthy).await;
    assert_eq!(active(&server).await, "east");
    regions.east.kill().await;

    writes_reach(&server.client(), "key", &regions.south).await;
    assert_eq!(
        server.metric("tallybox_backend_switches_total", &[]).await,
        1.0
    );
}

#[tokio::test]
async fn the_breaker_waits_for_repeated_failures() {
    let mut regions = Regions::start().await;
    let server = regions
        .launch()
        .flag("--failure-threshold", "100000")
        .start()
        .await;

    regions.east.kill().await;
    wait_for_health_checks(&regions.west, 10).await;
    regions.east.restart().await;

    writes_reach(&server.client(), "key", &regions.east).await;
    assert_eq!(
        server.metric("tallybox_backend_switches_total", &[]).await,
        0.0
    );
}

#[tokio::test]
async fn a_stalled_backend_is_taken_out_too() {
    let regions = Regions::start().await;
    let server = regions.launch().flag("--redis-timeout", "1s").start().await;

    regions.east.pause();

    writes_reach(&server.client(), "key", &regions.west).await;
    assert_eq!(active(&server).await, "west");
}

#[tokio::test]
async fn with_every_backend_down_the_first_one_back_takes_over() {
    let mut regions = Regions::start().await;
    regions.east.kill().await;
    let server = regions.launch().start().await;
    assert_eq!(active(&server).await, "west");

    tokio::join!(regions.west.kill(), regions.south.kill());
    server.wait_until_serving(false).await;
    assert_unavailable(server.client().call(incr("visits")).await);

    regions.south.restart().await;
    writes_reach(&server.client(), "key", &regions.south).await;
    server.wait_until_serving(true).await;
}

#[tokio::test]
async fn failback_returns_to_the_higher_weight() {
    let mut regions = Regions::start().await;
    let launch = regions
        .launch()
        .arg("--failback")
        .flag("--failback-checks", "3");
    let server = launch.flag("--failback-grace", "100ms").start().await;

    regions.interrupt_east(&server).await;

    writes_reach(&server.client(), "key", &regions.east).await;
    assert_eq!(
        server.metric("tallybox_backend_switches_total", &[]).await,
        2.0
    );
}

#[tokio::test]
async fn failback_needs_the_setting_and_the_good_checks_and_the_grace_period() {
    let mut regions = Regions::start().await;
    let eager = regions
        .launch()
        .flag("--failback-checks", "1")
        .flag("--failback-grace", "1ms");
    let lacking_one = [
        eager.clone(),
        eager
            .clone()
            .arg("--failback")
            .flag("--failback-checks", "100000"),
        eager.arg("--failback").flag("--failback-grace", "1h"),
    ];
    for launch in lacking_one {
        let server = launch.start().await;

        regions.interrupt_east(&server).await;
        wait_for_health_checks(&regions.east, 10).await;

        assert_eq!(active(&server).await, "west");
    }
}

#[tokio::test]
async fn a_write_that_was_sent_is_never_repeated_on_another_backend() {
    // Its length tells the write from the server's own, which Redis holds too.
    let key = "k".repeat(4000);
    let is_the_write = |field: &str| {
        let bytes = field.strip_prefix("argv-mem=");
        bytes.is_some_and(|bytes| bytes.parse::<usize>().unwrap() > key.len())
    };
    // The other backend may never hear of an id, so that a repeat there could count twice.
    for request_id in ["", "id"] {
        let regions = Regions::start().await;
        let server = regions.launch().start().await;
        let client = server.client();
        regions
            .east
            .run::<()>(("CLIENT", "PAUSE", 600_000, "WRITE"))
            .await;

        let (result, ()) = tokio::join!(client.call(incr(&key).with_id(request_id)), async {
            let is_held = async || {
                let clients: String = regions.east.run(("CLIENT", "LIST")).await;
                clients.split(' ').any(is_the_write)
            };
            eventually("the write arrives", is_held).await;
            regions.east.kill().await;
        });

        if request_id.is_empty() {
            assert_unknown(result)
        } else {
            assert_unavailable(result)
        }
        writes_reach(&client, "probe", &regions.west).await;
        assert_eq!(value_on(&regions.west, &key).await, None);
    }
}

#[tokio::test]
async fn each_backend_can_have_a_topology_of_its_own() {
    let (cluster, sentinel, standalone) = tokio::join!(
        Backend::cluster(&[]),
        Backend::sentinel(&[], ""),
        Redis::start(&[])
    );
    let server = launch(&cluster.url(), &sentinel.url(), &standalone.url())
        .start()
        .await;
    let (client, key) = (server.client(), KEY_ON_SHARD[1]);
    writes_reach(&client, key, &cluster.nodes[1]).await;

    for (failing, next) in [(&cluster, &sentinel.nodes[0]), (&sentinel, &standalone)] {
        for node in failing.nodes.iter().rev() {
            node.kill().await;
        }
        writes_reach(&client, key, next).await;
    }

    assert_eq!(active(&server).await, "south");
}

#[tokio::test]
async fn a_redirect_that_arrives_after_a_switch_does_not_lead_back() {
    let east = Backend::cluster(&NO_FAILURE).await;
    let west = Redis::start(&[]).await;
    // A check gives up in half the time that a call does.
    let launch = launch(&east.url(), &west.url(), &west.url()).flag("--redis-timeout", "4s");
    let server = launch.flag("--failure-threshold", "1").start().await;
    let client = server.client();
    client.ok(get("visits")).await;
    let migration = east.begin_migration(&stored("visits")).await;

    east.nodes.iter().for_each(Redis::pause);
    let (result, ()) = tokio::join!(client.call(incr("visits")), async {
        wait_for(&server, "west", |west| west.active).await;
        east.nodes.iter().for_each(Redis::resume);
    });

    assert_eq!(migration.target.run::<usize>("DBSIZE").await, 0);
    assert_eq!(value_on(&west, "visits").await.is_some(), result.is_ok());
}

#[tokio::test]
async fn a_replica_is_used_only_while_no_backend_takes_writes() {
    let mut regions = Regions::start().await;
    let of_nothing = ("REPLICAOF", "127.0.0.1", free_port());
    regions.east.run::<()>(of_nothing).await;
    regions.west.kill().await;
    regions.south.kill().await;
    let server = regions.launch().start().await;
    let client = server.client();

    let east = wait_for(&server, "east", |east| east.active).await;
    assert!(!east.healthy && east.last_error.contains("is a replica"));
    assert!(server.is_serving().await);
    assert!(!client.ok(get("visits")).await.found);
    assert_unavailable(client.call(incr("visits")).await);

    regions.south.restart().await;
    writes_reach(&client, "visits", &regions.south).await;
}

#[tokio::test]
async fn replicas_stay_on_the_backend_that_took_over_until_an_operator_says_otherwise() {
    let mut regions = Regions::start().await;
    let first = regions.launch().start().await;
    regions.interrupt_east(&first).await;
    let has_record = async || regions.west.run::<usize>("DBSIZE").await == 1;
    eventually("the switch is recorded", has_record).await;

    let second = regions.launch().start().await;
    wait_for(&second, "west", |west| west.active).await;
    assert_eq!(active(&first).await, "west");

    let (exit, output) = regions.launch().arg("switch").arg("east").run().await;
    assert!(exit.success(), "{output}");
    for server in [first, second] {
        writes_reach(&server.client(), "key", &regions.east).await;
    }
    let refusal = regions
        .launch()
        .arg("switch")
        .arg("north")
        .fails_to_start()
        .await;
    assert!(refusal.contains("north"), "{refusal}");
}
