//! Checks of how a call failed.

use std::fmt::Debug;

use tonic::{Code, Status};
use tonic_types::{ErrorInfo, StatusExt};

#[track_caller]
pub fn error_info(status: &Status) -> ErrorInfo {
    let info = status.get_details_error_info();
    let info = info.unwrap_or_else(|| panic!("no ErrorInfo in {status:?}"));
    assert_eq!(info.domain, "tallybox");
    info
}

/// Asserts the code, the `ErrorInfo` reason, and that the message contains `mention`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, Status>, code: Code, reason: &str, mention: &str) {
    let status = match result {
        Ok(answer) => panic!("expected {reason}, got {:.500}", format!("{answer:?}")),
        Err(status) => status,
    };
    assert_eq!(status.code(), code, "{status:?}");
    assert_eq!(error_info(&status).reason, reason, "{status:?}");
    assert!(
        status.message().contains(mention),
        "no {mention:?} in {status:?}"
    );
}

/// Asserts a refusal that names `field`.
#[track_caller]
pub fn assert_invalid<T: Debug>(result: Result<T, Status>, field: &str) {
    assert_fails(result, Code::InvalidArgument, "INVALID_FIELD", field);
}

/// Asserts a refusal that names `setting`.
#[track_caller]
pub fn assert_past_limit<T: Debug>(result: Result<T, Status>, setting: &str) {
    assert_fails(result, Code::InvalidArgument, "LIMIT_EXCEEDED", setting);
}
