//! Holds back what a connection has read until its client's turn. See [`Session::turn`].

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::engine::Session;

/// Bytes are not counted until their call runs, so a connection reads no more than this at a go.
const LONGEST_STREAK: usize = 256 << 10;

pub struct TakingTurns<S> {
    stream: S,
    session: Arc<Session>,
    held: Bytes,
    /// What has been read since the connection's calls last had a chance to run.
    streak: usize,
    turn: Option<BoxFuture<'static, ()>>,
}

impl<S> TakingTurns<S> {
    pub fn new(stream: S, session: Arc<Session>) -> Self {
        Self {
            stream,
            session,
            held: Bytes::new(),
            streak: 0,
            turn: None,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for TakingTurns<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.held.is_empty() {
            let (before, streak) = (buffer.filled().len(), std::mem::take(&mut self.streak));
            if streak > LONGEST_STREAK {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
            let read = &buffer.filled()[before..];
            self.streak = streak + read.len();
            let Some(turn) = self.session.turn(read.len()).filter(|_| !read.is_empty()) else {
                return Poll::Ready(Ok(()));
            };
            (self.held, self.turn) = (Bytes::copy_from_slice(read), Some(turn.boxed()));
            buffer.set_filled(before);
        }
        if let Some(turn) = &mut self.turn {
            ready!(turn.poll_unpin(context));
            self.turn = None;
        }
        let length = self.held.len().min(buffer.remaining());
        buffer.put_slice(&self.held[..length]);
        self.held.advance(length);
        if self.held.is_empty() {
            self.held = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TakingTurns<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
