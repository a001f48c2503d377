//! A TCP proxy that misbehaves on request, as a network does.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use super::{eventually, in_time};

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
}

/// Listens on a free loopback port. Dropping it closes every connection.
pub struct Proxy {
    address: SocketAddr,
    controls: Arc<Mutex<Controls>>,
    _listener: JoinSet<()>,
}

impl Proxy {
    pub async fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, controls) = (listener.local_addr().unwrap(), Arc::default());
        let mut _listener = JoinSet::new();
        _listener.spawn(accept(listener, server, Arc::clone(&controls)));
        Self {
            address,
            controls,
            _listener,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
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

async fn accept(listener: TcpListener, server: SocketAddr, controls: Arc<Mutex<Controls>>) {
    let mut relays = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let (switch, mode) = watch::channel(Mode::Forward);
        controls.lock().unwrap().connections.push(switch);
        relays.spawn(relay(client, server, mode, Arc::clone(&controls)));
    }
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    mut mode: watch::Receiver<Mode>,
    controls: Arc<Mutex<Controls>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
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
                client.write_all(reply).await?;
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
