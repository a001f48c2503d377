//! Response bodies, whose bytes stay counted until they have been written to the peer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http_body::{Body as HttpBody, Frame};
use tonic::{Status, body::Body};

use super::Response;
use crate::{
    capacity::Charge,
    engine::{Call, Transfer},
    error::Error,
};

type Polled = Poll<Option<Result<Frame<Bytes>, Status>>>;

pub struct ResponseBody {
    body: Body,
    call: Arc<Call>,
    is_stream: bool,
    first: Polled,
}

/// Bytes on their way to the peer. Their call keeps its place until the peer has taken them.
struct Unwritten {
    bytes: Bytes,
    _held: (Charge, Transfer, Arc<Call>),
}

impl ResponseBody {
    pub fn new(body: Body, call: Arc<Call>, is_stream: bool) -> Self {
        let mut this = Self {
            body,
            call,
            is_stream,
            first: Poll::Pending,
        };
        // hyper asks for a frame only once the peer has room, and until then it would not be counted.
        if !is_stream {
            this.first = this.poll_counted(&mut Context::from_waker(Waker::noop()));
        }
        this
    }

    fn poll_counted(&mut self, context: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let count = |bytes: Bytes| {
            let call = &self.call;
            let held = (
                call.sending(bytes.len(), self.is_stream),
                call.session.transfers.begin(),
            );
            Bytes::from_owner(Unwritten {
                bytes,
                _held: (held.0, held.1, call.clone()),
            })
        };
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(count))))
    }
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        match std::mem::replace(&mut self.first, Poll::Pending) {
            Poll::Pending => self.poll_counted(context),
            first => first,
        }
    }
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Ends a response that would otherwise stream for ever, once it has nothing ready to say.
pub fn until(response: Response, end: impl Future<Output = Error> + Send + 'static) -> Response {
    response.map(|body| {
        Body::new(Until {
            body,
            end: Some(end.boxed()),
        })
    })
}

struct Until {
    body: Body,
    end: Option<BoxFuture<'static, Error>>,
}

impl HttpBody for Until {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, end } = &mut *self;
        let Some(ending) = end else {
            return Poll::Ready(None);
        };
        // Polled first, so that whatever was said before the end came is found by the poll below.
        let ended = ending.poll_unpin(context);
        let frame = Pin::new(body).poll_frame(context);
        match (frame, ended) {
            (frame, Poll::Pending) => frame,
            (Poll::Ready(frame), Poll::Ready(error)) => {
                *end = Some(std::future::ready(error).boxed());
                Poll::Ready(frame)
            }
            (Poll::Pending, Poll::Ready(error)) => {
                *end = None;
                let mut trailers = http::HeaderMap::new();
                let written = Status::from(error).add_header(&mut trailers);
                Poll::Ready(Some(written.map(|()| Frame::trailers(trailers))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
