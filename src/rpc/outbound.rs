//! Response bodies, whose bytes stay counted until they have been written to the peer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use http::{HeaderValue, header::CONTENT_TYPE};
use http_body::{Body as HttpBody, Frame};
use http_body_util::BodyExt;
use prost::Message;
use tonic::{
    Status,
    body::Body,
    codec::{BufferSettings, EncodeBody},
};
use tonic_prost::ProstEncoder;

use crate::{
    capacity::{Account, Admission, Charge, Transfer},
    error::{Error, Result},
};

pub type Response = http::Response<Body>;

/// The encoder reserves what each message needs, so it starts with no more than a small one takes.
const BUFFER: usize = 256;
/// A stream gathers ready messages into frames of about this size.
const FRAME: usize = 32 << 10;

/// The answer to a unary call, which keeps its place among the calls until the peer has taken it.
pub fn reply<M: Message + 'static>(message: M, admission: Admission) -> Response {
    let account = admission.account();
    let mut kept = Some((account.charge(), (account.transfer(), admission)));
    let body = encode(stream::iter([Ok(message)])).map_frame(move |frame| {
        frame.map_data(|bytes| match kept.take() {
            Some((charge, call)) => counted::<(Transfer, Admission)>(bytes, charge, call),
            None => bytes,
        })
    });
    grpc(Body::new(body))
}

pub fn replies<M: Message + 'static>(
    messages: impl Stream<Item = Result<M>> + Send + 'static,
    account: Arc<Account>,
) -> Response {
    let body = encode(messages.map(|message| message.map_err(Status::from)));
    grpc(Body::new(body.map_frame(move |frame| {
        frame.map_data(|bytes| counted(bytes, account.charge(), ()))
    })))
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

fn encode<M: Message, S: Stream<Item = Result<M, Status>>>(
    messages: S,
) -> EncodeBody<ProstEncoder<M>, S> {
    let encoder = ProstEncoder::new(BufferSettings::new(BUFFER, FRAME));
    EncodeBody::new_server(encoder, messages, None, Default::default(), None)
}

fn grpc(body: Body) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// The same bytes, which hold on to `charge` and `also` for as long as anything holds on to them.
fn counted<T: Send + 'static>(bytes: Bytes, mut charge: Charge, also: T) -> Bytes {
    struct Owner<T> {
        bytes: Bytes,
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
                let mut trailers = http::HeaderMap::new();
                Poll::Ready(Some(
                    Status::from(error)
                        .add_header(&mut trailers)
                        .map(|()| Frame::trailers(trailers)),
                ))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
