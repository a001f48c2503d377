//! A TCP proxy that misbehaves on request, as a network does.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, LazyLock, Mutex},
    thread,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, duplex, sink, split},
    net::{TcpListener, TcpStream},
    runtime::{self, Handle, Runtime},
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
};

use super::{eventually, in_time};

/// The most that one read takes from a socket.
const CHUNK_BYTES: usize = 1 << 16;

/// The most that a delay line holds: 256 MiB in full chunks, far more than loopback can fill.
const CHUNKS_IN_TRANSIT: usize = 4096;

/// Delayed traffic has a thread of its own, so that a busy caller does not lengthen the delay.
static NETWORK: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_multi_thread();
    builder.worker_threads(1).enable_io().build().unwrap()
});

/// What a connection does with the bytes that reach it.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Forward,
    HoldReplies,
    Discard,
    Close,
}

#[derive(Default)]
struct Controls {
    connections: Vec<watch::Sender<Mode>>,
    /// The next request that holds this text gets no reply.
    doomed_text: Option<String>,
    moved_to: Option<SocketAddr>,
    /// A text in replies, and what takes its place.
    rewrite: Option<(&'static str, &'static str)>,
}

/// Listens on a free loopback port. Dropping it closes every connection.
pub struct Proxy {
    address: SocketAddr,
    controls: Arc<Mutex<Controls>>,
    _listener: JoinSet<()>,
}

impl Proxy {
    pub async fn to(server: SocketAddr) -> Self {
        Self::delayed(server, Duration::ZERO).await
    }

