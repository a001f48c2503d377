//! Processes and folders that do not outlive the tests, however those end.

use std::{
    ffi::OsStr,
    fs,
    io::{self, BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;

use super::eventually_some;

/// How much of a process's output a failing test shows.
const LINES_SHOWN: usize = 60;

/// Cleans up where `Drop` cannot: for what a static holds, and when the tests are killed.
struct Watchdog(process::Child);

impl Watchdog {
    /// Runs the shell command `cleanup` once this process has ended, unless dropped before.
    fn new(cleanup: &str, argument: impl AsRef<OsStr>) -> Self {
        let shell = Command::new("sh")
            .args(["-c", &format!("read -r _; {cleanup}"), "watchdog"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0) // Out of reach of Ctrl-C.
            .spawn();
        Self(shell.expect("cannot start sh"))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder.
pub struct Scratch {
    folder: TempDir,
    _watchdog: Watchdog,
}

impl Scratch {
    pub fn new() -> Self {
        let folder = TempDir::with_prefix("tallybox-").unwrap();
        // A server that is being killed may write one more file during the first attempt.
        let cleanup = r#"rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;
        let _watchdog = Watchdog::new(cleanup, folder.path());
        Self { folder, _watchdog }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Creates or replaces a file in one step, so that no reader sees half of it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let (draft, path) = (self.path().join(".draft"), self.path().join(name));
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }
}

/// A process whose output is collected, and shown if the test fails. Dropping it kills it.
pub struct Child {
    name: String,
    pid: Pid,
    process: Mutex<(process::Child, Option<Watchdog>)>,
    lines: Arc<Mutex<Vec<String>>>,
    collector: JoinHandle<()>,
}

impl Child {
    pub fn spawn(mut command: Command) -> Self {
        let name = command.get_program().display().to_string();
        let (output, input) = io::pipe().unwrap();
        command
            .stdin(Stdio::null())
            .stdout(input.try_clone().unwrap())
            .stderr(input);
        let process = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let watchdog = Watchdog::new(r#"kill -9 "$1""#, process.id().to_string());

        let lines = Arc::new(Mutex::new(Vec::new()));
        let collected = Arc::clone(&lines);
        let collector = thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                collected
                    .lock()
                    .unwrap()
                    .push(String::from_utf8_lossy(&line).into_owned());
            }
        });
        Self {
            name,
            pid: Pid::from_child(&process),
            process: Mutex::new((process, Some(watchdog))),
            lines,
            collector,
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Standard output and standard error so far.
    pub fn output(&self) -> String {
        self.lines.lock().unwrap().join("\n")
    }

    /// Does nothing once the process has exited, since its id may be another's by then.
    pub fn signal(&self, signal: Signal) {
        if self.exit_status().is_none() {
            kill_process(self.pid, signal).unwrap();
        }
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        let (process, watchdog) = &mut *self.process.lock().unwrap();
        let status = process.try_wait().unwrap()?;
        *watchdog = None;
        Some(status)
    }

    /// Waits for the process to exit, and for the last of its output.
    pub async fn wait(&self) -> ExitStatus {
        let status = eventually_some("the process exits", async || self.exit_status()).await;
        // A surviving child of the process can hold the pipe open, so this wait is a short one.
        for _ in 0..200 {
            if self.collector.is_finished() {
                break;
            }
            tokio::time::sleep(super::millis(10)).await;
        }
        status
    }

    /// Waits until the output satisfies `is_ready`. False if the process exits first.
    pub async fn becomes_ready(&self, is_ready: impl Fn(&str) -> bool) -> bool {
        eventually_some("the process starts", async || match self.exit_status() {
            Some(_) => Some(false),
            None => is_ready(&self.output()).then_some(true),
        })
        .await
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Ok((process, _)) = self.process.get_mut() {
            let _ = process.kill();
            let _ = process.wait();
        }
        if let (true, Ok(lines)) = (thread::panicking(), self.lines.lock()) {
            let last = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
            eprintln!("---- output of {} ----\n{}", self.name, last.join("\n"));
        }
    }
}
