//! Response bodies, whose bytes stay counted until they have been written to the peer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::{BufMut, Bytes};
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use http::{HeaderValue, header::CONTENT_TYPE};
use http_body::{Body as HttpBody, Frame};
use http_body_util::StreamBody;
use prost::Message;
use tonic::{Status, body::Body};

use super::inbound::PREFIX;
use crate::{
    capacity::{Account, Admission, Charge},
    error::{Error, Result},
};

pub type Response = http::Response<Body>;

/// A stream gathers ready messages into frames of about this size.
const FRAME: usize = 32 << 10;

/// The answer to a unary call, which keeps its place among the calls until the peer has taken it.
pub fn reply(message: impl Message, admission: Admission) -> Response {
    let mut frame = Vec::new();
    append(&message, &mut frame);
    let account = admission.account();
    let data = counted(frame, account.charge(), (account.transfer(), admission));
    let frames = [Frame::data(data), success()].map(Ok::<_, Status>);
    grpc(Body::new(StreamBody::new(stream::iter(frames))))
}

/// Each frame has a buffer of its own. tonic's encoder has one for the whole stream, which never
/// shrinks, so every idle subscriber would keep room for the largest message that it ever got.
pub fn replies<M: Message + 'static>(
    messages: impl Stream<Item = Result<M>> + Send + 'static,
    account: Arc<Account>,
) -> Response {
    let start = (Box::pin(messages), account, None);
    let frames = stream::unfold(Some(start), async |state| {
        let (mut messages, account, mut end) = state?;
        let mut frame = Vec::new();
        while end.is_none() && frame.len() < FRAME {
            let next = match messages.next().now_or_never() {
                Some(next) => next,
                None if frame.is_empty() => messages.next().await,
                None => break,
            };
            match next {
                Some(Ok(message)) => append(&message, &mut frame),
                Some(Err(error)) => end = Some(Status::from(error)),
                None => end = Some(Status::ok("")),
            }
        }
        match end {
            Some(status) if frame.is_empty() => Some((trailers(&status), None)),
            end => {
                let data = counted(frame, account.charge(), account.transfer());
                Some((Ok(Frame::data(data)), Some((messages, account, end))))
            }
        }
    });
    grpc(Body::new(StreamBody::new(frames.fuse())))
}

/// Uncompressed, after its length.
fn append(message: &impl Message, frame: &mut Vec<u8>) {
    let size = message.encoded_len();
    frame.reserve(PREFIX + size);
    frame.put_u8(0);
    frame.put_u32(size as u32);
    message
        .encode(frame)
        .expect("a Vec has room for any message");
}

fn success() -> Frame<Bytes> {
    let ok = (Status::GRPC_STATUS, HeaderValue::from_static("0"));
    Frame::trailers(http::HeaderMap::from_iter([ok]))
}

fn trailers(status: &Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = http::HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}

pub fn failure(error: Error) -> Response {
    Status::from(error).into_http()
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

fn grpc(body: Body) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// The same bytes, which hold on to `charge` and `also` for as long as anything holds on to them.
fn counted<T: Send + 'static>(bytes: Vec<u8>, mut charge: Charge, also: T) -> Bytes {
    struct Owner<T> {
        bytes: Vec<u8>,
        _kept: T,
    }
    impl<T> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    charge.add(bytes.len());
    Bytes::from_owner(Owner {
        bytes,
        _kept: (charge, also),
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
                Poll::Ready(Some(trailers(&error.into())))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
