//! The commands of many jobs as one pipeline, in which like calls of a script travel as one.
//!
//! Starting a script costs Redis more than a counter's own work does. So the calls of a mergeable
//! script that differ only in their keys become one call with all the keys, whose reply is cut back
//! into equal parts. Each still gets its own count.

use redis::{Cmd, Pipeline, Value};

use super::{sizing::Form, wire};
use crate::command::Command;

/// Keeps each script short, since Redis serves nobody else while it runs.
const MOST_KEYS: usize = 64;
/// How far back a call looks for one to join.
const LOOK_BACK: usize = 16;

pub enum Outgoing {
    Encoded(Cmd),
    Mergeable(Box<Mergeable>),
    /// Copied only as its trip leaves, since a copy that waited would fall out of the CPU's cache.
    Large(Box<dyn FnOnce() -> Cmd + Send>),
}

impl From<Cmd> for Outgoing {
    fn from(command: Cmd) -> Self {
        Self::Encoded(command)
    }
}

pub struct Mergeable {
    pub command: Command,
    pub with_source: bool,
    /// On a cluster, keys that differ may be in different slots, or on the move.
    pub same_keys_only: bool,
}

impl Mergeable {
    /// Never across namespaces: an ACL that refused one's key would fail the other's call.
    fn can_take(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.command, &other.command);
        ours.key_count() + theirs.key_count() <= MOST_KEYS
            && ours.can_merge(theirs)
            && match self.same_keys_only {
                true => ours
                    .data_keys()
                    .zip(theirs.data_keys())
                    .all(|(one, other)| one == other),
                false => ours.key.shares_namespace(&theirs.key),
            }
    }
}

#[derive(Default)]
pub struct Trip {
    /// What is sent, and how many commands each stands for.
    sent: Vec<(Outgoing, usize)>,
    /// For each command in the order added, its index in `sent`.
    places: Vec<usize>,
}

impl Trip {
    pub fn with_capacity(commands: usize) -> Self {
        Self {
            sent: Vec::with_capacity(commands),
            places: Vec::with_capacity(commands),
        }
    }

    /// A job's commands keep their order. Those of different jobs have none to keep.
    pub fn add(&mut self, job: Vec<Outgoing>) {
        let mut earliest = 0;
        for outgoing in job {
            earliest = self.place(
                outgoing,
                earliest.max(self.sent.len().saturating_sub(LOOK_BACK)),
            );
            self.places.push(earliest);
        }
    }

    fn place(&mut self, outgoing: Outgoing, earliest: usize) -> usize {
        if let Outgoing::Mergeable(joiner) = &outgoing {
            for (index, (host, calls)) in self.sent.iter_mut().enumerate().skip(earliest) {
                if let Outgoing::Mergeable(host) = host
                    && host.can_take(joiner)
                {
                    host.with_source |= joiner.with_source;
                    host.command.merge(&joiner.command);
                    *calls += 1;
                    return index;
                }
            }
        }
        self.sent.push((outgoing, 1));
        self.sent.len() - 1
    }

    /// The pipeline, and what is needed to share out its replies.
    pub fn pack(self) -> (Pipeline, Shares) {
        let mut pipeline = Pipeline::with_capacity(self.sent.len());
        let mut calls = Vec::with_capacity(self.sent.len());
        for (outgoing, count) in self.sent {
            calls.push(count);
            pipeline.add_command(match outgoing {
                Outgoing::Encoded(command) => command,
                Outgoing::Large(encode) => encode(),
                Outgoing::Mergeable(call) => {
                    wire::encode(&call.command, Form::AsItIs, call.with_source)
                }
            });
        }
        (
            pipeline,
            Shares {
                calls,
                places: self.places,
            },
        )
    }
}

pub struct Shares {
    calls: Vec<usize>,
    places: Vec<usize>,
}

impl Shares {
    /// One reply for each command that was added, in that order.
    pub fn share_out(self, replies: Vec<Value>) -> Vec<Value> {
        if self.places.len() == replies.len() {
            return replies;
        }
        let mut parts: Vec<_> = replies
            .into_iter()
            .zip(self.calls)
            .map(|(reply, calls)| cut(reply, calls).into_iter())
            .collect();
        self.places
            .iter()
            .map(|place| {
                parts
                    .get_mut(*place)
                    .and_then(Iterator::next)
                    .unwrap_or_default()
            })
            .collect()
    }
}

/// A part that holds one item, or starts with an error, is that item.
fn cut(reply: Value, calls: usize) -> Vec<Value> {
    match reply {
        reply if calls == 1 => vec![reply],
        Value::Array(items) => {
            let (length, mut items) = (items.len() / calls, items.into_iter());
            let part = |_| match items.by_ref().take(length).collect::<Vec<_>>() {
                mut part
                    if part.len() == 1 || matches!(part.first(), Some(Value::ServerError(_))) =>
                {
                    part.swap_remove(0)
                }
                part => Value::Array(part),
            };
            (0..calls).map(part).collect()
        }
        error => vec![error; calls],
    }
}
