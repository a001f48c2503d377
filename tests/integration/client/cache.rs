//! How typed values are stored, and what becomes of an entry of another type.

use std::{
    io,
    sync::{LazyLock, Mutex},
};

use serde::{Deserialize, Deserializer, Serialize};
use tallybox::client::{Client, ErrorReason};
use tokio::{runtime::Handle, task::block_in_place};

use super::connect;
use crate::support::{Deployment, HOUR};

#[derive(Serialize, Deserialize, Debug, PartialEq)]
struct User {
    name: String,
}

fn ada() -> User {
    User { name: "Ada".into() }
}

/// The warnings of this whole process, from the first use on.
static WARNINGS: LazyLock<Mutex<Vec<u8>>> = LazyLock::new(|| {
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    logger.json().with_writer(|| Recorder).init();
    Default::default()
});

struct Recorder;

impl io::Write for Recorder {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        WARNINGS.lock().unwrap().write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn other_programs_can_read_what_a_cache_stores() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    let users = client.cache::<User>();

    client
        .cache()
        .set("text", &"a \"b\"".to_owned(), None)
        .await
        .unwrap();
    client.cache().set("number", &41_u64, None).await.unwrap();
    users.set("user", &ada(), HOUR).await.unwrap();
    users.hset("users", "7", &ada(), None).await.unwrap();

    assert_eq!(
        deployment.redis::<String>("GET", "text", &[]).await,
        "a \"b\""
    );
    assert_eq!(deployment.redis::<u64>("INCR", "number", &[]).await, 42);
    assert_eq!(
        deployment.redis::<String>("GET", "user", &[]).await,
        r#"{"name":"Ada"}"#
    );
    assert!(deployment.redis::<i64>("TTL", "user", &[]).await > 0);
    assert_eq!(
        users.mget(&["nobody", "user"]).await.unwrap(),
        [None, Some(ada())]
    );
    assert_eq!(users.hget("users", "7").await.unwrap(), Some(ada()));
}

#[tokio::test]
async fn an_entry_that_does_not_decode_is_logged_removed_and_missed() {
    LazyLock::force(&WARNINGS);
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    let users = client.cache::<User>();
    client.set("outdated-user", "\"private\"").await.unwrap();
    client
        .hset("users", [("old", "1"), ("other", "2")])
        .await
        .unwrap();

    assert_eq!(users.get("outdated-user").await.unwrap(), None);
    assert_eq!(users.hget("users", "old").await.unwrap(), None);

    assert_eq!(client.get("outdated-user").await.unwrap(), None);
    assert_eq!(
        Vec::from_iter(client.hget_all("users").await.unwrap().keys()),
        ["other"]
    );
    let warnings = String::from_utf8(WARNINGS.lock().unwrap().clone()).unwrap();
    let warning = warnings
        .lines()
        .find(|line| line.contains("outdated-user"))
        .unwrap();
    assert!(
        warning.contains("WARN") && !warning.contains("private"),
        "{warning}"
    );
}

tokio::task_local! {
    static RIVAL: Client;
}

/// Never decodes, and while it tries, another writer replaces the entry.
#[derive(Serialize)]
struct Overtaken;

impl<'de> Deserialize<'de> for Overtaken {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        let _ = RIVAL.try_with(|rival| {
            let write = rival.set("k", "fresh").into_future();
            block_in_place(|| Handle::current().block_on(write)).unwrap()
        });
        Err(serde::de::Error::custom("too old"))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_entry_that_changed_since_it_was_read_is_not_removed() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    let cache = client.cache::<Overtaken>();
    client.set("k", "stale").await.unwrap();

    let read = RIVAL.scope(client.clone(), cache.get("k")).await;

    assert!(read.unwrap().is_none());
    assert_eq!(client.get("k").await.unwrap().unwrap(), "fresh");
}

#[tokio::test]
async fn a_key_of_another_redis_type_is_an_error_and_is_kept() {
    let deployment = Deployment::standalone().await;
    let client = connect(&deployment).await;
    client.zadd("scores", [("ada", 1.0)]).await.unwrap();

    let error = client.cache::<User>().get("scores").await.unwrap_err();

    assert_eq!(error.reason(), ErrorReason::WrongType);
    assert_eq!(client.zcard("scores").await.unwrap(), 1);
}
