//! Takes in a round's replies, and decides what becomes of each command.

use std::{sync::Arc, time::SystemTime};

use foldhash::{HashMap, HashSet};
use redis::{ServerError, Value};

use super::{
    Exchange, Redirect,
    dispatch::{Job, Round},
    retry::Setback,
};
use crate::{
    backend::{link::Fault, node::Node},
    command::{Effect, Reply, Yields, refusal},
    error::{Error, Result},
    telemetry::traces::Trip,
};

/// A command that did not get its reply, and that it is safe to send again.
struct Unfinished {
    step: usize,
    setback: Setback,
    /// What the caller is told if it is not.
    error: Error,
}

impl Exchange<'_> {
    pub(super) async fn settle(&mut self, round: Round) {
        let mut unfinished = Vec::new();
        let mut last_sent = 0;
        for Job {
            node,
            steps,
            operation,
            ticket,
        } in round.jobs
        {
            let answer = ticket.answer().await;
            if let Some(started) = round.started {
                self.trace(&node, &steps, operation, started, &answer);
            }
            last_sent = last_sent.max(steps.last().copied().flatten().unwrap_or_default());
            match answer {
                Ok(replies) => {
                    let replies = steps
                        .into_iter()
                        .zip(replies)
                        .filter_map(|(step, reply)| Some((step?, reply)));
                    unfinished.extend(replies.filter_map(|(step, reply)| {
                        self.take_reply(step, reply, &node, round.deployment)
                    }));
                }
                Err(fault) => {
                    let steps = steps.into_iter().flatten();
                    unfinished.extend(
                        steps.filter_map(|step| {
                            self.take_fault(step, &fault, &node, round.deployment)
                        }),
                    );
                }
            }
        }
        if unfinished.is_empty() {
            self.retries.reset();
        } else {
            self.retry_or_fail(unfinished, last_sent);
        }
    }

    fn take_reply(
        &mut self,
        index: usize,
        reply: Value,
        node: &Node,
        sent_to: usize,
    ) -> Option<Unfinished> {
        let step = &mut self.steps[index];
        match step.sizing.settle(step.form, reply)? {
            Value::ServerError(error) => return self.take_refusal(index, &error, node, sent_to),
            reply => match Reply::new(reply).and_then(|reply| self.admit(index, reply)) {
                Ok(reply) => self.steps[index].result = Some(Ok(reply)),
                Err(error) => self.fail(index, error),
            },
        }
        None
    }

    /// Counts a reply's data against its gRPC reply and against the server's memory.
    fn admit(&mut self, index: usize, reply: Reply) -> Result<Reply> {
        let step = &self.steps[index];
        if matches!(step.command.yields, Yields::Nothing | Yields::Rationed) {
            return Ok(reply);
        }
        let (size, group) = (reply.size(), &mut self.groups[step.group]);
        if step.command.yields == Yields::Removed {
            self.charge.add(size);
        } else if size > group.room {
            return Err(Error::ReplyTooLarge);
        } else {
            self.charge.try_add(size)?;
        }
        group.room = group.room.saturating_sub(size);
        group.held += size;
        self.caller.account.saw_reply(size);
        Ok(reply)
    }

    fn take_refusal(
        &mut self,
        index: usize,
        refused: &ServerError,
        node: &Node,
        sent_to: usize,
    ) -> Option<Unfinished> {
        let error = refusal(refused);
        if !matches!(error, Error::RedisUnavailable(_)) {
            self.fail(index, error);
            return None;
        }
        let deployment = self.caller.backends.deployment(sent_to);
        let history = self.steps[index].history.get_or_insert_default();
        let setback = match (refused.code(), redirect_target(refused)) {
            (code @ ("MOVED" | "ASK"), Some((host, port))) => {
                history.redirect = Some(Redirect {
                    node: deployment.discovery.node(node, host, port),
                    asking: code == "ASK",
                    deployment: sent_to,
                });
                Setback::Detour
            }
            ("NOSCRIPT", _) => {
                history.script_missing = true;
                Setback::Detour
            }
            _ => Setback::Delay,
        };
        if !matches!(refused.code(), "ASK" | "TRYAGAIN" | "NOSCRIPT") {
            deployment.doubt();
        }
        Some(Unfinished {
            step: index,
            setback,
            error,
        })
    }

    fn take_fault(
        &mut self,
        index: usize,
        fault: &Fault,
        node: &Arc<Node>,
        sent_to: usize,
    ) -> Option<Unfinished> {
        let deployment = self.caller.backends.active().1;
        deployment.doubt();
        let step = &mut self.steps[index];
        let (setback, cause) = match (fault, step.command.effect) {
            (Fault::Lost(cause), Effect::Write) => {
                self.fail(index, Error::OutcomeUnknown(cause.text.clone()));
                return None;
            }
            (Fault::Lost(cause), Effect::Deduplicated) => {
                step.history.get_or_insert_default().bound_to = Some(sent_to);
                (Setback::Delay, cause)
            }
            (Fault::Lost(cause), Effect::Read) => (Setback::Delay, cause),
            (Fault::Unsent(cause), _) => {
                let topology = deployment.topology();
                let owner = topology
                    .as_ref()
                    .and_then(|topology| topology.owner(&step.command.key));
                let rerouted = owner.is_some_and(|owner| !Arc::ptr_eq(owner, node));
                (
                    if rerouted {
                        Setback::Detour
                    } else {
                        Setback::Down
                    },
                    cause,
                )
            }
        };
        Some(Unfinished {
            step: index,
            setback,
            error: cause.clone().into(),
        })
    }

    /// Keeps for another round each command that time allows, and that nothing has overtaken.
    fn retry_or_fail(&mut self, mut unfinished: Vec<Unfinished>, last_sent: usize) {
        let worth_retrying = self.retries.after(
            unfinished
                .iter()
                .any(|command| command.setback == Setback::Delay),
            self.caller,
        );
        unfinished.sort_by_key(|command| std::cmp::Reverse(command.step));

        // For each key, whether a later command on it has run; and if so, whether one that wrote.
        let mut overtaken = HashMap::<u64, bool>::default();
        // The keys on which a later write with a request id may have run.
        let mut in_doubt = HashSet::default();
        let mut examined = last_sent + 1;
        for Unfinished {
            step: index,
            setback,
            error,
        } in unfinished
        {
            for later in &self.steps[index + 1..examined] {
                if matches!(later.result, Some(Ok(_) | Err(Error::OutcomeUnknown(_)))) {
                    *overtaken.entry(later.key_hash()).or_default() |= later.writes();
                } else if later.is_in_doubt() {
                    in_doubt.insert(later.key_hash());
                }
            }
            examined = index + 1;

            let step = &self.steps[index];
            let out_of_order = overtaken
                .get(&step.key_hash())
                .is_some_and(|wrote| *wrote || step.writes());
            // Writes that were lost together are repeated together: each finds its own first answer.
            let maybe_out_of_order = in_doubt.contains(&step.key_hash()) && !step.is_in_doubt();
            if out_of_order || maybe_out_of_order || !worth_retrying(setback) {
                self.fail(index, error);
            } else {
                self.caller.backends.metrics.redis_retries.inc();
            }
        }
    }

    /// Ends a step, and with it the unsent step that it was to prepare.
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        let step = &mut self.steps[index];
        self.groups[step.group].overflows += u32::from(error == Error::ReplyTooLarge);
        step.result = Some(Err(error.clone()));
        if step.command.preparatory {
            self.steps[index + 1].result.get_or_insert(Err(error));
        }
    }

    /// Gives each traced call that had a part in a job a span for it.
    fn trace(
        &self,
        node: &Node,
        steps: &[Option<usize>],
        operation: &'static str,
        started: SystemTime,
        answer: &Result<Vec<Value>, Fault>,
    ) {
        let Some(traces) = self.caller.traces else {
            return;
        };
        let failure = match answer {
            Ok(replies) => replies.iter().find_map(|reply| match reply {
                Value::ServerError(error) if error.code() != "OVERSIZE" => Some(error.code()),
                _ => None,
            }),
            Err(Fault::Unsent(_)) => Some("unsent"),
            Err(Fault::Lost(_)) => Some("reply lost"),
        };
        let mut last_group = None;
        for group in steps.iter().flatten().map(|index| self.steps[*index].group) {
            if last_group.replace(group) != Some(group)
                && let Some(span) = &self.groups[group].span
            {
                traces.trip(
                    span,
                    Trip {
                        operation,
                        commands: steps.len(),
                        server: &node.attributes,
                        started,
                        failure,
                    },
                );
            }
        }
    }
}

/// The host and port in `MOVED 3999 127.0.0.1:6381`.
fn redirect_target(error: &ServerError) -> Option<(&str, u16)> {
    let (host, port) = error.details()?.split(' ').nth(1)?.rsplit_once(':')?;
    Some((host, port.parse().ok()?))
}
