//! Operations that carry more than their request from plan to decoding, or take more round trips.

use super::{Op, Replies, Scope};
use crate::{
    command::{Command, Reply},
    config::Access,
    error::{Error, Result},
    telemetry::metrics::Tally,
};

pub trait Procedure: Sized {
    type Response: Send + 'static;
    /// What it takes to read the first replies.
    type Pending;

    fn access(&self, scope: &Scope<'_>) -> Access;

    /// Validates the request, and only then adds what Redis is to do first.
    fn begin(self, scope: &Scope<'_>, commands: &mut Vec<Command>) -> Result<Self::Pending>;

    fn resume(
        pending: Self::Pending,
        replies: Replies<'_>,
        tally: &mut Tally,
    ) -> Result<Progress<Self::Response>>;
}

impl<O: Op> Procedure for O {
    type Response = O::Response;
    type Pending = Self;

    fn access(&self, _: &Scope<'_>) -> Access {
        O::ACCESS
    }

    fn begin(self, scope: &Scope<'_>, commands: &mut Vec<Command>) -> Result<Self> {
        commands.extend(self.plan(scope)?);
        Ok(self)
    }

    fn resume(op: Self, replies: Replies<'_>, tally: &mut Tally) -> Result<Progress<O::Response>> {
        let response = op.decode(replies)?;
        O::tally(&response, tally);
        Ok(Progress::Done(response))
    }
}

/// Where an operation stands after a round trip.
pub enum Progress<R> {
    Done(R),
    /// These commands are to run next. They return no stored data.
    Continue(Vec<Command>, Continuation<R>),
}

/// Besides the replies, it gets what to tell of each operation of a batch that fails.
type Resume<R> = dyn FnOnce(Replies<'_>, &dyn Fn(&Error)) -> Result<Progress<R>> + Send;

pub struct Continuation<R>(pub(super) Box<Resume<R>>);

impl<R> Continuation<R> {
    pub fn resume(
        self,
        replies: &mut dyn Iterator<Item = Result<Reply>>,
        on_error: &dyn Fn(&Error),
    ) -> Result<Progress<R>> {
        self.0(Replies(replies), on_error)
    }
}

impl<R> Progress<R> {
    pub fn done(self) -> Result<R, Self> {
        match self {
            Self::Done(response) => Ok(response),
            unfinished => Err(unfinished),
        }
    }
}

impl<R: 'static> Progress<R> {
    /// Runs `commands`, and goes on with their replies.
    pub(super) fn after(
        commands: impl IntoIterator<Item = Command>,
        next: impl FnOnce(Replies<'_>) -> Result<Self> + Send + 'static,
    ) -> Self {
        let next = Continuation(Box::new(|replies, _| next(replies)));
        Self::Continue(commands.into_iter().collect(), next)
    }

    pub(super) fn map<T: 'static>(self, change: fn(R) -> T) -> Progress<T> {
        match self {
            Self::Done(response) => Progress::Done(change(response)),
            Self::Continue(commands, Continuation(next)) => {
                let next = Continuation(Box::new(move |replies, on_error| {
                    Ok(next(replies, on_error)?.map(change))
                }));
                Progress::Continue(commands, next)
            }
        }
    }
}
