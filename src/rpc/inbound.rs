//! Request messages: read within the size limit, counted while they are held, and decoded.

use std::{
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame};
use hyper::body::Incoming;
use parking_lot::Mutex;
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, decode_key, skip_field},
};
use tonic::{
    Code, Status, Streaming,
    codec::{BufferSettings, DecodeBuf, Decoder},
};

use crate::{
    capacity::Charge,
    engine::Call,
    error::{Error, Result},
};

/// Most requests fit; tonic's default would have every call allocate 8 KiB.
const BUFFER: usize = 256;

/// Up to this many times `max_items`, a list is left to its operation, whose error names it.
const LISTS_SLACK: usize = 8;

pub struct Inbound<M> {
    messages: Streaming<Result<M>>,
    held: Arc<Mutex<Held>>,
    size_limit: usize,
}

struct Held {
    charge: Charge,
    /// Set if the body was cut short for lack of room.
    refusal: Option<Error>,
}

impl<M: Message + Default + 'static> Inbound<M> {
    pub fn new(call: &Call, body: Incoming) -> Self {
        let limits = &call.engine().config.settings.limits;
        let held = Arc::new(Mutex::new(Held {
            charge: call.session.account.charge(),
            refusal: None,
        }));
        let most_fields = limits.max_items.max(limits.max_transaction_operations) * LISTS_SLACK;
        let decoder = MessageDecoder {
            most_fields,
            message: PhantomData,
        };
        let size_limit = limits.max_request_size;
        let messages = Streaming::new_request(
            decoder,
            Counted {
                body,
                held: held.clone(),
            },
            None,
            Some(size_limit),
        );
        Self {
            messages,
            held,
            size_limit,
        }
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<Option<M>> {
        match self.messages.message().await {
            Ok(message) => message.transpose(),
            Err(status) if status.code() == Code::OutOfRange => {
                Err(Error::RequestTooLarge(self.size_limit))
            }
            Err(status) => Err(self
                .held
                .lock()
                .refusal
                .take()
                .unwrap_or_else(|| unreadable(status.message()))),
        }
    }

    /// The message of a call that takes just one.
    pub async fn only(&mut self) -> Result<M> {
        match (self.next().await?, self.next().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Error::invalid("request", "must be exactly one message")),
        }
    }

    /// The bytes read since the last `release`.
    pub fn held(&self) -> usize {
        self.held.lock().charge.bytes()
    }

    /// Says that the messages taken so far are no longer in memory.
    pub fn release(&self) {
        self.held.lock().charge.clear();
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid("request", format!("could not be read: {cause}"))
}

struct Counted {
    body: Incoming,
    held: Arc<Mutex<Held>>,
}

impl Body for Counted {
    type Data = Bytes;
    type Error = tonic::codegen::StdError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame
            .as_ref()
            .and_then(|frame| frame.as_ref().ok()?.data_ref())
        {
            let mut held = self.held.lock();
            if let Err(error) = held.charge.try_add(data.len()) {
                held.refusal = Some(error.clone());
                return Poll::Ready(Some(Err(error.into())));
            }
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }
}

struct MessageDecoder<M> {
    most_fields: usize,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> MessageDecoder<M> {
    fn read(&self, bytes: Bytes) -> Result<M> {
        // Two bytes on the wire make an empty operation, which takes a hundred times that in
        // memory. So a list that is far too long is refused before it is built.
        if bytes.len() > 2 * self.most_fields
            && count_fields(&bytes).map_err(unreadable)? > self.most_fields
        {
            return Err(Error::PastLimit {
                field: "request",
                setting: "max_items",
                limit: self.most_fields / LISTS_SLACK,
            });
        }
        M::decode(bytes).map_err(unreadable)
    }
}

fn count_fields(mut message: &[u8]) -> Result<usize, DecodeError> {
    let mut count = 0;
    while !message.is_empty() {
        let (tag, wire_type) = decode_key(&mut message)?;
        skip_field(wire_type, tag, &mut message, DecodeContext::default())?;
        count += 1;
    }
    Ok(count)
}

impl<M: Message + Default> Decoder for MessageDecoder<M> {
    type Item = Result<M>;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Self::Item>, Status> {
        Ok(Some(self.read(source.copy_to_bytes(source.remaining()))))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER, BUFFER)
    }
}
