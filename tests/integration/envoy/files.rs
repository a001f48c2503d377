//! Loading, checking and reloading limit files.

use std::{fs, os::unix::fs::symlink, path::Path};

use super::{Limiter, remaining, users, yearly};
use crate::support::{Launch, Scratch, Tallybox, eventually};

const BAD_LIMITS: &str = "domain: edge\ndescriptors:\n- {key: user, burst_size: 5}\n";

impl Limiter {
    async fn limit(&self) -> Option<u32> {
        let status = self.ok(users(&["probe"])).await.statuses.remove(0);
        status.current_limit.map(|limit| limit.requests_per_unit)
    }

    async fn wait_for_limit(&self, limit: Option<u32>) {
        eventually("the limits are reloaded", async || {
            self.limit().await == limit
        })
        .await;
    }
}

/// Updates a mounted ConfigMap as the kubelet does: a new folder, then one rename of `..data`.
fn publish(mount: &Path, version: &str, limits: &str) {
    fs::create_dir(mount.join(version)).unwrap();
    fs::write(mount.join(version).join(Limiter::FILE), limits).unwrap();
    symlink(version, mount.join("..data_tmp")).unwrap();
    fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
}

fn names_the_mistake(output: &str) -> bool {
    output.contains(Limiter::FILE) && output.contains("burst_size")
}

#[tokio::test]
async fn a_changed_limit_keeps_its_count() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(3)).await;
    limiter.ok(users(&["ann"])).await;

    limiter.folder.write(Limiter::FILE, yearly(9));

    limiter.wait_for_limit(Some(9)).await;
    assert_eq!(remaining(&limiter.ok(users(&["ann"])).await), [7]);
}

#[tokio::test]
async fn files_may_join_and_leave_the_folder() {
    let limiter = Limiter::serving(Tallybox::launch(), Scratch::new()).await;
    assert_eq!(limiter.limit().await, None);

    let file = limiter.folder.write(Limiter::FILE, yearly(3));
    limiter.wait_for_limit(Some(3)).await;

    limiter.folder.write("other.yaml", "domain: other");
    fs::remove_file(file).unwrap();
    limiter.wait_for_limit(None).await;
}

#[tokio::test]
async fn a_config_maps_symlink_swap_is_noticed() {
    let mount = Scratch::new();
    let link = mount.path().join(Limiter::FILE);
    publish(mount.path(), "..1", &yearly(3));
    symlink(Path::new("..data").join(Limiter::FILE), &link).unwrap();
    let by_folder = Limiter::serving(Tallybox::launch(), mount).await;
    let replica = by_folder
        .deployment
        .replica_with(|launch| launch.flag("--envoy-limits", link));
    let by_file = Limiter::new(replica.await, Scratch::new());
    assert_eq!(by_folder.limit().await, Some(3));
    assert_eq!(by_file.limit().await, Some(3));

    publish(by_folder.folder.path(), "..2", &yearly(9));

    by_folder.wait_for_limit(Some(9)).await;
    by_file.wait_for_limit(Some(9)).await;
}

#[tokio::test]
async fn a_bad_file_keeps_the_old_limits_and_logs_why() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(3)).await;
    let server = limiter.server();

    limiter.folder.write(Limiter::FILE, BAD_LIMITS);

    eventually("the mistake is logged and counted", async || {
        names_the_mistake(&server.log())
            && server.metric("tallybox_reload_failures_total", &[]).await > 0.0
    })
    .await;
    assert_eq!(limiter.limit().await, Some(3));

    limiter.folder.write(Limiter::FILE, yearly(9));
    limiter.wait_for_limit(Some(9)).await;
}

#[tokio::test]
async fn a_bad_file_stops_the_start_and_fails_the_check() {
    let folder = Limiter::folder_with(BAD_LIMITS);

    for launch in [Tallybox::launch(), Launch::bare().arg("check")] {
        let output = launch
            .flag("--envoy-limits", folder.path())
            .fails_to_start()
            .await;

        assert!(names_the_mistake(&output), "{output}");
    }
}

#[tokio::test]
async fn the_check_names_a_path_that_is_missing() {
    let check = Launch::bare()
        .arg("check")
        .flag("--envoy-limits", "absent.yaml");

    assert!(check.fails_to_start().await.contains("absent.yaml"));
}

#[tokio::test]
async fn the_check_accepts_the_limits_in_the_manual_without_serving() {
    let manual = include_str!("../../../docs/envoy.md");
    let example = manual
        .split("```")
        .find_map(|block| block.strip_prefix("yaml"));
    let folder = Limiter::folder_with(example.unwrap());

    let check = Launch::bare()
        .arg("check")
        .flag("--envoy-limits", folder.path());
    let (status, output) = check.run().await;

    assert!(
        status.success() && !output.contains("listening"),
        "{output}"
    );
}

#[tokio::test]
async fn the_check_refuses_a_folder_with_no_limits() {
    let folder = Scratch::new();
    let check = Launch::bare()
        .arg("check")
        .flag("--envoy-limits", folder.path());

    assert!(check.fails_to_start().await.contains("defines no domain"));
}
