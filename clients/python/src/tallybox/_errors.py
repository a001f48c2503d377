"""What the client raises."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from .v1 import OperationError
from .v1.reasons import Reason

_CODES = {code.value[0]: code for code in StatusCode}
_BROKEN = (StatusCode.UNAVAILABLE, StatusCode.INTERNAL, StatusCode.CANCELLED, StatusCode.UNKNOWN)
# gRPC has no other way to say that it had no connection. Any other words count as a lost answer.
_UNCONNECTED = ("failed to connect to all addresses", "connections to all backends failing", "errors resolving")


class TallyboxError(Exception):
    """The base of this package's exceptions."""


@dataclass(eq=False)
class CallError(TallyboxError):
    """The failure of a call.

    After `StatusCode.UNAVAILABLE` it is safe to make the call again. After `Reason.OUTCOME_UNKNOWN` or
    `Reason.DEADLINE_EXCEEDED`, a write may have been applied. `reason` is None if the failure came from the
    connection or a proxy.
    """

    code: StatusCode
    reason: Reason | None
    message: str
    # The request may have reached the server, and no answer came.
    _lost: bool = field(default=False, repr=False)
    # How long the server asked to be left alone, in seconds. Negative means for good.
    _pushback: float = field(default=0, repr=False)

    def __str__(self) -> str:
        return f"{self.reason or self.code.name}: {self.message}"

    def __reduce__(self) -> tuple[Any, ...]:
        return CallError, (self.code, self.reason, self.message, self._lost, self._pushback)


class LoadError(TallyboxError):
    """Another caller's loader failed, and nobody may load the key for `retry_after` seconds."""

    def __init__(self, key: str, message: str, retry_after: float) -> None:
        super().__init__(key, message, retry_after)
        self.key, self.message, self.retry_after = key, message, retry_after

    def __str__(self) -> str:
        return f"another caller failed to load {self.key!r}: {self.message}"


class LockBusyError(TallyboxError):
    """Others held the lock for the whole wait."""


class LockLostError(TallyboxError):
    """The lock could not be renewed in time, so another may hold it."""


def timed_out(message: str = "the deadline passed") -> CallError:
    return CallError(StatusCode.DEADLINE_EXCEEDED, Reason.DEADLINE_EXCEEDED, message)


def abandoned() -> CallError:
    return CallError(StatusCode.UNAVAILABLE, None, "the batch was abandoned", _lost=True)


def from_operation(error: OperationError) -> CallError:
    return CallError(_CODES[error.code], Reason.__members__.get(error.reason), error.message)


def from_grpc(failure: Any) -> CallError:
    """Reads an RpcError, of the blocking or the asyncio API."""
    error = CallError(failure.code(), None, failure.details() or "")
    if error.code == StatusCode.DEADLINE_EXCEEDED:
        return timed_out(error.message)
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        if detail.Unpack(info := error_details_pb2.ErrorInfo()) and info.domain == "tallybox":
            error.reason = Reason.__members__.get(info.reason)
    with suppress(KeyError, ValueError):
        error._pushback = int(trailers["grpc-retry-pushback-ms"]) / 1000
    if error.reason is None and error.code in _BROKEN and not error.message.startswith(_UNCONNECTED):
        error.code, error._lost = StatusCode.UNAVAILABLE, True
    return error
