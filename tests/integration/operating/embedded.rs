//! The private Redis that starts when no URL is given.

use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, symlink},
        net::UnixStream,
    },
    path::PathBuf,
};

use redis::{FromRedisValue, ToRedisArgs};

use crate::support::{requests::*, *};

/// A data folder, a temporary folder, and a `PATH` on which the Redis under test is the only one.
struct Host(Scratch);

impl Host {
    fn new() -> Self {
        let folder = Scratch::new();
        symlink(Redis::binary(), folder.path().join("redis-server")).unwrap();
        Self(folder)
    }

    fn data(&self) -> PathBuf {
        self.0.path().join("data")
    }

    fn launch(&self) -> Launch {
        Tallybox::launch()
            .env("PATH", self.0.path())
            .env("TMPDIR", self.0.path())
            .flag("--data-dir", self.data())
    }

    fn socket(&self) -> PathBuf {
        let folders = fs::read_dir(self.0.path()).unwrap().map(Result::unwrap);
        let mut candidates = folders.map(|folder| folder.path().join("redis.sock"));
        candidates.find(|socket| socket.exists()).expect("a socket")
    }

    async fn run<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> redis::RedisResult<T> {
        let client = redis::Client::open(format!("unix://{}", self.socket().display()))?;
        let mut connection = connect_patiently(&client).await?;
        redis::Cmd::new()
            .arg(command)
            .query_async(&mut connection)
            .await
    }
}

#[tokio::test]
async fn data_outlives_a_restart() {
    let host = Host::new();
    let first = host.launch().start().await;
    first.client().ok(incr("visits")).await;
    assert!(first.stop().await.success());

    let second = host.launch().start().await;

    assert_eq!(second.client().ok(incr("visits")).await.value, 2);
}

#[tokio::test]
async fn data_goes_to_the_users_data_folder_unless_told_otherwise() {
    let host = Host::new();
    let server = host.launch().without("--data-dir").start().await;

    server.client().ok(incr("visits")).await;

    let folder = if cfg!(target_os = "macos") {
        "Library/Application Support"
    } else {
        ".local/share"
    };
    assert!(server.home.path().join(folder).join("tallybox").is_dir());
}

#[tokio::test]
async fn it_has_no_port_and_its_socket_is_for_the_owner_alone() {
    let host = Host::new();
    let _server = host.launch().start().await;

    let port: (String, String) = host.run(("CONFIG", "GET", "port")).await.unwrap();

    assert_eq!(port.1, "0");
    assert_eq!(
        fs::metadata(host.socket()).unwrap().permissions().mode() & 0o077,
        0
    );
}

#[tokio::test]
async fn a_second_server_cannot_take_the_same_folder() {
    let host = Host::new();
    let first = host.launch().start().await;

    let output = host.launch().fails_to_start().await;

    assert!(output.contains(host.data().to_str().unwrap()), "{output}");
    assert_eq!(first.client().ok(incr("visits")).await.value, 1);
}

#[tokio::test]
async fn a_child_that_dies_is_started_again_with_its_data() {
    let host = Host::new();
    let server = host.launch().start().await;
    let client = server.client();
    client.ok(set("kept", "yes")).await;

    let hung_up = host.run::<()>("SHUTDOWN").await;

    assert!(hung_up.is_err());
    let answer = eventually_some("Redis is back", async || {
        client.call(get("kept")).await.ok()
    })
    .await;
    assert!(answer.found);
}

#[tokio::test]
async fn the_child_stops_when_the_server_does() {
    let host = Host::new();
    let server = host.launch().start().await;
    let socket = host.socket();

    server.stop().await;

    assert!(UnixStream::connect(socket).is_err());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_child_stops_even_when_the_server_is_killed() {
    let host = Host::new();
    let first = host.launch().start().await;
    first.client().ok(incr("visits")).await;
    let socket = host.socket();

    first.kill().await;

    eventually("the child is gone", async || {
        UnixStream::connect(&socket).is_err()
    })
    .await;
    let second = host.launch().start().await;
    assert_eq!(second.client().ok(incr("visits")).await.value, 2);
}

#[tokio::test]
async fn with_no_redis_on_the_path_the_message_says_how_to_get_one() {
    let empty = Scratch::new();

    let output = Tallybox::launch()
        .env("PATH", empty.path())
        .fails_to_start()
        .await;

    for mention in ["redis-server", "install", "--redis-url"] {
        assert!(output.contains(mention), "no {mention:?} in: {output}");
    }
}
