//! The private Redis that Tallybox starts and supervises when it is given no URL.

use std::{
    env,
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    process::{Child, Command},
    time::{Instant, sleep, timeout},
};

const PROGRAMS: [&str; 2] = ["valkey-server", "redis-server"];
const POLL: Duration = Duration::from_millis(10);
const RESTART_PAUSE: Duration = Duration::from_millis(250);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// After a SIGKILL, the last Redis needs a moment to finish its writing and let go of the folder.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub struct Embedded {
    program: PathBuf,
    pub folder: PathBuf,
    /// Apart from the data, because a socket's path may be only about 100 bytes long.
    socket_folder: TempDir,
    lock: File,
    child: Option<Child>,
}

impl Embedded {
    /// Returns once Redis has loaded its data. Must be called on a thread that outlives the child.
    pub async fn start(folder: Option<PathBuf>) -> Result<Self> {
        let program = find_program()?;
        let folder = folder.or_else(|| Some(dirs::data_dir()?.join("tallybox")));
        let folder =
            std::path::absolute(folder.context("there is no user data folder; give --data-dir")?)?;
        let lock = lock(&folder)
            .await
            .with_context(|| format!("cannot use the data folder {}", folder.display()))?;
        let socket_folder = tempfile::Builder::new().prefix("tallybox-").tempdir()?;
        let mut embedded = Self {
            program,
            folder,
            socket_folder,
            lock,
            child: None,
        };
        embedded.launch().await?;
        Ok(embedded)
    }

    pub fn url(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    /// Starts Redis again whenever it ends.
    pub async fn supervise(&mut self) {
        loop {
            if let Some(child) = &mut self.child {
                let status = child
                    .wait()
                    .await
                    .map_or_else(|error| error.to_string(), |status| status.to_string());
                tracing::warn!(status, "the embedded Redis ended; starting it again");
            }
            sleep(RESTART_PAUSE).await;
            if let Err(error) = self.launch().await {
                tracing::error!(
                    error = format!("{error:#}"),
                    "the embedded Redis did not start"
                );
            }
        }
    }

    /// SIGTERM has Redis flush its append-only file first.
    pub async fn stop(mut self) {
        let Some(child) = &mut self.child else { return };
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            _ = kill_process(pid, Signal::TERM);
        }
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            _ = child.kill().await;
        }
    }

    fn socket(&self) -> PathBuf {
        self.socket_folder.path().join("redis.sock")
    }

    async fn launch(&mut self) -> Result<()> {
        let (socket, log) = (self.socket(), self.folder.join("redis.log"));
        let mut command = Command::new(&self.program);
        command
            .args([
                "--port",
                "0",
                "--appendonly",
                "yes",
                "--save",
                "",
                "--unixsocketperm",
                "700",
                "--unixsocket",
            ])
            .arg(&socket)
            .current_dir(&self.folder)
            // The child thereby shares the lock, which holds until both processes have ended.
            .stdin(self.lock.try_clone()?)
            .stdout(File::create(&log)?)
            .stderr(Stdio::inherit())
            // Out of reach of a terminal's Ctrl-C, which would stop it before the calls in flight.
            .process_group(0);
        stop_with_parent(&mut command);
        let child = self.child.insert(
            command
                .spawn()
                .with_context(|| format!("cannot run {}", self.program.display()))?,
        );

        while !answers(&socket).await.unwrap_or(false) {
            if let Some(status) = child.try_wait()? {
                let log = fs::read_to_string(&log).unwrap_or_default();
                bail!(
                    "{} ended with {status}: {}",
                    self.program.display(),
                    log.lines().last().unwrap_or_default()
                );
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}

fn find_program() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = PROGRAMS
        .iter()
        .flat_map(|name| env::split_paths(&path).map(move |folder| folder.join(name)));
    let found = candidates.find(|candidate| candidate.is_file()).context(
        "no --redis-url was given, and neither valkey-server nor redis-server is on PATH. Install one \
         (`apt install redis-server`, `dnf install valkey` or `brew install valkey`), or give --redis-url",
    )?;
    Ok(std::path::absolute(found)?)
}

async fn lock(folder: &Path) -> Result<File> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let file = File::create(folder.join("lock"))?;
    let give_up_at = Instant::now() + LOCK_PATIENCE;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if Instant::now() < give_up_at => sleep(POLL).await,
            Err(TryLockError::WouldBlock) => {
                bail!("it is locked by another Tallybox; stop that one, or give another --data-dir")
            }
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}

/// False while Redis is still loading.
async fn answers(socket: &Path) -> io::Result<bool> {
    let mut stream = UnixStream::connect(socket).await?;
    stream.write_all(b"PING\r\n").await?;
    Ok(stream.read_u8().await? == b'+')
}

/// Has the kernel stop the child even if this process is killed outright.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn stop_with_parent(command: &mut Command) {
    let ask = || {
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::TERM,
        ))?)
    };
    // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(ask) };
}

#[cfg(not(target_os = "linux"))]
fn stop_with_parent(_: &mut Command) {}
