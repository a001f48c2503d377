//! The codec of the generated services: prost, with small buffers and with each request counted.

use std::{marker::PhantomData, sync::Arc};

use bytes::Buf;
use prost::Message;
use tonic::{
    Code, Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use super::items;
use crate::{engine::Call, error::Error};

tokio::task_local! {
    /// The generated services make their codecs with no arguments.
    pub static CALL: Arc<Call>;
}

/// Most messages fit this, and tonic makes room for a larger one. Its own choice is 8 KiB.
const BUFFER: usize = 256;
/// A stream gathers ready messages into frames of about this size, and keeps a buffer to match.
const PIPELINE_FRAME: usize = 32 << 10;
const OTHER_FRAME: usize = 1 << 10;

pub struct CountingCodec<T, U>(PhantomData<(T, U)>);

pub struct ReplyEncoder<T> {
    frame: usize,
    message: PhantomData<T>,
}

pub struct RequestDecoder<U> {
    call: Arc<Call>,
    message: PhantomData<U>,
}

impl<T, U> Default for CountingCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for CountingCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ReplyEncoder<T>;
    type Decoder = RequestDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        let is_pipeline = CALL.with(|call| call.rpc.name == "Pipeline");
        ReplyEncoder {
            frame: if is_pipeline {
                PIPELINE_FRAME
            } else {
                OTHER_FRAME
            },
            message: PhantomData,
        }
    }

    fn decoder(&mut self) -> Self::Decoder {
        RequestDecoder {
            call: CALL.get(),
            message: PhantomData,
        }
    }
}

impl<T: Message> Encoder for ReplyEncoder<T> {
    type Item = T;
    type Error = Status;

    fn encode(&mut self, message: T, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(message.encoded_len());
        message.encode_raw(buffer);
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER, self.frame)
    }
}

impl<U: Message + Default> Decoder for RequestDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let call = &self.call;
        // Only now is the size of a compressed message known.
        (call.received(buffer.remaining()))
            .and_then(|()| items::check(call.rpc.name, call.limits(), buffer.chunk()))
            .and_then(|()| U::decode(buffer).map(Some).map_err(unreadable))
            .map_err(|error| call.fail(error))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER, BUFFER)
    }
}

/// What a failure of tonic's own reading means.
pub fn explain(status: &Status, call: &Call) -> Error {
    let says = |text| status.message().contains(text);
    match status.code() {
        Code::OutOfRange | Code::ResourceExhausted => {
            Error::RequestTooLarge(call.limits().max_request_size)
        }
        Code::Unimplemented => Error::UnknownEncoding,
        _ if says("request message") => Error::invalid("request", "must be exactly one message"),
        _ if says("Unexpected EOF") => unreadable("it ends in the middle of a message"),
        _ if says("compressed-flag") => Error::invalid(
            "request",
            "must not be compressed, unless `grpc-encoding` says how",
        ),
        _ => unreadable(status.message()),
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid("request", format!("could not be read: {cause}"))
}
