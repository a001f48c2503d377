//! What a link is given to send, and what it answers.

use std::sync::Arc;

use redis::{Cmd, Value};
use tokio::sync::oneshot;

use crate::{
    backend::{connector::Cause, trip::Outgoing},
    command::Command,
};

#[derive(Clone, Debug)]
pub enum Fault {
    /// Redis certainly did not run the job.
    Unsent(Cause),
    /// Redis may have run any part of it.
    Lost(Cause),
}

impl Fault {
    pub fn into_cause(self) -> Cause {
        let (Self::Unsent(cause) | Self::Lost(cause)) = self;
        cause
    }
}

type Answer = Result<Vec<Value>, Fault>;

/// The bytes that a job carries, there and back.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub worst: usize,
    pub likely: usize,
}

/// Commands to be sent together and in order.
#[derive(Default)]
pub struct Parcel {
    pub commands: Vec<Outgoing>,
    /// Run after them if, by the time of their replies, nobody holds the ticket.
    pub undo: Vec<Arc<Command>>,
    pub weight: Weight,
    /// Whether the server has nothing else to do.
    pub is_only_work: bool,
}

impl From<Cmd> for Parcel {
    fn from(command: Cmd) -> Self {
        Self {
            commands: vec![command.into()],
            ..Self::default()
        }
    }
}

pub struct Job {
    pub parcel: Parcel,
    pub answer: oneshot::Sender<Answer>,
}

impl Job {
    pub fn new(parcel: Parcel) -> (Self, Ticket) {
        let (answer, ticket) = oneshot::channel();
        (Self { parcel, answer }, Ticket(ticket))
    }

    pub fn refuse(self, cause: &Cause) {
        _ = self.answer.send(Err(Fault::Unsent(cause.clone())));
    }
}

pub struct Ticket(oneshot::Receiver<Answer>);

impl Ticket {
    pub async fn answer(self) -> Answer {
        self.0.await.unwrap_or_else(|_| {
            Err(Fault::Lost(Cause::passing(
                "the connection to Redis was given up",
            )))
        })
    }
}
