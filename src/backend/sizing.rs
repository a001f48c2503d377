//! Keeps the replies of reads within a bound that is known before they are sent.
//!
//! Checking a reply afterwards is too late: a thousand GETs of a large value in one pipeline have
//! by then taken gigabytes in Redis and here. So each read gets an allowance. A script measures
//! its reply against it. A value is read with GETRANGE, which costs Redis about what GET does, and
//! if that does not settle the matter, a further trip does:
//!
//! ```text
//! GETRANGE ── too long ──────────────────> STRLEN ──> GETRANGE with that allowance
//!          └─ empty ──> EXISTS ── yes ───────┘    └─> GET, if the length is zero
//!                              └─ no: a miss
//! ```

use redis::Value;

use crate::command::{Command, ITEM_OVERHEAD, Yields};

/// Room for a value much larger than the last ones, at no cost to a small one.
const SMALLEST_ALLOWANCE: usize = 4 << 10;

/// A value that keeps changing under these questions is then read with a plain GET.
const MOST_TRIPS: u8 = 8;

/// What is known of the size of one command's reply.
#[derive(Clone, Copy, Default)]
pub struct Sizing {
    state: State,
    trips: u8,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unknown,
    MaybeMissing,
    Unmeasured,
    AtLeast(usize),
    Empty,
}

/// How a command is to be sent.
#[derive(Clone, Copy, Default)]
pub enum Form {
    #[default]
    AsItIs,
    /// A script, with this allowance as its last argument.
    Within(usize),
    /// GETRANGE of one byte more than fits this allowance.
    Range(usize),
    /// A plain GET, counted at this allowance.
    Whole(usize),
    Exists,
    Length,
}

impl Form {
    pub fn allowance(self) -> usize {
        match self {
            Self::Within(bytes) | Self::Range(bytes) | Self::Whole(bytes) => bytes,
            Self::AsItIs | Self::Exists | Self::Length => 0,
        }
    }
}

/// What a read has to go by.
pub struct Outlook {
    /// What is left of its call's reply.
    pub room: usize,
    /// A size that the connection's recent reads stayed within.
    pub guess: usize,
    /// Whether a read of this call has already turned out too large.
    pub crowded: bool,
    /// Whether so little is in flight that even the largest reply does no harm.
    pub quiet: bool,
}

impl Sizing {
    /// The size that the reply is known to reach.
    pub fn least(&self) -> usize {
        match self.state {
            State::AtLeast(bytes) => bytes,
            _ => 0,
        }
    }

    pub fn form(&self, command: &Command, outlook: &Outlook) -> Form {
        let (room, guess) = (outlook.room, outlook.guess.max(SMALLEST_ALLOWANCE));
        match (command.yields, self.state) {
            (Yields::Nothing, _) => Form::AsItIs,
            (Yields::Rationed, _) => Form::Within(room),
            // A collection's script reports only how far it got, so its allowance grows in leaps.
            (Yields::Measured | Yields::Collection | Yields::Removed, _) => {
                Form::Within(guess.max(self.least() * 4).min(room))
            }
            (Yields::Value, _) if self.trips >= MOST_TRIPS => Form::Whole(room),
            (Yields::Value, State::Unknown) if outlook.quiet => Form::Whole(room),
            (Yields::Value, State::Unknown) if outlook.crowded => Form::Length,
            (Yields::Value, State::Unknown) => Form::Range(guess.min(room)),
            (Yields::Value, State::MaybeMissing) => Form::Exists,
            (Yields::Value, State::Unmeasured) => Form::Length,
            (Yields::Value, State::AtLeast(bytes)) => Form::Range((bytes + bytes / 8).min(room)),
            (Yields::Value, State::Empty) => Form::Whole(ITEM_OVERHEAD.min(room)),
        }
    }

    /// The command's reply, if this settles it. Otherwise the command is to be sent again.
    pub fn settle(&mut self, form: Form, reply: Value) -> Option<Value> {
        self.state = match (form, &reply) {
            (Form::Range(_), Value::BulkString(part)) if part.is_empty() => State::MaybeMissing,
            (Form::Range(allowance), Value::BulkString(part))
                if part.len() > last_offset(allowance) =>
            {
                State::Unmeasured
            }
            (Form::Exists, Value::Int(0)) => return Some(Value::Nil),
            (Form::Exists, Value::Int(_)) => State::Unmeasured,
            (Form::Length, Value::Int(0)) => State::Empty,
            (Form::Length, Value::Int(length)) => State::AtLeast(*length as usize + ITEM_OVERHEAD),
            (Form::Within(_), Value::ServerError(error)) if error.code() == "OVERSIZE" => {
                State::AtLeast(
                    error
                        .details()
                        .and_then(|bytes| bytes.parse().ok())
                        .unwrap_or(usize::MAX),
                )
            }
            _ => return Some(reply),
        };
        self.trips = self.trips.saturating_add(1);
        None
    }
}

/// What a read may take of its reply's `room`, once `overflows` others have turned out too large.
///
/// Finding that a collection is too large costs Redis as much as reading one that just fits. So each
/// overflow halves the room for the next, as in `transaction.lua`, and one call cannot tie Redis up.
pub fn room_for(command: &Command, room: usize, overflows: u32) -> usize {
    const ALWAYS_TRIED: usize = 64 << 10;
    match command.yields {
        Yields::Collection => room.unbounded_shr(overflows).max(room.min(ALWAYS_TRIED)),
        _ => room,
    }
}

/// Where a GETRANGE ends: at the first byte that does not fit the allowance.
pub fn last_offset(allowance: usize) -> usize {
    allowance.saturating_sub(ITEM_OVERHEAD)
}
