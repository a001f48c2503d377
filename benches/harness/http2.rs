//! gRPC straight on `h2`. It sends messages that were encoded beforehand, at a fraction of the CPU
//! that a generated client would take from the servers. An error is the reason why a call failed.

use std::net::SocketAddr;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::{
    RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{HeaderMap, Method, Request, Uri};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};
use tonic_types::StatusExt;

/// So wide that flow control never holds a server back.
const WINDOW: u32 = 1 << 28;

pub const DEADLINE_EXCEEDED: &str = "DEADLINE_EXCEEDED";

pub struct Connection {
    sender: SendRequest<Bytes>,
    _driver: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Connection {
    pub async fn open(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            // Replies to calls that were given up are no reason to hang up, however many.
            .max_local_error_reset_streams(None)
            .handshake(socket)
            .await
            .unwrap();
        let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
        Self { sender, _driver }
    }

    pub fn stream(
        &self,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Result<(SendStream<Bytes>, Replies), String> {
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = headers.clone();
        let sent = self.sender.clone().send_request(request, false);
        let (head, requests) = sent.map_err(broken)?;
        let replies = Replies {
            head,
            body: None,
            unread: Bytes::new(),
        };
        Ok((requests, replies))
    }

    pub async fn unary(
        &self,
        uri: &Uri,
        headers: &HeaderMap,
        frame: Bytes,
    ) -> Result<Bytes, String> {
        let (mut requests, mut replies) = self.stream(uri, headers)?;
        requests.send_data(frame, true).map_err(broken)?;
        let reply = replies.next().await?;
        assert!(replies.chunk().await?.is_none(), "more than one reply");
        Ok(reply)
    }
}

pub struct Replies {
    head: ResponseFuture,
    body: Option<RecvStream>,
    unread: Bytes,
}

impl Replies {
    pub async fn next(&mut self) -> Result<Bytes, String> {
        let length = self.take(5).await?.slice(1..).get_u32();
        self.take(length as usize).await
    }

    /// Copies only what spans chunks.
    async fn take(&mut self, length: usize) -> Result<Bytes, String> {
        let mut whole = BytesMut::new();
        while whole.len() + self.unread.len() < length {
            if !self.unread.is_empty() {
                whole.reserve(length - whole.len());
                whole.put_slice(&self.unread);
            }
            self.unread = self.chunk().await?.expect("the reply ended early");
        }
        let last = self.unread.split_to(length - whole.len());
        if whole.is_empty() {
            return Ok(last);
        }
        whole.put_slice(&last);
        Ok(whole.freeze())
    }

    /// `None` once the call has ended with status OK.
    async fn chunk(&mut self) -> Result<Option<Bytes>, String> {
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let (head, body) = (&mut self.head).await.map_err(broken)?.into_parts();
                if head.headers.contains_key("grpc-status") {
                    return ending(&head.headers).map(|()| None);
                }
                self.body.insert(body)
            }
        };
        if let Some(chunk) = body.data().await.transpose().map_err(broken)? {
            let released = body.flow_control().release_capacity(chunk.len());
            return released.map(|()| Some(chunk)).map_err(broken);
        }
        let trailers = body.trailers().await.map_err(broken)?;
        ending(&trailers.unwrap_or_default()).map(|()| None)
    }
}

fn ending(trailers: &HeaderMap) -> Result<(), String> {
    if trailers.get("grpc-status").is_some_and(|code| code == "0") {
        return Ok(());
    }
    let status = Status::from_header_map(trailers).expect("every answer has a status");
    Err(reason(&status))
}

/// Tallybox's own name for the failure, or else gRPC's.
pub fn reason(status: &Status) -> String {
    match (status.get_details_error_info(), status.code()) {
        (Some(info), _) => info.reason,
        (None, Code::DeadlineExceeded) => DEADLINE_EXCEEDED.to_owned(),
        (None, code) => format!("{code:?}"),
    }
}

pub fn broken(error: h2::Error) -> String {
    error.to_string()
}
