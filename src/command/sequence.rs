//! Several commands on one key as one script, so that they take one round trip.
//!
//! A read that turns out too large is sent again, and must then not see a write that came after
//! it. In a plain pipeline that write would have to wait for the read's reply.

use std::sync::LazyLock;

use super::{Arg, Command, Effect, NESTED, Script, Verb, Yields};
use crate::namespace::Helper;

/// A script costs Redis something for each one that it can call, so plain commands get their own.
static OF_PLAIN_COMMANDS: LazyLock<Script> = LazyLock::new(|| script([]));

/// The sequence that can run these scripts.
pub fn script(callees: impl IntoIterator<Item = &'static Script>) -> Script {
    const FILES: &[&str] = &[NESTED, include_str!("sequence.lua")];
    Script::new("sequence", FILES).measuring().calling(callees)
}

/// How many bytes of stored data a member of a sequence may return.
#[derive(Clone, Copy)]
pub enum Room {
    /// It returns none.
    None,
    Bytes(usize),
    /// What the read before it left over.
    Rest,
}

impl Command {
    /// Whether `sequence`, from [`script`], can run this command.
    pub fn fits_in(&self, sequence: &Script) -> bool {
        match self.verb {
            Verb::Plain(_) => self.key_count() <= 1 && self.args.len() <= super::MOST_NESTED_ARGS,
            Verb::Script(script) => sequence.can_call(script),
        }
    }

    /// Its reply lists the members' replies, up to the first that is too large.
    pub fn sequence(
        members: &[(&Command, Room)],
        of_scripts: &'static Script,
        clustered: bool,
    ) -> Self {
        let any = |test: fn(&Command) -> bool| members.iter().any(|(member, _)| test(member));
        let script = match any(|member| matches!(member.verb, Verb::Script(_))) {
            true => of_scripts,
            false => &OF_PLAIN_COMMANDS,
        };
        let key = members[0].0.key.clone();
        // This key is always missing, which makes a node refuse the script while the slot moves.
        let absent = clustered.then(|| key.helper(Helper::Absent, b""));
        let mut sequence = Self::read(script, key).on_keys([]).yields(Yields::Measured);
        if any(|member| member.effect != Effect::Read) {
            sequence.effect = Effect::Write;
        }
        sequence.expendable = !any(Command::is_confirmed);
        for (member, room) in members {
            let room = match room {
                Room::None => Arg::from(""),
                Room::Bytes(bytes) => Arg::from(*bytes),
                Room::Rest => Arg::from("="),
            };
            sequence = sequence.arg(room).nest((*member).clone());
        }
        sequence.with_keys(absent)
    }
}
