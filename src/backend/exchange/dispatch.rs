//! Picks the commands of a round, and hands them to the links.

use std::{sync::Arc, time::SystemTime};

use foldhash::HashMap;
use tokio::time::Instant;

use super::{Exchange, Step};
use crate::{
    backend::{
        deployment::Deployment,
        link::{Parcel, Ticket},
        node::{Lane, Node},
        sizing::{Form, Outlook, room_for},
        topology::Topology,
        trip::{Mergeable, Outgoing},
        wire,
    },
    command::{Script, Verb, Yields},
    error::{Error, Result},
};

const COMMANDS_PER_ROUND: usize = 1024;
const WEIGHT_PER_ROUND: usize = 4 << 20;

/// A job past either of these takes the bulk lane.
const QUICK_COMMANDS: usize = 8;
const QUICK_WEIGHT: usize = 64 << 10;

const LARGE_COMMAND: usize = 16 << 10;

/// Up to this many calls in flight, a lone read may take the whole reply limit.
const QUIET_CALLS: usize = 4;

pub struct Round {
    pub deployment: usize,
    pub jobs: Vec<Job>,
    /// Read only if a span needs it.
    pub started: Option<SystemTime>,
}

/// What one node is sent in a round.
pub struct Job {
    pub node: Arc<Node>,
    /// For each command sent, its step; `None` for ASKING.
    pub steps: Vec<Option<usize>>,
    pub operation: &'static str,
    pub ticket: Ticket,
}

struct Draft {
    node: Arc<Node>,
    clustered: bool,
    /// What a read will probably not pass.
    guess: usize,
    steps: Vec<Option<usize>>,
    parcel: Parcel,
    operation: &'static str,
    /// The scripts that Redis is sure to have by this point of the job.
    loaded: Vec<&'static Script>,
}

/// Which commands on a key must wait for a later round, because an earlier one may come back.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Hold {
    Writes,
    Everything,
}

impl Exchange<'_> {
    pub(super) fn dispatch(&mut self) -> Round {
        let (deployment_index, deployment) = self.caller.backends.active();
        let topology = deployment.topology_for_calls();
        let topology = topology.as_deref();
        let clustered = topology.is_some_and(Topology::is_cluster);
        let guess = self.caller.account.reply_guess();
        let ordered = self.writes && self.steps.len() > 1;
        let mut holds = HashMap::default();
        let mut drafts: Vec<Draft> = Vec::new();
        let (mut considered, mut weight) = (0, 0);
        // The group of the last step, and how much of its room this round has promised.
        let mut promised = (0, 0);

        for index in self.finished..self.steps.len() {
            let step = &self.steps[index];
            if step.result.is_some() {
                continue;
            }
            considered += 1;
            if considered > COMMANDS_PER_ROUND || weight >= WEIGHT_PER_ROUND {
                break;
            }
            if !holds.is_empty() && must_wait(step, &mut holds) {
                continue;
            }

            let (node, form) = match self.prepare(index, deployment_index, deployment, topology) {
                Ok(prepared) => prepared,
                Err(error) => {
                    self.fail(index, error);
                    continue;
                }
            };
            let step = &mut self.steps[index];
            let already = if promised.0 == step.group {
                promised.1
            } else {
                0
            };
            if already > 0 && already + form.allowance() > self.groups[step.group].room {
                break;
            }
            promised = (step.group, already + form.allowance());
            step.form = form;

            if let Some(hold) = hold_after(step, clustered).filter(|_| ordered) {
                holds.insert(step.key_hash(), hold);
            }
            let redirect = step
                .history
                .as_mut()
                .and_then(|history| history.redirect.take())
                .filter(|redirect| redirect.deployment == deployment_index);
            let (node, asking) = redirect
                .as_ref()
                .map_or((node, false), |redirect| (&redirect.node, redirect.asking));
            let known = drafts
                .iter()
                .position(|draft| Arc::ptr_eq(&draft.node, node));
            let draft = known.unwrap_or_else(|| {
                drafts.push(Draft::new(
                    node.clone(),
                    self.steps.len() - index,
                    clustered,
                    guess,
                ));
                drafts.len() - 1
            });
            weight += drafts[draft].push(index, &self.steps, asking, ordered);
        }

        let traced = self.groups.iter().any(|group| group.span.is_some());
        let worker = self.caller.worker;
        let is_only_work = self.steps.len() == 1 && self.caller.account.calls_in_flight() == 1;
        Round {
            deployment: deployment_index,
            started: traced.then(SystemTime::now),
            jobs: drafts
                .into_iter()
                .map(|draft| draft.submit(worker, is_only_work))
                .collect(),
        }
    }

    /// Where and how to send a step, unless it must fail instead.
    fn prepare<'t>(
        &mut self,
        index: usize,
        deployment_index: usize,
        deployment: &Deployment,
        topology: Option<&'t Topology>,
    ) -> Result<(&'t Arc<Node>, Form)> {
        let step = &mut self.steps[index];
        if let Some(history) = &step.history
            && history
                .bound_to
                .is_some_and(|bound_to| bound_to != deployment_index)
        {
            return Err(Error::RedisUnavailable(
                "the backend changed before it answered".into(),
            ));
        }
        let settings = &self.caller.backends.settings;
        let may_be_forgotten = |sent: Instant| {
            sent.elapsed() + settings.redis.redis_timeout >= settings.data.request_id_retention
        };
        if step.is_in_doubt() && self.first_id_at.is_some_and(may_be_forgotten) {
            return Err(Error::OutcomeUnknown(
                "`request_id_retention` is too short to send it again".into(),
            ));
        }
        let group = &self.groups[step.group];
        let room = room_for(&step.command, group.room, group.overflows);
        if step.sizing.least() > room {
            return Err(Error::ReplyTooLarge);
        }
        let account = self.caller.account;
        if !account.has_room(step.sizing.least()) {
            return Err(Error::Overloaded("max_bytes_in_flight"));
        }

        let node = topology
            .and_then(|topology| topology.owner(&step.command.key))
            .ok_or_else(|| {
                deployment.doubt();
                match topology {
                    Some(_) => Error::RedisUnavailable(
                        "no node of the cluster serves this key's slot".into(),
                    ),
                    None => deployment.unreached().into(),
                }
            })?;
        let outlook = Outlook {
            room,
            guess: account.reply_guess(),
            crowded: group.overflows > 0,
            quiet: self.steps.len() == 1 && account.calls_in_flight() <= QUIET_CALLS,
        };
        let step = &self.steps[index];
        Ok((node, step.sizing.form(&step.command, &outlook)))
    }
}

