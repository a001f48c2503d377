//! gRPC straight on `h2`. It sends messages that were encoded beforehand, at a fraction of the CPU
//! that a generated client would take from the servers.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::{
    RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use tokio::{net::TcpStream, task::spawn_local};

/// So wide that flow control never holds a server back.
const WINDOW: u32 = 1 << 28;

/// A message with its length prefix.
pub fn frame(message: Vec<u8>) -> Bytes {
    let length = (message.len() as u32).to_be_bytes();
    [&[0], &length[..], &message].concat().into()
}

pub struct Connection {
    sender: SendRequest<Bytes>,
    headers: HeaderMap,
}

impl Connection {
    pub async fn open(address: SocketAddr, token: Option<&str>) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .handshake(socket)
            .await?;
        spawn_local(connection);

        let mut headers = HeaderMap::from_iter([
            (
                header::CONTENT_TYPE,
                HeaderValue::from_static("application/grpc"),
            ),
            (header::TE, HeaderValue::from_static("trailers")),
        ]);
        if let Some(token) = token {
            headers.insert(header::AUTHORIZATION, format!("Bearer {token}").parse()?);
        }
        Ok(Self { sender, headers })
    }

    pub fn stream(&self, uri: &Uri) -> Result<(SendStream<Bytes>, Replies)> {
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = self.headers.clone();
        let (head, requests) = self.sender.clone().send_request(request, false)?;
        let replies = Replies {
            head,
            body: None,
            unread: Bytes::new(),
        };
        Ok((requests, replies))
    }

    pub async fn unary(&self, uri: &Uri, frame: &Bytes) -> Result<Bytes> {
        let (mut requests, mut replies) = self.stream(uri)?;
        requests.send_data(frame.clone(), true)?;
        let reply = replies.next().await?;
        ensure!(replies.chunk().await?.is_none(), "more than one reply");
        Ok(reply)
    }
}

pub struct Replies {
    head: ResponseFuture,
    body: Option<RecvStream>,
    unread: Bytes,
}

impl Replies {
    pub async fn next(&mut self) -> Result<Bytes> {
        let length = self.take(5).await?.slice(1..).get_u32();
        self.take(length as usize).await
    }

    /// Copies only what spans chunks.
    async fn take(&mut self, length: usize) -> Result<Bytes> {
        let mut whole = BytesMut::new();
        while whole.len() + self.unread.len() < length {
            if !self.unread.is_empty() {
                whole.reserve(length - whole.len());
                whole.put_slice(&self.unread);
            }
            self.unread = self.chunk().await?.context("the reply ended early")?;
        }
        let last = self.unread.split_to(length - whole.len());
        if whole.is_empty() {
            return Ok(last);
        }
        whole.put_slice(&last);
        Ok(whole.freeze())
    }

    /// `None` once the call has ended with status OK.
    async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let (head, body) = (&mut self.head).await?.into_parts();
                ensure!(!body.is_end_stream(), "no reply: {:?}", head.headers);
                self.body.insert(body)
            }
        };
        if let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            return Ok(Some(chunk));
        }
        match body.trailers().await? {
            Some(trailers) if trailers.get("grpc-status").is_some_and(|it| it == "0") => Ok(None),
            trailers => bail!("the call failed: {trailers:?}"),
        }
    }
}
