//! The private Redis that Tallybox starts and supervises when it is given no URL.

use std::{
    collections::{BTreeMap, VecDeque},
    env,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::{Child, ChildStdout, Command},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

const PROGRAMS: [&str; 2] = ["valkey-server", "redis-server"];
const POLL: Duration = Duration::from_millis(10);
const RESTART_PAUSE: Duration = Duration::from_millis(250);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// After a SIGKILL, the last Redis needs a moment to finish its writing and let go of the folder.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// A process that Redis forked can outlive it, and hold its output open.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

const LOG: &str = "redis.log";
const OLDER_LOG: &str = "redis.log.1";
/// A log longer than this becomes the older log when Redis next starts.
const LOG_BYTES: u64 = 1 << 20;
/// Enough to hold both the error and the line in which Redis gives up.
const LAST_LINES: usize = 3;
/// Holds the [`AofLengths`] of when Redis last started or stopped.
const LENGTHS: &str = "aof-lengths.json";

/// The length of each append-only file, by its name. Redis never shortens a sound one.
type AofLengths = BTreeMap<String, u64>;

pub struct Embedded {
    program: PathBuf,
    pub folder: PathBuf,
    /// Apart from the data, because a socket's path may be only about 100 bytes long.
    socket_folder: TempDir,
    lock: File,
    process: Option<RedisProcess>,
}

struct RedisProcess {
    child: Child,
    last_lines: JoinHandle<String>,
}

impl RedisProcess {
    /// Waits for the end, and describes it by the exit status and the last lines of the log.
    async fn ending(&mut self) -> String {
        let status = self.child.wait().await;
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        match timeout(OUTPUT_PATIENCE, &mut self.last_lines).await {
            Ok(Ok(lines)) => format!("{status}, after logging: {lines}"),
            _ => status,
        }
    }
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
            process: None,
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
            if let Some(process) = &mut self.process {
                let status = process.ending().await;
                self.process = None;
                tracing::warn!(
                    status,
                    log = %self.folder.join(LOG).display(),
                    "the embedded Redis ended; starting it again"
                );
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

    pub async fn stop(mut self) {
        let Some(RedisProcess { child, .. }) = &mut self.process else {
            return;
        };
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            _ = kill_process(pid, Signal::TERM);
        }
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            _ = child.kill().await;
        }
        record_lengths(&self.folder);
    }

    fn socket(&self) -> PathBuf {
        self.socket_folder.path().join("redis.sock")
    }

    async fn launch(&mut self) -> Result<()> {
        let (socket, expected) = (self.socket(), expected_lengths(&self.folder));
        let process = self.process.insert(self.spawn()?);
        while !answers(&socket).await.unwrap_or(false) {
            if process.child.try_wait()?.is_some() {
                let ending = process.ending().await;
                self.process = None;
                bail!("{} ended with {ending}", self.program.display());
            }
            sleep(POLL).await;
        }
        report_losses(&self.folder, &expected);
        record_lengths(&self.folder);
        Ok(())
    }

    fn spawn(&self) -> Result<RedisProcess> {
        let log = open_log(&self.folder).context("cannot open the log of the embedded Redis")?;
        let mut command = Command::new(&self.program);
        command
            .args(["--port", "0", "--save", "", "--appendonly", "yes"])
            // Under any other policy, Redis answers a write that it could not put on the disk.
            // Under this one it exits instead, and the caller learns that the outcome is unknown.
            .args(["--appendfsync", "always"])
            .args(["--unixsocketperm", "700", "--unixsocket"])
            .arg(self.socket())
            .current_dir(&self.folder)
            // The child thereby shares the lock, which holds until both processes have ended.
            .stdin(self.lock.try_clone()?)
            .stdout(Stdio::piped())
            .stderr(Stdio::inherit())
            // Out of reach of a terminal's Ctrl-C, which would stop it before the calls in flight.
            .process_group(0);
        stop_with_parent(&mut command);
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        let output = child.stdout.take().expect("it was piped");
        let last_lines = tokio::spawn(keep_log(output, log));
        Ok(RedisProcess { child, last_lines })
    }
}

fn open_log(folder: &Path) -> io::Result<File> {
    let path = folder.join(LOG);
    if fs::metadata(&path).is_ok_and(|log| log.len() > LOG_BYTES) {
        // A disk too full for a new file must not keep Redis from serving reads.
        _ = fs::copy(&path, folder.join(OLDER_LOG)).and_then(|_| File::create(&path));
    }
    File::options().create(true).append(true).open(path)
}

/// Copies Redis's output to the log. Returns its last lines, which a full disk would not take.
async fn keep_log(output: ChildStdout, mut log: File) -> String {
    let (mut lines, mut last) = (BufReader::new(output).split(b'\n'), VecDeque::new());
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).into_owned();
        _ = writeln!(log, "{line}");
        if last.len() == LAST_LINES {
            last.pop_front();
        }
        last.push_back(line);
    }
    Vec::from(last).join(" | ")
}

fn aof_lengths(folder: &Path) -> AofLengths {
    let files = fs::read_dir(folder.join("appendonlydir")).into_iter();
    let length = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let length = file.metadata().ok()?.len();
        name.ends_with(".aof").then_some((name, length))
    };
    files.flatten().flatten().filter_map(length).collect()
}

/// Redis cannot tell how long a file was before it was cut, so that is written down for it.
fn record_lengths(folder: &Path) {
    let lengths = serde_json::to_vec(&aof_lengths(folder)).expect("names and numbers are JSON");
    // Without the record a loss is only understated, which is no reason to stop.
    _ = fs::write(folder.join(LENGTHS), lengths);
}

/// The longest that each file is known to have been.
fn expected_lengths(folder: &Path) -> AofLengths {
    let record = fs::read(folder.join(LENGTHS)).unwrap_or_default();
    let recorded: AofLengths = serde_json::from_slice(&record).unwrap_or_default();
    let mut lengths = aof_lengths(folder);
    for (name, length) in &mut lengths {
        *length = recorded.get(name).map_or(*length, |&was| was.max(*length));
    }
    lengths
}

/// Redis loads a cut file as far as its last whole write, and drops the rest.
fn report_losses(folder: &Path, expected: &AofLengths) {
    for (file, kept_bytes) in aof_lengths(folder) {
        if let Some(length) = expected.get(&file).filter(|&&length| length > kept_bytes) {
            tracing::error!(
                file,
                kept_bytes,
                lost_bytes = length - kept_bytes,
                "the embedded Redis's append-only file was cut short; the writes at its end are lost"
            );
        }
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
