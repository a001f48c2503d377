//! The sockets that the server listens on.

use std::{
    fs, io,
    net::SocketAddr,
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    net::{TcpListener, TcpSocket, UnixListener},
    time::sleep,
};

use crate::{config::Serving, telemetry::logs::Throttle};

/// Enough for a fleet of clients that all reconnect at once.
const BACKLOG: u32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Listeners {
    pub grpc: TcpListener,
    pub unix: Option<UnixSocket>,
    pub health: Option<TcpListener>,
    pub metrics: Option<TcpListener>,
}

impl Listeners {
    pub fn bind(settings: &Serving) -> Result<Self> {
        Ok(Self {
            grpc: tcp(settings.listen)?,
            unix: settings
                .unix_socket
                .as_deref()
                .map(UnixSocket::bind)
                .transpose()?,
            health: settings.health_listen.map(tcp).transpose()?,
            metrics: settings.metrics_listen.map(tcp).transpose()?,
        })
    }

    pub fn announce(&self) -> io::Result<()> {
        if let Some(unix) = &self.unix {
            tracing::info!(listener = "unix", address = %unix.path.display(), "listening");
        }
        for (name, listener) in [
            ("metrics", self.metrics.as_ref()),
            ("health", self.health.as_ref()),
            ("grpc", Some(&self.grpc)),
        ] {
            if let Some(listener) = listener {
                tracing::info!(listener = name, address = %listener.local_addr()?, "listening");
            }
        }
        Ok(())
    }
}

fn tcp(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// Removes its file when dropped.
pub struct UnixSocket {
    pub listener: UnixListener,
    path: PathBuf,
}

impl UnixSocket {
    fn bind(path: &Path) -> Result<Self> {
        let is_socket = fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
        // What a killed server left behind refuses connections. Anything else is not ours to remove.
        if is_socket
            && UnixStream::connect(path)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            _ = fs::remove_file(path);
        }
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self {
            listener,
            path: path.into(),
        })
    }
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// Hands over each connection, for ever. Out of file descriptors, accept fails at once each time,
/// so a failure is followed by a pause.
pub async fn accept_each<T, A>(
    accept: impl AsyncFn() -> io::Result<(T, A)>,
    mut take: impl FnMut(T),
) {
    let warnings = Throttle::default();
    loop {
        match accept().await {
            Ok((connection, _)) => take(connection),
            Err(error) => {
                if warnings.allows() {
                    tracing::warn!(%error, "cannot accept a connection");
                }
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_failure_to_accept_is_followed_by_a_pause() {
        let attempts = Cell::new(0);
        let fail = async || -> io::Result<((), ())> {
            assert_eq!(attempts.replace(1), 0, "tried again at once");
            Err(rustix::io::Errno::MFILE.into())
        };

        accept_each(fail, drop).now_or_never();

        assert_eq!(attempts.get(), 1);
    }
}