    /// Puts `server` a `round_trip` away, half of it in each direction, at any throughput.
    pub async fn delayed(server: SocketAddr, round_trip: Duration) -> Self {
        let runtime = match round_trip {
            Duration::ZERO => Handle::current(),
            _ => NETWORK.handle().clone(),
        };
        let binding = runtime.spawn(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
        let listener = binding.await.unwrap().unwrap();
        let (address, controls) = (listener.local_addr().unwrap(), Arc::default());
        let mut _listener = JoinSet::new();
        let accepting = accept(listener, server, round_trip, Arc::clone(&controls));
        _listener.spawn_on(accepting, &runtime);
        Self {
            address,
            controls,
            _listener,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// As when a DNS name moves: the open connections stay where they are.
    pub fn lead_new_connections_to(&self, server: SocketAddr) {
        self.controls.lock().unwrap().moved_to = Some(server);
    }

    pub fn rewrite_replies(&self, from: &'static str, to: &'static str) {
        self.controls.lock().unwrap().rewrite = Some((from, to));
    }

    /// Delivers the next request that holds `text`, then hangs up in place of the reply.
    pub fn lose_reply_to(&self, text: &str) {
        self.controls.lock().unwrap().doomed_text = Some(text.to_owned());
    }

    /// Waits until the request that [`Self::lose_reply_to`] named has come.
    pub async fn wait_for_loss(&self) {
        let has_come = async || self.controls.lock().unwrap().doomed_text.is_none();
        eventually("a reply is lost", has_come).await;
    }

    /// The open connections stay open and carry nothing more. New ones work.
    pub fn silence_connections(&self) {
        self.switch_connections(Mode::Discard);
    }

    /// The open connections deliver requests, and keep the replies back. New ones work.
    pub fn hold_replies(&self) {
        self.switch_connections(Mode::HoldReplies);
    }

    pub fn release_replies(&self) {
        self.switch_connections(Mode::Forward);
    }

    fn switch_connections(&self, mode: Mode) {
        for connection in &self.controls.lock().unwrap().connections {
            connection.send_replace(mode);
        }
    }

    /// Closes the open connections, and waits until their clients have noticed. New ones work.
    pub async fn close_connections(&self) {
        let connections = std::mem::take(&mut self.controls.lock().unwrap().connections);
        for connection in connections {
            connection.send_replace(Mode::Close);
            in_time("the client hangs up too", connection.closed()).await;
        }
    }
}

async fn accept(
    listener: TcpListener,
    server: SocketAddr,
    round_trip: Duration,
    controls: Arc<Mutex<Controls>>,
) {
    let mut relays = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let (switch, mode) = watch::channel(Mode::Forward);
        controls.lock().unwrap().connections.push(switch);
        let server = controls.lock().unwrap().moved_to.unwrap_or(server);
        let controls = Arc::clone(&controls);
        relays.spawn(connect(client, server, round_trip, mode, controls));
    }
}

async fn connect(
    client: TcpStream,
    server: SocketAddr,
    round_trip: Duration,
    mode: watch::Receiver<Mode>,
    controls: Arc<Mutex<Controls>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    if round_trip.is_zero() {
        return relay(client, server, mode, controls).await;
    }
    let (near_end, far_end) = duplex(CHUNK_BYTES);
    let ((requests, to_client), (replies, to_server)) = (split(far_end), server.split());
    let (relayed, ..) = tokio::join!(
        relay(client, near_end, mode, controls),
        delay_line(requests, to_server, round_trip / 2),
        delay_line(replies, to_client, round_trip / 2),
    );
    relayed
}

/// Passes each chunk on `delay` after it came, and goes on reading meanwhile.
async fn delay_line(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    delay: Duration,
) -> io::Result<()> {
    let (line, mut in_transit) = mpsc::channel(CHUNKS_IN_TRANSIT);
    let take = async move {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            let chunk = (Instant::now() + delay, buffer[..length].to_vec());
            line.send(chunk).await.map_err(io::Error::other)?;
        }
        Ok(())
    };
    let deliver = async {
        while let Some((due, chunk)) = in_transit.recv().await {
            if Instant::now() < due {
                // Tokio's timer rounds up to a whole millisecond. A thread's is late by about 0.2 ms.
                spawn_blocking(move || thread::sleep(due - Instant::now())).await?;
            }
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(take, deliver).map(drop)
}

async fn relay(
    mut client: TcpStream,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
    mut mode: watch::Receiver<Mode>,
    controls: Arc<Mutex<Controls>>,
) -> io::Result<()> {
    let (mut request, mut reply) = (vec![0; CHUNK_BYTES], vec![0; CHUNK_BYTES]);
    loop {
        let current = *mode.borrow_and_update();
        if current == Mode::Close {
            // Dropping is not enough: a process that another test is starting holds a copy of the socket.
            client.shutdown().await?;
            return copy(&mut client, &mut sink()).await.map(drop);
        }
        tokio::select! {
            biased;
            changed = mode.changed() => changed.map_err(io::Error::other)?,
            length = client.read(&mut request) => {
                let request = &request[..length?];
                if request.is_empty() {
                    return Ok(());
                }
                if current != Mode::Discard {
                    server.write_all(request).await?;
                    if is_doomed(request, &controls) {
                        // Redis hangs up once it has run all that it got, and only then does the client learn.
                        server.shutdown().await?;
                        return copy(&mut server, &mut sink()).await.map(drop);
                    }
                }
            }
            length = server.read(&mut reply), if current == Mode::Forward => {
                let reply = &reply[..length?];
                if reply.is_empty() {
                    return Ok(());
                }
                let rewrite = controls.lock().unwrap().rewrite;
                match rewrite.zip(rewrite.and_then(|_| str::from_utf8(reply).ok())) {
                    Some(((from, to), text)) => client.write_all(text.replace(from, to).as_bytes()).await?,
                    None => client.write_all(reply).await?,
                }
            }
        }
    }
}

fn is_doomed(request: &[u8], controls: &Mutex<Controls>) -> bool {
    let is_in_request = |text: &mut String| String::from_utf8_lossy(request).contains(&**text);
    controls
        .lock()
        .unwrap()
        .doomed_text
        .take_if(is_in_request)
        .is_some()
}
