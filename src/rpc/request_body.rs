//! Watches a request as tonic reads it, to count its bytes and to notice a peer that stalls.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame};
use hyper::body::Incoming;
use tonic::Status;

use crate::engine::{Call, Transfer};

/// The compression flag and the length that gRPC puts before each message.
const PREFIX: usize = 5;

pub struct RequestBody {
    body: Incoming,
    call: Arc<Call>,
    is_stream: bool,
    /// Set while the peer owes the rest of a message, or the end of a unary request.
    owed: Option<Transfer>,
    /// How much of the current message has come, and its length as far as its prefix has.
    arrived: usize,
    length: u32,
}

impl RequestBody {
    pub fn new(body: Incoming, call: Arc<Call>, is_stream: bool) -> Self {
        Self {
            owed: (!is_stream).then(|| call.session.transfers.begin()),
            body,
            call,
            is_stream,
            arrived: 0,
            length: 0,
        }
    }

    fn follow(&mut self, mut data: &[u8]) {
        while let Some(byte) = data.first() {
            let step = match self.arrived.checked_sub(PREFIX) {
                Some(content) => (self.length as usize - content).min(data.len()),
                None => {
                    self.length = self.length << 8 | u32::from(*byte);
                    1
                }
            };
            (self.arrived, data) = (self.arrived + step, &data[step..]);
            if self.arrived == PREFIX + self.length as usize {
                (self.arrived, self.length) = (0, 0);
                self.owed.take_if(|_| self.is_stream);
            }
        }
        if self.arrived > 0 {
            (self.owed).get_or_insert_with(|| self.call.session.transfers.begin());
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(context)) else {
            self.owed = None;
            return Poll::Ready(None);
        };
        let frame = frame.map_err(|error| Status::from_error(error.into()))?;
        if let Some(data) = frame.data_ref() {
            let buffered = self.arrived + data.len();
            (self.call.buffer_request(buffered)).map_err(|error| self.call.fail(error))?;
            self.follow(data);
        }
        Poll::Ready(Some(Ok(frame)))
    }
}
