//! Request messages: read within the size limit, counted while they are held, and decoded.

use std::{marker::PhantomData, mem};

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::Message;

use super::census::Census;
use crate::{
    capacity::{Charge, Transfer},
    engine::Call,
    error::{Error, Result},
};

/// The compression flag and the length that gRPC puts before each message.
pub const PREFIX: usize = 5;

/// tonic's own reader counts nothing, and keeps room for the largest message that a stream ever had.
pub struct Inbound<M> {
    body: Incoming,
    /// What has come of the messages not yet taken.
    received: BytesMut,
    charge: Charge,
    /// Set while the rest of a message is awaited.
    unfinished: Option<Transfer>,
    size_limit: usize,
    census: Census,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> Inbound<M> {
    pub fn new(call: &Call, body: Incoming) -> Self {
        let limits = &call.engine().config.settings.limits;
        Self {
            body,
            received: BytesMut::new(),
            charge: call.session.account.charge(),
            unfinished: None,
            size_limit: limits.max_request_size,
            census: Census::new(call.rpc, limits),
            message: PhantomData,
        }
    }

    /// The next message, and its size on the wire. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<(usize, M)>> {
        loop {
            if let Some(message) = self.take_whole_message()? {
                self.unfinished = None;
                self.census.check(&message)?;
                let size = PREFIX + message.len();
                return Ok(Some((size, M::decode(message).map_err(unreadable)?)));
            }
            if !self.received.is_empty() {
                let account = self.charge.account();
                self.unfinished.get_or_insert_with(|| account.transfer());
            }
            match self.body.frame().await.transpose().map_err(unreadable)? {
                Some(frame) => {
                    let data = frame.into_data().unwrap_or_default();
                    self.charge.try_add(data.len())?;
                    self.received.extend_from_slice(&data);
                }
                None if self.received.is_empty() => return Ok(None),
                None => return Err(unreadable("it ends in the middle of a message")),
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
        drop(self.charge.split_off(size));
    }

    fn take_whole_message(&mut self) -> Result<Option<Bytes>> {
        let Some(mut prefix) = self.received.get(..PREFIX) else {
            return Ok(None);
        };
        if prefix.get_u8() != 0 {
            return Err(Error::invalid("request", "must not be compressed"));
        }
        let length = prefix.get_u32() as usize;
        if length > self.size_limit {
            return Err(Error::RequestTooLarge(self.size_limit));
        }
        let mut message = match (PREFIX + length).checked_sub(self.received.len()) {
            None => self.received.split_to(PREFIX + length),
            // With its buffer, so that an idle stream holds none.
            Some(0) => mem::take(&mut self.received),
            Some(missing) => {
                self.received.reserve(missing);
                return Ok(None);
            }
        };
        message.advance(PREFIX);
        Ok(Some(message.freeze()))
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid("request", format!("could not be read: {cause}"))
}
