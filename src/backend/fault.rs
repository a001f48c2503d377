//! Why a node or a deployment could not be used.

use std::sync::Arc;

use crate::error::Error;

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub text: Arc<str>,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    Transient,
    /// Waiting cannot help: a wrong password, say, or a Redis that is too old.
    Permanent,
    /// The ACL does not allow the command.
    Forbidden,
    /// It answers reads, and refuses writes.
    ReadOnly,
}

impl Fault {
    pub fn transient(text: impl Into<Arc<str>>) -> Self {
        Self::new(FaultKind::Transient, text)
    }

    pub fn permanent(text: impl Into<Arc<str>>) -> Self {
        Self::new(FaultKind::Permanent, text)
    }

    pub fn read_only(text: impl Into<Arc<str>>) -> Self {
        Self::new(FaultKind::ReadOnly, text)
    }

    pub fn new(kind: FaultKind, text: impl Into<Arc<str>>) -> Self {
        let text = text.into();
        Self { text, kind }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::RedisUnavailable(fault.text)
    }
}
