//! Child processes, and what /proc says of them.

use std::{
    env,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

pub struct Process {
    pub address: SocketAddr,
    child: Child,
    _folder: TempDir,
}

impl Process {
    /// Runs `command` in a scratch folder that holds `files`, and waits until it listens.
    pub async fn start(
        command: &mut Command,
        address: SocketAddr,
        files: &[(&str, String)],
    ) -> Result<Self> {
        TcpListener::bind(address).with_context(|| format!("{address} is taken"))?;
        let folder = TempDir::new()?;
        for (name, text) in files {
            fs::write(folder.path().join(name), text)?;
        }
        let log_path = folder.path().join("output.log");
        let log = File::create(&log_path)?;
        command.current_dir(folder.path()).stdin(Stdio::null());
        let child = command.stdout(log.try_clone()?).stderr(log).spawn();
        let mut process = Self {
            address,
            child: child.with_context(|| format!("cannot run {command:?}"))?,
            _folder: folder,
        };
        wait_until("a server to listen", async || {
            if let Some(status) = process.child.try_wait()? {
                bail!("{command:?}: {status}\n{}", fs::read_to_string(&log_path)?);
            }
            Ok(TcpStream::connect(address).is_ok())
        })
        .await?;
        Ok(process)
    }

    pub fn pid(&self) -> Pid {
        Pid(self.child.id())
    }

    /// Asks it to finish its work and exit.
    pub async fn stop(&mut self) -> Result<()> {
        kill_process(rustix::process::Pid::from_child(&self.child), Signal::TERM)?;
        wait_until("a server to exit", async || {
            Ok(self.child.try_wait()?.is_some())
        })
        .await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Clone, Copy)]
pub struct Pid(pub u32);

impl Pid {
    /// The CPU time of each thread. `schedstat` counts nanoseconds where `stat` counts ticks.
    pub fn thread_times(self) -> Result<Vec<Duration>> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0))
            .with_context(|| format!("process {} is gone", self.0))?;
        let times = threads.filter_map(|thread| {
            let figures = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            figures.split(' ').next()?.parse().ok()
        });
        Ok(times.map(Duration::from_nanos).collect())
    }

    pub fn cpu_time(self) -> Result<Duration> {
        Ok(self.thread_times()?.iter().sum())
    }

    /// Makes the peak what is resident now, and returns that.
    pub fn reset_peak(self) -> Result<f64> {
        fs::write(format!("/proc/{}/clear_refs", self.0), "5")?;
        self.peak_mib()
    }

    pub fn peak_mib(self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = line.context("no VmHWM")?.trim_end_matches("kB").trim();
        Ok(kib.parse::<f64>()? / 1024.0)
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

/// The first of these programs that is on `PATH`.
pub fn installed(programs: &[&str]) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let places = |program| env::split_paths(&path).map(move |folder| folder.join(program));
    programs.iter().flat_map(places).find(|file| file.is_file())
}

pub async fn wait_until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds().await? {
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

pub async fn wait_until_listening(address: SocketAddr) -> Result<()> {
    let listens = async || Ok(TcpStream::connect(address).is_ok());
    wait_until(&format!("{address} to listen"), listens).await
}
