//! A Redis password that changes while the server runs.

use std::{pin::Pin, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt};
use redis::{BasicAuth, RedisResult, StreamingCredentialsProvider};
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    process::Command,
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::WatchStream;

use crate::config::{PasswordSource, parse};

/// Cloud command-line tools take seconds to start.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// While Redis keeps refusing an unchanged password, the source is read no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Password(Arc<Shared>);

struct Shared {
    source: PasswordSource,
    username: String,
    current: watch::Sender<SecretString>,
    /// When a refusal last led to a read that found nothing new. Held during every read.
    read_in_vain: Mutex<Option<Instant>>,
}

impl Password {
    pub async fn load(source: PasswordSource, username: Option<&str>) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            current: watch::Sender::new(read(&source).await?),
            source,
            username: username.unwrap_or("default").into(),
            read_in_vain: Mutex::default(),
        })))
    }

    pub async fn keep_fresh(self, interval: Duration) {
        loop {
            sleep(interval).await;
            let _reading = self.0.read_in_vain.lock().await;
            self.refresh().await;
        }
    }

    /// Reads the source again, because Redis refused the password.
    pub async fn refused(&self) {
        let changes = self.0.current.subscribe();
        let mut read_in_vain = self.0.read_in_vain.lock().await;
        let just_renewed = changes.has_changed().unwrap_or_default();
        if !just_renewed && read_in_vain.is_none_or(|then| then.elapsed() >= LEAST_PAUSE) {
            *read_in_vain = (!self.refresh().await).then(Instant::now);
        }
    }

    /// Whether the password changed. If so, every live connection authenticates again.
    async fn refresh(&self) -> bool {
        match read(&self.0.source).await {
            Ok(fresh) if fresh.expose_secret() == self.0.current.borrow().expose_secret() => false,
            Ok(fresh) => {
                self.0.current.send_replace(fresh);
                tracing::info!("read a new Redis password");
                true
            }
            Err(error) => {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "keeping the old Redis password"
                );
                false
            }
        }
    }
}

impl StreamingCredentialsProvider for Password {
    fn subscribe(&self) -> Pin<Box<dyn Stream<Item = RedisResult<BasicAuth>> + Send>> {
        let username = self.0.username.clone();
        let passwords = WatchStream::new(self.0.current.subscribe());
        passwords
            .map(move |password| {
                Ok(BasicAuth::new(
                    username.clone(),
                    password.expose_secret().into(),
                ))
            })
            .boxed()
    }
}

async fn read(source: &PasswordSource) -> Result<SecretString> {
    match source {
        PasswordSource::File(path) => {
            parse::secret_file(path).context("cannot get the Redis password")
        }
        PasswordSource::Command { program, arguments } => {
            let password = run(program, arguments).await;
            password.with_context(|| format!("cannot get the Redis password from `{program}`"))
        }
    }
}

async fn run(program: &str, arguments: &[String]) -> Result<SecretString> {
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = timeout(COMMAND_TIMEOUT, output)
        .await
        .context("it did not finish in time")??;
    ensure!(output.status.success(), "it ended with {}", output.status);
    parse::secret(str::from_utf8(&output.stdout)?)
}
