//! Passwords that come from a file or a command, and change while Tallybox runs.

use std::{cell::Cell, collections::BTreeSet, path::PathBuf};

use super::*;
use crate::support::Scratch;

/// A Redis with the user `app`, and a file that holds that user's password.
struct Account {
    redis: Redis,
    folder: Scratch,
    file: PathBuf,
}

impl Account {
    async fn with_password(password: &str) -> Self {
        let (redis, folder) = (Redis::start(&[]).await, Scratch::new());
        redis
            .run::<()>(("ACL", "SETUSER", "app", "on", "~*", "&*", "+@all"))
            .await;
        let account = Self {
            redis,
            file: folder.path().join("password"),
            folder,
        };
        account.issue(password).await;
        account
    }

    async fn issue(&self, password: &str) {
        self.redis
            .run::<()>(("ACL", "SETUSER", "app", format!(">{password}")))
            .await;
        self.folder.write("password", format!("{password}\n"));
    }

    async fn revoke(&self, password: &str) {
        self.redis
            .run::<()>(("ACL", "SETUSER", "app", format!("<{password}")))
            .await;
    }

    fn launch(&self, refresh: &str) -> Launch {
        Tallybox::launch()
            .flag(
                "--redis-url",
                format!("redis://app@{}", self.redis.address()),
            )
            .flag("--redis-password-refresh", refresh)
    }

    /// One launch that reads the file itself, and one that has a command print it.
    fn launches(&self, refresh: &str) -> [Launch; 2] {
        let command = format!("cat '{}'", self.file.display());
        [
            self.launch(refresh)
                .flag("--redis-password-file", &self.file),
            self.launch(refresh)
                .flag("--redis-password-command", command),
        ]
    }

    async fn connection_ids(&self) -> BTreeSet<String> {
        let list: String = self.redis.run(("CLIENT", "LIST")).await;
        let own = list.lines().filter(|line| line.contains(" user=app "));
        own.map(|line| line.split(' ').next().unwrap().to_owned())
            .collect()
    }

    async fn hang_up(&self) {
        self.redis
            .run::<()>(("CLIENT", "KILL", "USER", "app"))
            .await;
    }
}

#[tokio::test]
async fn live_connections_take_up_a_rotated_password_with_no_failed_call() {
    let account = Account::with_password("token-0").await;
    for launch in account.launches("50ms") {
        let server = launch.start().await;
        let (client, mut listener) = (server.client(), Listener::on(&server).await);
        let mut count = client.ok(incr("visits")).await.value;
        let (connections, is_done) = (account.connection_ids().await, Cell::new(false));

        let calls = async {
            while !is_done.get() {
                count += 1;
                assert_eq!(client.ok(incr("visits")).await.value, count);
            }
        };
        let rotations = async {
            for (old, new) in [("token-0", "token-1"), ("token-1", "token-0")] {
                let before = account.redis.calls_of("auth").await;
                account.issue(new).await;
                eventually("every connection authenticates again", async || {
                    account.redis.calls_of("auth").await >= before + connections.len()
                })
                .await;
                account.revoke(old).await;
            }
            is_done.set(true);
        };
        tokio::join!(calls, rotations);

        assert!(account.connection_ids().await.is_superset(&connections));
        assert!(listener.hears().await);
        assert!(!server.log().contains("token-"), "{}", server.log());
        server.kill().await;
        account.hang_up().await;
    }
}

#[tokio::test]
async fn a_refused_password_is_read_again_at_once() {
    let account = Account::with_password("token-0").await;
    for (round, launch) in account.launches("1h").iter().enumerate() {
        let server = launch.start().await;
        let client = server.client();
        let before = client.ok(incr("visits")).await.value;

        account.issue(&format!("token-{}", round + 1)).await;
        account.revoke(&format!("token-{round}")).await;
        account.hang_up().await;

        // With an id, since it may be sent before the server has seen the connection close.
        let once = incr("visits").with_id(&round.to_string());
        assert_eq!(client.ok(once).await.value, before + 1);
    }
}

#[tokio::test]
async fn the_last_password_serves_while_its_source_fails() {
    let account = Account::with_password("token").await;
    for launch in account.launches("50ms") {
        account.issue("token").await;
        let server = launch.start().await;

        std::fs::remove_file(&account.file).unwrap();
        server.wait_for_log("password").await;
        account.hang_up().await;

        assert!(server.client().ok(set("greeting", "hello")).await.stored);
    }
}

#[tokio::test]
async fn a_password_command_runs_without_a_shell() {
    let account = Account::with_password("$HOME;*").await;

    let launch = account
        .launch("1h")
        .flag("--redis-password-command", "echo $HOME;*");

    assert_eq!(
        launch.start().await.client().ok(incr("visits")).await.value,
        1
    );
}

#[tokio::test]
async fn a_password_that_cannot_be_had_or_is_wrong_stops_the_start() {
    let account = Account::with_password("token").await;
    let sources = [
        ("--redis-password-file", "missing"),
        ("--redis-password-command", "./missing"),
        ("--redis-password-command", "false hunter2"),
        ("--redis-password-command", "echo hunter2"),
    ];
    for (flag, source) in sources {
        let output = account
            .launch("1h")
            .flag(flag, source)
            .fails_to_start()
            .await;

        assert!(output.contains("password"), "{output}");
        assert!(!output.contains("hunter2"), "{output}");
    }
}
