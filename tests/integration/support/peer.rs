//! A bare HTTP/2 client, for what a gRPC library would not do: call any path, or stop halfway.

use std::net::SocketAddr;

use bytes::{BufMut, Bytes};
use h2::{
    SendStream,
    client::{ResponseFuture, SendRequest},
};
use prost::Message;
use tokio::{net::TcpStream, task::JoinHandle};
use tonic::{Code, Status};

use super::in_time;

/// One connection. Dropping it hangs up.
pub struct Peer {
    sender: SendRequest<Bytes>,
    driver: JoinHandle<()>,
}

impl Peer {
    pub async fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        // h2 hangs up on more unread small frames than the connection's window pays for.
        let mut settings = h2::client::Builder::new();
        settings.initial_connection_window_size(16 << 20);
        let (sender, connection) = settings.handshake(socket).await.unwrap();
        let driver = tokio::spawn(async move { _ = connection.await });
        Self { sender, driver }
    }

    /// Sends the headers of a call. A bare `method` is one of `CacheService`.
    pub fn open(
        &self,
        method: &str,
        headers: &[(&str, &str)],
    ) -> Result<(Answer, SendStream<Bytes>), h2::Error> {
        let service = if method.contains('/') {
            ""
        } else {
            "tallybox.v1.CacheService/"
        };
        let mut request = http::Request::post(format!("http://localhost/{service}{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let (response, body) = self
            .sender
            .clone()
            .send_request(request.body(()).unwrap(), false)?;
        Ok((Answer(response), body))
    }

    /// Sends a whole call, whose `body` comes from [`framed`].
    pub fn send(
        &self,
        method: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Result<Answer, h2::Error> {
        let (answer, mut stream) = self.open(method, headers)?;
        stream.send_data(body, true)?;
        Ok(answer)
    }

    /// Makes a call, and reads its answer to the end.
    pub async fn call(
        &self,
        method: &str,
        headers: &[(&str, &str)],
        request: &impl Message,
    ) -> Result<(), Status> {
        let answer = self.send(method, headers, framed(request)).unwrap();
        in_time(method, answer.outcome()).await
    }

    /// Sends a request that is not gRPC.
    pub async fn http_status(&self, request: http::request::Builder) -> http::StatusCode {
        let sent = self
            .sender
            .clone()
            .send_request(request.body(()).unwrap(), true);
        in_time("an answer", sent.unwrap().0)
            .await
            .unwrap()
            .status()
    }

    /// How many streams the server allows at once, as far as it has said.
    pub fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams()
    }

    pub fn is_closed(&self) -> bool {
        self.driver.is_finished()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

/// An answer that nobody reads until asked to. Dropping it cancels the call.
pub struct Answer(ResponseFuture);

impl Answer {
    /// Reads to the end. A broken stream or connection is UNAVAILABLE, with no `ErrorInfo`.
    pub async fn outcome(self) -> Result<(), Status> {
        let read = async {
            let (head, mut body) = self.0.await?.into_parts();
            while let Some(data) = body.data().await {
                body.flow_control().release_capacity(data?.len())?;
            }
            Ok::<_, h2::Error>(body.trailers().await?.unwrap_or(head.headers))
        };
        let trailers = read
            .await
            .map_err(|error| Status::unavailable(error.to_string()))?;
        let status = Status::from_header_map(&trailers).expect("every answer has a status");
        if status.code() == Code::Ok {
            Ok(())
        } else {
            Err(status)
        }
    }
}

/// A message as gRPC sends it.
pub fn framed(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut frame).unwrap();
    frame.into()
}