/// A step that waits holds back everything after it on its key.
fn must_wait(step: &Step, holds: &mut HashMap<u64, Hold>) -> bool {
    match holds.get_mut(&step.key_hash()) {
        Some(hold) if *hold == Hold::Everything || step.writes() => {
            *hold = Hold::Everything;
            true
        }
        _ => false,
    }
}

fn hold_after(step: &Step, clustered: bool) -> Option<Hold> {
    // While a slot migrates, a helper key and its entry can be on different nodes.
    if step.command.preparatory && clustered {
        return Some(Hold::Everything);
    }
    match step.command.yields {
        Yields::Nothing | Yields::Rationed => None,
        _ if step.writes() => Some(Hold::Everything),
        _ => Some(Hold::Writes),
    }
}

impl Draft {
    fn new(node: Arc<Node>, expected: usize, clustered: bool, guess: usize) -> Self {
        let expected = expected.min(COMMANDS_PER_ROUND);
        let (steps, commands) = (Vec::with_capacity(expected), Vec::with_capacity(expected));
        Self {
            node,
            clustered,
            guess,
            steps,
            parcel: Parcel {
                commands,
                ..Parcel::default()
            },
            operation: "",
            loaded: Vec::new(),
        }
    }

    /// Returns the step's weight.
    fn push(&mut self, index: usize, steps: &[Step], asking: bool, ordered: bool) -> usize {
        let Step {
            command,
            form,
            history,
            sizing,
            ..
        } = &steps[index];
        // Where order matters, a script's first use brings its source, lest NOSCRIPT reorder it.
        let with_source = match command.verb {
            Verb::Script(script) if !self.loaded.contains(&script) => {
                let wanted = ordered
                    || history
                        .as_ref()
                        .is_some_and(|history| history.script_missing);
                self.loaded.extend(wanted.then_some(script));
                wanted
            }
            _ => false,
        };
        self.operation = if self.steps.is_empty() {
            wire::name(command, *form, with_source)
        } else {
            "PIPELINE"
        };
        if asking {
            self.steps.push(None);
            self.parcel.commands.push(redis::cmd("ASKING").into());
        }
        let (sent, allowance) = (command.size(), form.allowance());
        self.steps.push(Some(index));
        self.parcel.undo.extend_from_slice(&command.undo);
        self.parcel.commands.push(match command.verb {
            Verb::Script(script) if script.is_mergeable() && !asking => {
                let (command, same_keys_only) = (command.clone(), self.clustered);
                Outgoing::Mergeable(Box::new(Mergeable {
                    command,
                    with_source,
                    same_keys_only,
                }))
            }
            _ if sent > LARGE_COMMAND => {
                let (command, form) = (command.clone(), *form);
                Outgoing::Large(Box::new(move || wire::encode(&command, form, with_source)))
            }
            _ => wire::encode(command, *form, with_source).into(),
        });

        self.parcel.weight.worst += sent + allowance;
        self.parcel.weight.likely += sent + allowance.min(self.guess.max(sizing.least()));
        sent + allowance
    }

    fn submit(self, worker: usize, is_only_work: bool) -> Job {
        let quick = self.parcel.commands.len() <= QUICK_COMMANDS
            && self.parcel.weight.likely <= QUICK_WEIGHT;
        let link = self
            .node
            .link(worker, if quick { Lane::Quick } else { Lane::Bulk });
        let ticket = link.submit(Parcel {
            is_only_work,
            ..self.parcel
        });
        Job {
            node: self.node,
            steps: self.steps,
            operation: self.operation,
            ticket,
        }
    }
}
