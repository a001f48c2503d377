//! Request messages: read within the size limit, counted while they are held, and decoded.

use std::{
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame};
use hyper::body::Incoming;
use parking_lot::Mutex;
use prost::Message;
use tonic::{
    Code, Status, Streaming,
    codec::{BufferSettings, DecodeBuf, Decoder},
};

use super::census::Census;
use crate::{
    capacity::{Account, Charge, Transfer},
    engine::Call,
    error::{Error, Result},
};

/// Most requests fit; tonic's default would have every call allocate 8 KiB.
const BUFFER: usize = 256;

/// The flag and length that gRPC puts before each message.
pub const PREFIX: usize = 5;

/// A stream that has read more than this gives up its buffer between messages.
const LARGEST_KEPT: usize = 16 << 10;

pub struct Inbound<M> {
    messages: Streaming<(usize, Result<M>)>,
    source: Arc<Mutex<Source>>,
    size_limit: usize,
    census: Census,
    read_since_reset: usize,
}

struct Source {
    body: Incoming,
    account: Arc<Account>,
    charge: Charge,
    /// Bytes received of messages not yet taken.
    buffered: usize,
    /// Set while the rest of a message is awaited.
    unfinished: Option<Transfer>,
    /// Set if the body was cut short for lack of room.
    refusal: Option<Error>,
}

impl<M: Message + Default + 'static> Inbound<M> {
    pub fn new(call: &Call, body: Incoming) -> Self {
        let limits = &call.engine().config.settings.limits;
        let account = call.session.account.clone();
        let source = Arc::new(Mutex::new(Source {
            body,
            charge: account.charge(),
            account,
            buffered: 0,
            unfinished: None,
            refusal: None,
        }));
        let census = Census::new(call.rpc, limits);
        Self::reading(source, limits.max_request_size, census)
    }

    fn reading(source: Arc<Mutex<Source>>, size_limit: usize, census: Census) -> Self {
        let decoder = MessageDecoder {
            census,
            message: PhantomData,
        };
        let body = Counted(source.clone());
        Self {
            messages: Streaming::new_request(decoder, body, None, Some(size_limit)),
            source,
            size_limit,
            census,
            read_since_reset: 0,
        }
    }

    /// The next message, and its size on the wire. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<(usize, M)>> {
        match self.messages.message().await {
            Ok(None) => Ok(None),
            Ok(Some((size, message))) => {
                let mut source = self.source.lock();
                source.buffered -= PREFIX + size;
                source.unfinished = None;
                Ok(Some((PREFIX + size, message?)))
            }
            Err(status) if status.code() == Code::OutOfRange => {
                Err(Error::RequestTooLarge(self.size_limit))
            }
            Err(status) => {
                let refusal = self.source.lock().refusal.take();
                Err(refusal.unwrap_or_else(|| unreadable(status.message())))
            }
        }
    }

    /// The message of a call that takes just one.
    pub async fn only(&mut self) -> Result<M> {
        match (self.next().await?, self.next().await?) {
            (Some((_, message)), None) => Ok(message),
            _ => Err(Error::invalid("request", "must be exactly one message")),
        }
    }

    /// Says that messages of this size in all are no longer in memory.
    pub fn release(&mut self, size: usize) {
        let mut source = self.source.lock();
        drop(source.charge.split_off(size));
        self.read_since_reset += size;
        let buffered = source.buffered;
        drop(source);
        // tonic's buffer never shrinks, so an idle stream would keep room for its largest message.
        if self.read_since_reset > LARGEST_KEPT && buffered == 0 {
            *self = Self::reading(self.source.clone(), self.size_limit, self.census);
        }
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid("request", format!("could not be read: {cause}"))
}

struct Counted(Arc<Mutex<Source>>);

impl Body for Counted {
    type Data = Bytes;
    type Error = tonic::codegen::StdError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let source = &mut *self.0.lock();
        let Poll::Ready(frame) = Pin::new(&mut source.body).poll_frame(context) else {
            if source.buffered > 0 {
                source
                    .unfinished
                    .get_or_insert_with(|| source.account.transfer());
            }
            return Poll::Pending;
        };
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
        {
            if let Err(error) = source.charge.try_add(data.len()) {
                source.refusal = Some(error.clone());
                return Poll::Ready(Some(Err(error.into())));
            }
            source.buffered += data.len();
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }
}

struct MessageDecoder<M> {
    census: Census,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> MessageDecoder<M> {
    fn read(&self, bytes: Bytes) -> Result<M> {
        self.census.check(&bytes)?;
        M::decode(bytes).map_err(unreadable)
    }
}

impl<M: Message + Default> Decoder for MessageDecoder<M> {
    /// With its size on the wire.
    type Item = (usize, Result<M>);
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Self::Item>, Status> {
        let size = source.remaining();
        Ok(Some((size, self.read(source.copy_to_bytes(size)))))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER, BUFFER)
    }
}
