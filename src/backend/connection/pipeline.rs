//! The requests of many submissions as one pipeline, in which like calls of a script go as one.
//!
//! Starting a script costs Redis more than a counter's own work does. So the calls of a mergeable
//! script that differ only in their keys become one call with all the keys, whose reply is cut back
//! into equal parts. Each still gets its own count.

use std::sync::Arc;

use redis::{Pipeline, Value};

use super::{
    queue::Submission,
    wire::{self, Form},
};
use crate::{
    backend::request::{Outcome, Request, Unsent},
    command::{Refusal, Verb},
    error::Error,
};

/// Keeps each script short, since Redis serves nobody else while it runs.
const MOST_KEYS: usize = 64;
/// How far back a call looks for one to join.
const LOOK_BACK: usize = 16;

pub struct Packer {
    parts: Vec<Part>,
    /// For each request in the order added, its index in `parts`.
    places: Vec<usize>,
    /// With several shards, keys that differ may be in different slots, or on the move.
    same_keys_only: bool,
}

/// One request as it is sent, and how many it stands for.
struct Part {
    request: Request,
    form: Form,
    calls: usize,
}

impl Packer {
    pub fn new(same_keys_only: bool) -> Self {
        Self {
            parts: Vec::new(),
            places: Vec::new(),
            same_keys_only,
        }
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// A dispatch's requests keep their order. Those of different dispatches have none to keep.
    pub fn add(&mut self, submission: &Submission, mut form_of: impl FnMut(&Request) -> Form) {
        let mut earliest = match submission.is_sequel {
            true => self.parts.len(),
            false => 0,
        };
        for request in &submission.requests {
            earliest = earliest.max(self.parts.len().saturating_sub(LOOK_BACK));
            earliest = self.merge(request, earliest).unwrap_or_else(|| {
                self.parts.push(Part {
                    request: request.clone(),
                    form: form_of(request),
                    calls: 1,
                });
                self.parts.len() - 1
            });
            self.places.push(earliest);
        }
    }

    pub fn pack(&self) -> Pipeline {
        let mut pipeline = Pipeline::with_capacity(2 * self.parts.len());
        for part in &self.parts {
            wire::write(&part.request, part.form, &mut pipeline);
        }
        pipeline
    }

    /// One outcome for each request that was added, in that order.
    pub fn unpack(self, replies: &mut impl Iterator<Item = Value>) -> Vec<Outcome> {
        let is_merged = self.places.len() > self.parts.len();
        let outcomes = (self.parts.iter()).map(|part| {
            (
                wire::read(part.form, part.request.asking, replies),
                part.calls,
            )
        });
        if !is_merged {
            return outcomes.map(|(outcome, _)| outcome).collect();
        }
        let mut shares: Vec<_> = outcomes
            .map(|(outcome, calls)| cut(outcome, calls).into_iter())
            .collect();
        let places = self.places.iter();
        places.filter_map(|place| shares[*place].next()).collect()
    }

    fn merge(&mut self, joiner: &Request, earliest: usize) -> Option<usize> {
        if joiner.asking || !matches!(joiner.command.verb, Verb::Script(it) if it.is_mergeable()) {
            return None;
        }
        let place = (earliest..self.parts.len())
            .find(|place| self.can_merge(&self.parts[*place].request, joiner))?;
        let Part { request, calls, .. } = &mut self.parts[place];
        request.with_source |= joiner.with_source;
        Arc::make_mut(&mut request.command).merge(&joiner.command);
        *calls += 1;
        Some(place)
    }

    /// Never across namespaces: an ACL that refused one's key would fail the other's call.
    fn can_merge(&self, host: &Request, joiner: &Request) -> bool {
        let (ours, theirs) = (&host.command, &joiner.command);
        !host.asking
            && ours.key_count() + theirs.key_count() <= MOST_KEYS
            && ours.can_merge(theirs)
            && match self.same_keys_only {
                true => (ours.data_keys().zip(theirs.data_keys())).all(|(one, other)| one == other),
                false => ours.key.shares_namespace(&theirs.key),
            }
    }
}

/// A part that holds one item, or starts with an error, is that item.
fn cut(outcome: Outcome, calls: usize) -> Vec<Outcome> {
    match outcome {
        outcome if calls == 1 => vec![outcome],
        Outcome::Reply(Value::Array(items)) => {
            let (length, mut items) = (items.len() / calls, items.into_iter());
            let part = |_| match items.by_ref().take(length).collect::<Vec<_>>() {
                mut part
                    if part.len() == 1 || matches!(part.first(), Some(Value::ServerError(_))) =>
                {
                    part.swap_remove(0)
                }
                part => Value::Array(part),
            };
            (0..calls).map(part).map(Outcome::Reply).collect()
        }
        Outcome::Reply(Value::ServerError(error))
            if Refusal::of(&error) == Refusal::Failed(Error::CrossSlot) =>
        {
            vec![Unsent::Resend.into(); calls]
        }
        outcome => vec![outcome; calls],
    }
}
