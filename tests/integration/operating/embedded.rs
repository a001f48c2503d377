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
use rustix::process::{Pid, kill_process};

use crate::support::{requests::*, *};

const CUT_SHORT: &str = "append-only file was cut short";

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

    /// The file that Redis appends each write to.
    fn aof(&self) -> PathBuf {
        self.data().join("appendonlydir/appendonly.aof.1.incr.aof")
    }

    fn aof_length(&self) -> u64 {
        fs::metadata(self.aof()).unwrap().len()
    }

    fn cut_aof(&self, length: u64) {
        let aof = fs::File::options().write(true).open(self.aof());
        aof.unwrap().set_len(length).unwrap();
    }

    fn redis_log(&self) -> String {
        fs::read_to_string(self.data().join("redis.log")).unwrap()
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
async fn a_folder_that_the_first_release_wrote_opens_whole() {
    // As 0.1.0 left them, on Redis 7.0, after an Incr and a Set.
    let files: [(&str, &[u8]); 3] = [
        (
            "1.base.rdb",
            b"REDIS0010\xfa\tredis-ver\x067.0.15\xfa\nredis-bits\xc0@\xfa\x05ctime\xc2\xc8\xa3;k\
              \xfa\x08used-mem\xc2@`\r\x00\xfa\x08aof-base\xc0\x01\xff\x98\xa3\x1c&\xb92\xd6\xf1",
        ),
        (
            "1.incr.aof",
            b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n\
              *3\r\n$6\r\nINCRBY\r\n$14\r\ndefault:visits\r\n$1\r\n7\r\n\
              *3\r\n$3\r\nSET\r\n$12\r\ndefault:page\r\n$5\r\nhello\r\n",
        ),
        (
            "manifest",
            b"file appendonly.aof.1.base.rdb seq 1 type b\n\
              file appendonly.aof.1.incr.aof seq 1 type i\n",
        ),
    ];
    let host = Host::new();
    let folder = host.data().join("appendonlydir");
    fs::create_dir_all(&folder).unwrap();
    for (name, contents) in files {
        fs::write(folder.join(format!("appendonly.aof.{name}")), contents).unwrap();
    }

    let server = host.launch().start().await;

    assert_eq!(server.client().ok(incr("visits")).await.value, 8);
    assert_eq!(server.client().ok(inspect("page")).await.length, 5);
    assert!(server.logged(CUT_SHORT).is_empty());
}

#[tokio::test]
async fn a_full_disk_loses_no_acknowledged_write() {
    let host = Host::new();
    symlink("/bin/sh", host.0.path().join("sh")).unwrap();
    // With the signal ignored, a write past the limit fails as it does on a full disk.
    let cramped = host.launch().after_shell("trap '' XFSZ && ulimit -f 16");
    let first = cramped.start().await;
    let (client, key) = (first.client(), "k".repeat(500));

    let mut acknowledged = 0;
    while let Ok(reply) = client.call(incr(&key)).await {
        acknowledged = reply.value;
        assert!(acknowledged < 1000, "the disk never filled");
    }
    let ending = first.wait_for_log("the embedded Redis ended").await;
    assert!(first.stop().await.success());
    let second = host.launch().start().await;

    assert!(acknowledged > 0);
    assert_eq!(second.client().ok(get_int(&key)).await.value, acknowledged);
    assert!(ending.to_string().contains("AOF write error"), "{ending}");
}

#[tokio::test]
async fn a_file_that_was_cut_is_reported_with_what_it_lost() {
    // Between two writes, where Redis itself notices nothing, and within one.
    for torn_bytes in [0, 10] {
        let host = Host::new();
        let first = host.launch().start().await;
        first.client().ok(incr("visits")).await;
        let half = host.aof_length();
        first.client().ok(incr("visits")).await;
        first.stop().await;
        let whole = host.aof_length();
        host.cut_aof(half + torn_bytes);

        let second = host.launch().start().await;

        let loss = second.wait_for_log(CUT_SHORT).await;
        assert_eq!(loss["kept_bytes"], half);
        assert_eq!(loss["lost_bytes"], whole - half);
        assert_eq!(second.client().ok(get_int("visits")).await.value, 1);
        second.stop().await;
        assert!(host.launch().start().await.logged(CUT_SHORT).is_empty());
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_that_was_cut_after_a_kill_is_reported_too() {
    let host = Host::new();
    let first = host.launch().start().await;
    first.client().ok(set("page", &"v".repeat(1000))).await;
    first.kill().await;
    let half = host.aof_length() / 2;
    host.cut_aof(half);

    let second = host.launch().start().await;

    let loss = second.wait_for_log(CUT_SHORT).await;
    assert_eq!(
        loss["lost_bytes"],
        half - loss["kept_bytes"].as_u64().unwrap()
    );
    assert!(!second.client().ok(get("page")).await.found);
}

#[tokio::test]
async fn the_log_of_a_crash_outlives_the_restart() {
    let host = Host::new();
    let server = host.launch().start().await;
    server.client().ok(incr("visits")).await;
    let info: redis::InfoDict = host.run("INFO").await.unwrap();
    let pid = Pid::from_raw(info.get("process_id").unwrap()).unwrap();

    kill_process(pid, Signal::ABORT).unwrap();

    let ending = server.wait_for_log("the embedded Redis ended").await;
    let count = eventually_some("Redis is back", async || {
        server.client().call(get_int("visits")).await.ok()
    })
    .await;
    assert_eq!(count.value, 1);
    assert_eq!(
        ending["log"],
        host.data().join("redis.log").to_str().unwrap()
    );
    assert!(host.redis_log().contains("crashed by signal"));
}

#[tokio::test]
async fn a_long_log_is_set_aside_at_the_next_start() {
    let (host, long) = (Host::new(), "an old line\n".repeat(100_000));
    fs::create_dir(host.data()).unwrap();
    fs::write(host.data().join("redis.log"), &long).unwrap();

    let _server = host.launch().start().await;

    assert!(fs::read_to_string(host.data().join("redis.log.1")).unwrap() == long);
    assert!(!host.redis_log().contains("an old line"));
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
