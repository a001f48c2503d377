"""Times, as callers give them and as the wire carries them."""

import math
from datetime import timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration

Time = float | timedelta

NO_EXPIRY = math.inf
"""The TTL of a key that is kept for ever."""


def seconds(time: Time) -> float:
    return time.total_seconds() if isinstance(time, timedelta) else time


def to_wire(time: Time | None) -> Duration | None:
    if time is None:
        return None
    # Microseconds, so that a float's error does not spoil a whole number of milliseconds.
    whole, microseconds = divmod(round(seconds(time) * 1e6), 1_000_000)
    return Duration(seconds=whole, nanos=microseconds * 1000)


def from_wire(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def expiry(ttl: Time | None) -> dict[str, Any]:
    """The fields of a request that say when its key expires."""
    return {"no_expiry": True} if ttl == NO_EXPIRY else {"ttl": to_wire(ttl)}
