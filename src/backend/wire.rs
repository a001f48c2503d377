//! A command as the Redis library sends it.

use redis::{Cmd, RedisWrite};

use super::sizing::{Form, last_offset};
use crate::command::{Command, Verb};

/// Room for a command's name, a script's digest and a few numbers.
const SLACK: usize = 96;

/// `with_source` sends a script itself rather than its digest, so that it cannot meet NOSCRIPT.
pub fn encode(command: &Command, form: Form, with_source: bool) -> Cmd {
    let mut wire = Cmd::with_capacity(
        command.key_count() + command.args.len() + 4,
        command.size() + SLACK,
    );
    wire.arg(name(command, form, with_source));
    if let Verb::Script(script) = command.verb {
        wire.arg(if with_source {
            script.source()
        } else {
            script.sha1()
        })
        .arg(command.key_count());
    }
    command
        .keys()
        .for_each(|key| wire.write_arg(key.as_bytes()));
    command
        .args
        .iter()
        .for_each(|arg| arg.with_bytes(|bytes| wire.write_arg(bytes)));
    match form {
        Form::Within(allowance) => _ = wire.arg(allowance),
        Form::Range(allowance) => _ = wire.arg("0").arg(last_offset(allowance)),
        _ => {}
    }
    wire
}

pub fn name(command: &Command, form: Form, with_source: bool) -> &'static str {
    match (command.verb, form) {
        (Verb::Script(_), _) if with_source => "EVAL",
        (Verb::Script(_), _) => "EVALSHA",
        (_, Form::Range(_)) => "GETRANGE",
        (_, Form::Exists) => "EXISTS",
        (_, Form::Length) => "STRLEN",
        (Verb::Plain(name), _) => name,
    }
}
