"""One call, whether it may be repeated, and how several make a Batch. There is no I/O here."""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from . import v1
from ._errors import CallError, from_operation
from .v1 import service_pb2
from .v1.reasons import Reason

RETRIES = 4
FIRST_PAUSE = 0.05
# These keep a Batch well under the server's default max_items and max_request_size.
MAX_OPERATIONS = 256
MAX_OPERATION_SIZE = 16 << 10

# The RPCs that need no request id to be safe to run twice.
_HARMLESS = {
    *("Get", "MGet", "TTL", "Inspect", "Scan", "GetInt", "InspectRateLimit", "ZRank", "ZCard", "ZRange"),
    *("ZRangeByScore", "HGet", "HGetAll", "GetOrLease", "RenewLease", "Acquire", "Status", "Top"),
}
# A Batch refused with one of these ran nothing, and perhaps for the fault of just one call.
_REFUSALS = (StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE, StatusCode.PERMISSION_DENIED)


@dataclass(frozen=True, slots=True)
class Method:
    """What the descriptors say of an RPC."""

    path: str
    response_type: Any
    operation_case: str | None
    harmless: bool
    takes_id: bool
    can_wait: bool


_CASES = {case.message_type: case.name for case in v1.Operation.DESCRIPTOR.fields}
METHODS: dict[Any, Method] = {
    GetMessageClass(rpc.input_type): Method(
        path=f"/{service.full_name}/{rpc.name}",
        response_type=GetMessageClass(rpc.output_type),
        operation_case=_CASES.get(rpc.input_type),
        harmless=rpc.name in _HARMLESS,
        takes_id="request_id" in rpc.input_type.fields_by_name,
        can_wait="wait" in rpc.input_type.fields_by_name,
    )
    for service in service_pb2.DESCRIPTOR.services_by_name.values()
    for rpc in service.methods
}


class Call:
    __slots__ = ("deadline", "in_doubt", "method", "outcome", "own_id", "request")

    def __init__(self, request: Any, deadline: float) -> None:
        self.request = request
        self.deadline = deadline
        self.method = METHODS[type(request)]
        self.own_id = self.method.takes_id and not request.request_id
        # A write may have been applied, which a new call would apply again.
        self.in_doubt = False
        # The response or a CallError. None means that it has yet to be sent, and alone.
        self.outcome: Any = None

    def fits_batch(self) -> bool:
        request = self.request
        if self.method.can_wait and (not request.HasField("wait") or request.wait.ByteSize()):
            return False
        return self.method.operation_case is not None and request.ByteSize() <= MAX_OPERATION_SIZE

    def pause_before_retry(self, attempt: int, now: float) -> float | None:
        """None if the outcome is final."""
        error = self.outcome
        if not isinstance(error, CallError) or error.code != StatusCode.UNAVAILABLE:
            return None
        repeatable = self.method.harmless or self.method.takes_id
        self.in_doubt |= error._lost and (self.own_id or not repeatable)
        # Given an id, the server says this also when Redis's reply was lost.
        self.in_doubt |= self.own_id and error.reason == Reason.REDIS_UNAVAILABLE
        pause: float = max(FIRST_PAUSE * 2**attempt, error._pushback) * random.uniform(1, 1.5)
        safe = repeatable or not self.in_doubt
        if safe and attempt < RETRIES and error._pushback >= 0 and now + pause < self.deadline:
            self.outcome = None
            return pause
        if self.in_doubt:
            self.outcome = CallError(StatusCode.UNKNOWN, Reason.OUTCOME_UNKNOWN, error.message)
        return None


def in_batches(calls: list[Call]) -> Iterator[list[Call]]:
    return (calls[start : start + MAX_OPERATIONS] for start in range(0, len(calls), MAX_OPERATIONS))


def pack(calls: list[Call]) -> Call:
    request = v1.BatchRequest()
    for call in calls:
        getattr(request.operations.add(), call.method.operation_case or "").CopyFrom(call.request)
    return Call(request, max(call.deadline for call in calls))


def unpack(batch: Call) -> list[Any]:
    """The outcome of each call in a Batch."""
    if isinstance(error := batch.outcome, CallError):
        return [None if error.code in _REFUSALS else copy.copy(error) for _ in batch.request.operations]
    return [_outcome_of(result) for result in batch.outcome.results]


def _outcome_of(result: v1.OperationResult) -> Any:
    case = result.WhichOneof("response") or "error"
    if case != "error":
        return getattr(result, case)
    return None if result.error.reason == Reason.REPLY_TOO_LARGE else from_operation(result.error)
