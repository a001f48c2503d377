//! A request as the Redis library sends it, and its replies as an outcome.
//!
//! A script measures its own reply against the allowance. A value is read with GETRANGE, which
//! costs Redis about what GET does. That cannot tell a miss from an empty value, nor say how long a
//! longer value is, so EXISTS goes beside it the first time, and STRLEN after that.

use redis::{Cmd, Pipeline, RedisWrite, Value};

use crate::{
    backend::request::{Outcome, Request, Size},
    command::{Command, ITEM_OVERHEAD, Verb, Yields},
};

/// Room for a command's name, a script's digest and a few numbers.
const SLACK: usize = 96;

/// How a request is sent.
#[derive(Clone, Copy)]
pub enum Form {
    AsItIs,
    /// A script, with this allowance as its last argument.
    Within(usize),
    /// GETRANGE of one byte more than fits this allowance, and EXISTS.
    RangeAndExists(usize),
    RangeAndLength(usize),
}

impl Form {
    /// `is_alone` says that so little is in flight that even the largest value does no harm.
    pub fn of(request: &Request, allowance: usize, is_alone: bool) -> Self {
        match (request.command.yields, request.allowance.known) {
            (Yields::Nothing, _) | (Yields::Value, Size::Unclear) => Self::AsItIs,
            (Yields::Value, Size::Unknown) if is_alone => Self::AsItIs,
            (Yields::Value, Size::Unknown) => Self::RangeAndExists(allowance),
            (Yields::Value, _) => Self::RangeAndLength(allowance),
            _ => Self::Within(allowance),
        }
    }
}

/// The name of the Redis command that a request stands for.
pub fn name_of(request: &Request) -> &'static str {
    match request.command.verb {
        Verb::Script(_) if request.with_source => "EVAL",
        Verb::Script(_) => "EVALSHA",
        Verb::Plain(name) => name,
    }
}

pub fn write(request: &Request, form: Form, pipeline: &mut Pipeline) {
    let mut add = |command: Cmd| {
        if request.asking {
            pipeline.cmd("ASKING");
        }
        pipeline.add_command(command);
    };
    let command = &*request.command;
    let (allowance, question) = match form {
        Form::AsItIs => return add(encode(name_of(request), command, request.with_source)),
        Form::Within(allowance) => {
            let mut script = encode(name_of(request), command, request.with_source);
            script.arg(allowance);
            return add(script);
        }
        Form::RangeAndExists(allowance) => (allowance, "EXISTS"),
        Form::RangeAndLength(allowance) => (allowance, "STRLEN"),
    };
    let mut range = encode("GETRANGE", command, false);
    range.arg("0").arg(last_offset(allowance));
    add(range);
    add(encode(question, command, false));
}

/// Takes the replies to what [`write`] added.
pub fn read(form: Form, asking: bool, replies: &mut impl Iterator<Item = Value>) -> Outcome {
    let mut next = || replies.nth(usize::from(asking)).unwrap_or_default();
    let (reply, allowance) = match form {
        Form::AsItIs | Form::Within(_) => return Outcome::Reply(next()),
        Form::RangeAndExists(allowance) | Form::RangeAndLength(allowance) => (next(), allowance),
    };
    let answer = next();
    let length = match &reply {
        Value::BulkString(part) if part.is_empty() || part.len() > last_offset(allowance) => {
            part.len()
        }
        _ => return Outcome::Reply(reply),
    };
    Outcome::Resize(match (form, answer) {
        (_, error @ Value::ServerError(_)) => return Outcome::Reply(error),
        (Form::RangeAndExists(_), Value::Int(0)) => return Outcome::Reply(Value::Nil),
        (Form::RangeAndLength(_), Value::Int(whole @ 1..)) => {
            Size::Exactly(whole as usize + ITEM_OVERHEAD)
        }
        (Form::RangeAndExists(_), _) if length > 0 => Size::AtLeast(length + ITEM_OVERHEAD),
        _ => Size::Unclear,
    })
}

fn encode(name: &str, command: &Command, with_source: bool) -> Cmd {
    let words = command.key_count() + command.args.len() + 4;
    let mut wire = Cmd::with_capacity(words, command.size() + SLACK);
    wire.write_arg(name.as_bytes());
    if let Verb::Script(script) = command.verb {
        let script = if with_source {
            script.source()
        } else {
            script.sha1()
        };
        wire.arg(script).arg(command.key_count());
    }
    for key in command.keys() {
        wire.write_arg(key.as_bytes());
    }
    for arg in &command.args {
        arg.with_bytes(|bytes| wire.write_arg(bytes));
    }
    wire
}

/// Where a GETRANGE ends: at the first byte that does not fit the allowance.
fn last_offset(allowance: usize) -> usize {
    allowance.saturating_sub(ITEM_OVERHEAD)
}
