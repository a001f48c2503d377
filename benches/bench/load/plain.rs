//! Gets without gRPC, one at a time on each connection: from Webdis, or from Redis itself.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
};

use super::{Load, Shape, calling};
use crate::{servers::NAMESPACE, work::Workload};

#[derive(Clone, Copy)]
pub enum Protocol {
    Http,
    Resp,
}

impl Protocol {
    fn request(self, key: &str) -> String {
        match self {
            Self::Http => format!("GET /GET/{key}.txt HTTP/1.1\r\nHost: localhost\r\n\r\n"),
            Self::Resp => format!("*2\r\n$3\r\nGET\r\n${}\r\n{key}\r\n", key.len()),
        }
    }

    /// How a hit starts, and how it ends.
    fn reply(self, value: &[u8]) -> (Vec<u8>, Vec<u8>) {
        match self {
            Self::Http => ("HTTP/1.1 200".into(), [b"\r\n\r\n", value].concat()),
            Self::Resp => (
                format!("${}", value.len()).into(),
                [value, b"\r\n"].concat(),
            ),
        }
    }
}

pub async fn gets(
    address: SocketAddr,
    protocol: Protocol,
    workload: Workload,
    shape: Shape,
) -> Result<impl Load> {
    let keys = workload.draws().into_iter().map(|draw| draw.key());
    let request = |key| protocol.request(&format!("{NAMESPACE}{key}"));
    let requests: Vec<_> = keys.map(request).collect();
    let (start, end) = protocol.reply(&workload.input(0).value());

    let mut connections = Vec::new();
    for _ in 0..shape.lanes() {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        connections.push(Mutex::new((socket, Vec::with_capacity(1024))));
    }
    Ok(calling(shape, async move |turn| {
        let (socket, reply) = &mut *turn.connection(&connections).lock().await;
        let (_, request) = turn.request(&requests);
        socket.write_all(request.as_bytes()).await?;
        reply.clear();
        while !reply.ends_with(&end) {
            ensure!(socket.read_buf(reply).await? > 0, "the connection closed");
            let may_be_hit = reply.iter().zip(&start).all(|(got, wanted)| got == wanted);
            ensure!(may_be_hit, "wrong reply: {}", reply.escape_ascii());
        }
        Ok(1)
    }))
}
