//! Every way a call can fail, and the one place where a failure becomes a gRPC status.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use tonic::{
    Code, Status,
    metadata::{MetadataMap, MetadataValue},
};
use tonic_types::{ErrorDetails, StatusExt};

use crate::pb::{self, ErrorReason};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The `domain` of every `google.rpc.ErrorInfo`.
const DOMAIN: &str = "tallybox";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{field}` {problem}")]
    Invalid {
        field: &'static str,
        problem: Cow<'static, str>,
    },
    #[error("`{field}` is past the limit of {limit} (`{setting}`)")]
    PastLimit {
        field: &'static str,
        setting: &'static str,
        limit: usize,
    },
    #[error("`request_id` was already used on this key with other arguments")]
    RequestIdReused,
    #[error(
        "the keys are in different cluster slots; give them the same hash tag, \
         as in `{{user:7}}:cart` and `{{user:7}}:total`"
    )]
    CrossSlot,
    #[error("{list}[{index}]: {error}")]
    InItem {
        list: &'static str,
        index: usize,
        error: Box<Error>,
    },

    #[error("this namespace has no policy `{0:.64}`")]
    UnknownPolicy(String),

    #[error("the key holds another type")]
    WrongType,
    #[error("the key does not hold an integer")]
    NotAnInteger,
    #[error("the stored {0} is not UTF-8")]
    NotUtf8(&'static str),
    #[error("Redis refused the command: {0}")]
    RedisRefused(Arc<str>),
    #[error("the counter would overflow 64 bits")]
    CounterOverflow,
    #[error("the request is larger than {0} bytes (`max_request_size`)")]
    RequestTooLarge(usize),
    #[error("`grpc-encoding` must be gzip or identity")]
    UnknownEncoding,
    #[error("Redis is out of memory")]
    RedisOutOfMemory,
    #[error("the reply would be larger than `max_reply_size`; ask for less at a time")]
    ReplyTooLarge,

    #[error("no valid credential: send `authorization: Bearer <token>` or a client certificate")]
    InvalidCredential,
    #[error("this client may not use the namespace `{0}`")]
    NamespaceDenied(String),
    #[error("this client does not have {0} access")]
    AccessDenied(&'static str),

    #[error("Redis is unavailable: {0}")]
    RedisUnavailable(Arc<str>),
    #[error("the server is overloaded: `{0}` is reached")]
    Overloaded(&'static str),
    #[error("the server is overloaded: this client's calls are waiting too long")]
    Backlogged,
    #[error("open the stream again: {0}")]
    Reconnect(&'static str),
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the write was sent to Redis and may have been applied: {0}")]
    OutcomeUnknown(Arc<str>),
    #[error("the deadline passed; a write may have been applied")]
    DeadlineExceeded,
    #[error("the caller cancelled the call")]
    Cancelled,
}

impl Error {
    pub fn invalid(field: &'static str, problem: impl Into<Cow<'static, str>>) -> Self {
        Self::Invalid {
            field,
            problem: problem.into(),
        }
    }

    /// For a number that is no value of its enum.
    pub fn unknown_choice(field: &'static str) -> Self {
        Self::invalid(field, "is not one that this server knows")
    }

    /// Says which item of a repeated field was at fault.
    pub fn in_item(self, list: &'static str, index: usize) -> Self {
        Self::InItem {
            list,
            index,
            error: Box::new(self),
        }
    }

    pub fn code(&self) -> Code {
        self.classify().0
    }

    /// The stable reason, as callers see it.
    pub fn reason(&self) -> &'static str {
        match self.classify() {
            (Code::Cancelled, _) => "CANCELLED",
            (_, reason) => reason.as_str_name().trim_start_matches("ERROR_REASON_"),
        }
    }

    fn classify(&self) -> (Code, ErrorReason) {
        use ErrorReason as Reason;
        match self {
            Self::Invalid { .. } => (Code::InvalidArgument, Reason::InvalidField),
            Self::PastLimit { .. } => (Code::InvalidArgument, Reason::LimitExceeded),
            Self::RequestIdReused => (Code::InvalidArgument, Reason::RequestIdReused),
            Self::CrossSlot => (Code::InvalidArgument, Reason::CrossSlot),
            Self::InItem { error, .. } => error.classify(),
            Self::UnknownPolicy(_) => (Code::NotFound, Reason::UnknownPolicy),
            Self::WrongType => (Code::FailedPrecondition, Reason::WrongType),
            Self::NotAnInteger => (Code::FailedPrecondition, Reason::NotAnInteger),
            Self::NotUtf8(_) => (Code::FailedPrecondition, Reason::NotUtf8),
            Self::RedisRefused(_) => (Code::FailedPrecondition, Reason::RedisRefused),
            Self::CounterOverflow => (Code::OutOfRange, Reason::CounterOverflow),
            Self::RequestTooLarge(_) => (Code::OutOfRange, Reason::RequestTooLarge),
            Self::UnknownEncoding => (Code::Unimplemented, Reason::UnknownEncoding),
            Self::RedisOutOfMemory => (Code::ResourceExhausted, Reason::RedisOutOfMemory),
            Self::ReplyTooLarge => (Code::ResourceExhausted, Reason::ReplyTooLarge),
            Self::InvalidCredential => (Code::Unauthenticated, Reason::InvalidCredential),
            Self::NamespaceDenied(_) => (Code::PermissionDenied, Reason::NamespaceDenied),
            Self::AccessDenied(_) => (Code::PermissionDenied, Reason::AccessDenied),
            Self::RedisUnavailable(_) => (Code::Unavailable, Reason::RedisUnavailable),
            Self::Overloaded(_) | Self::Backlogged => (Code::Unavailable, Reason::Overloaded),
            Self::ShuttingDown | Self::Reconnect(_) => (Code::Unavailable, Reason::ShuttingDown),
            Self::OutcomeUnknown(_) => (Code::Unknown, Reason::OutcomeUnknown),
            Self::DeadlineExceeded => (Code::DeadlineExceeded, Reason::DeadlineExceeded),
            Self::Cancelled => (Code::Cancelled, Reason::Unspecified),
        }
    }

    fn metadata(&self) -> HashMap<String, String> {
        let pairs: &[(&str, &str)] = match self {
            Self::Invalid { field, .. } => &[("field", field)],
            Self::PastLimit { field, setting, .. } => &[("field", field), ("setting", setting)],
            Self::Overloaded(setting) => &[("setting", setting)],
            Self::InItem { error, .. } => return error.metadata(),
            _ => &[],
        };
        pairs
            .iter()
            .map(|&(name, value)| (name.into(), value.into()))
            .collect()
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let details = ErrorDetails::with_error_info(error.reason(), DOMAIN, error.metadata());
        let mut headers = MetadataMap::new();
        match error {
            // At random, so that those refused together do not return together.
            Error::Overloaded(_) | Error::Backlogged => headers.insert(
                "grpc-retry-pushback-ms",
                rand::random_range(50..150_u32).into(),
            ),
            Error::UnknownEncoding => headers.insert(
                "grpc-accept-encoding",
                MetadataValue::from_static("gzip,identity"),
            ),
            _ => None,
        };
        Status::with_error_details_and_metadata(error.code(), error.to_string(), details, headers)
    }
}

impl From<Error> for pb::OperationError {
    fn from(error: Error) -> Self {
        Self {
            code: error.code().into(),
            reason: error.reason().into(),
            message: error.to_string(),
        }
    }
}
