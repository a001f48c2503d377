//! Writes of many members or fields, for sorted sets and hashes alike.

use std::time::Duration;

use crate::{
    command::{Arg, Command, Script},
    namespace::Key,
};

static WRITE_ITEMS: Script =
    Script::new("write_items", &[IN_CHUNKS, include_str!("write_items.lua")]).constants(CONSTANTS);
pub static SCRIPTS: &[&Script] = &[&WRITE_ITEMS];

/// Defines `write_in_chunks()`, which needs these constants.
pub const IN_CHUNKS: &str = include_str!("in_chunks.lua");
pub const CONSTANTS: &[(&str, usize)] = &[("CHUNK", PLAIN_ITEMS)];

/// The most arguments of a plain command, which a Transaction must be able to `unpack`.
/// That fails near 8,000 values. Even, so that pairs stay together.
const PLAIN_ITEMS: usize = 2000;

/// `name key [option] items...` and the TTL, as one atomic step. No items make no command.
pub fn write_items(
    name: &'static str,
    key: Key,
    option: Option<&'static str>,
    items: Vec<Arg>,
    ttl: Option<Duration>,
) -> Option<Command> {
    let command = match ttl {
        _ if items.is_empty() => return None,
        None if items.len() <= PLAIN_ITEMS => Command::write(name, key).args(option),
        _ => Command::write(&WRITE_ITEMS, key)
            .arg(ttl)
            .arg(name)
            .arg(option),
    };
    Some(command.args(items))
}
