//! Batches and transactions, made of the same calls that can be awaited alone.

use std::{
    mem,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;

use crate::{
    client::{Call, Client, Error, Result, retry::Repeat, rpc::Operation},
    pb::{self, guard::Condition},
};

/// # Many calls at once
impl Client {
    /// Starts a list of calls to send together.
    pub fn batch(&self) -> Batch<'_> {
        Batch {
            client: self,
            operations: Operations::new(),
        }
    }

    /// Starts a list of calls to run as one atomic step.
    pub fn transaction(&self) -> Transaction<'_> {
        Transaction {
            client: self,
            guards: Vec::new(),
            operations: Operations::new(),
        }
    }
}

/// Calls that are sent together. It is not atomic, but those on one key apply in the order added.
///
/// Concurrent calls travel together anyway, so use a batch for that order. Its calls go through the
/// batch's client, get no `request_id` unless given one, and are not retried one by one.
///
/// ```no_run
/// # async fn example(client: tallybox::client::Client) -> tallybox::client::Result<()> {
/// let mut batch = client.batch();
/// let views = batch.add(client.incr("views"));
/// let page = batch.add(client.get("page"));
///
/// let mut answers = batch.run().await?;
/// println!("{} views of {:?}", answers.take(views)?, answers.take(page)?);
/// # Ok(()) }
/// ```
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a> {
    client: &'a Client,
    operations: Operations,
}

impl Batch<'_> {
    /// Adds a call, and returns the ticket for its answer.
    pub fn add<R: Operation, T>(&mut self, call: Call<'_, R, T>) -> Ticket<R, T> {
        self.operations.add(call)
    }

    /// Sends the calls. Each may still have failed by itself.
    pub async fn run(self) -> Result<Answers> {
        let Operations { id, list, repeat } = self.operations;
        let request = pb::BatchRequest { operations: list };
        let mut call = self.client.write(request, |response| response.results);
        call.repeat = repeat;
        Ok(Answers {
            id,
            results: call.await?,
        })
    }
}

/// Calls that run with nothing in between, if every guard holds. There is no rollback: one that
/// fails while running has its error among the answers. On a cluster the keys must share a slot.
///
/// ```no_run
/// # async fn example(client: tallybox::client::Client) -> tallybox::client::Result<()> {
/// let mut signup = client.transaction().if_missing("{users}:ada");
/// signup.add(client.set("{users}:ada", "Ada Lovelace"));
/// let number = signup.add(client.incr("{users}:count"));
///
/// match signup.commit().await? {
///     Some(mut answers) => println!("user number {}", answers.take(number)?),
///     None => println!("that name is taken"),
/// }
/// # Ok(()) }
/// ```
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction<'a> {
    client: &'a Client,
    guards: Vec<pb::Guard>,
    operations: Operations,
}

impl Transaction<'_> {
    /// Runs only if the key exists.
    pub fn if_exists(self, key: impl Into<String>) -> Self {
        self.guard(key.into(), Condition::Exists(true))
    }

    /// Runs only if the key does not exist.
    pub fn if_missing(self, key: impl Into<String>) -> Self {
        self.guard(key.into(), Condition::Exists(false))
    }

    /// Runs only if the key holds this value.
    pub fn if_value(self, key: impl Into<String>, expected: impl Into<Bytes>) -> Self {
        self.guard(key.into(), Condition::Value(expected.into()))
    }

    /// Adds a call, and returns the ticket for its answer.
    pub fn add<R: Operation, T>(&mut self, call: Call<'_, R, T>) -> Ticket<R, T> {
        self.operations.add(call)
    }

    /// Runs the calls, or returns `None` if a guard did not hold.
    pub async fn commit(self) -> Result<Option<Answers>> {
        let Operations { id, list, repeat } = self.operations;
        let request = pb::TransactionRequest {
            guards: self.guards,
            operations: list,
        };
        let mut call = self.client.write(request, |response| {
            response.committed.then_some(response.results)
        });
        call.repeat = repeat;
        Ok(call.await?.map(|results| Answers { id, results }))
    }

    fn guard(mut self, key: String, condition: Condition) -> Self {
        self.guards.push(pb::Guard {
            key,
            condition: Some(condition),
        });
        self
    }
}

/// Claims the answer to one call of a [`Batch`] or a [`Transaction`].
pub struct Ticket<R: Operation, T> {
    list: u64,
    position: usize,
    answer: fn(R::Response) -> T,
}

/// The answers to a [`Batch`] or a [`Transaction`].
#[derive(Debug)]
pub struct Answers {
    id: u64,
    results: Vec<pb::OperationResult>,
}

impl Answers {
    /// The answer to one call, as awaiting it would have returned.
    pub fn take<R: Operation, T>(&mut self, ticket: Ticket<R, T>) -> Result<T> {
        if ticket.list != self.id {
            return Err(Error::invalid(
                "ticket",
                "it is from another batch or transaction",
            ));
        }
        let result = self.results.get_mut(ticket.position).map(mem::take);
        R::unpack(result.unwrap_or_default()).map(ticket.answer)
    }

    /// The failures among the answers not yet taken, for calls whose tickets were not kept.
    pub fn errors(&self) -> impl Iterator<Item = Error> {
        self.results
            .iter()
            .filter_map(|result| match &result.response {
                Some(pb::operation_result::Response::Error(error)) => {
                    Some(Error::from_operation(error.clone()))
                }
                _ => None,
            })
    }
}

struct Operations {
    /// Tells this list's tickets from any other's.
    id: u64,
    list: Vec<pb::Operation>,
    /// Harmless while every call is.
    repeat: Repeat,
}

impl Operations {
    fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            list: Vec::new(),
            repeat: Repeat::Harmless,
        }
    }

    fn add<R: Operation, T>(&mut self, call: Call<'_, R, T>) -> Ticket<R, T> {
        if call.repeat != Repeat::Harmless {
            self.repeat = Repeat::Harmful;
        }
        let position = self.list.len();
        self.list.push(call.request.pack());
        Ticket {
            list: self.id,
            position,
            answer: call.answer,
        }
    }
}
