"""The client of Tallybox, a cache-and-counter service in front of Redis or Valkey.

`Client` blocks and `AsyncClient` awaits. They have the same methods. Times are seconds or `timedelta`s.
"""

from ._cache import AsyncCache, CacheOptions
from ._client import AsyncClient, Cache, Client, Limiter
from ._durations import NO_EXPIRY
from ._errors import CallError, LoadError, LockBusyError, LockLostError, TallyboxError
from ._limiter import (
    AsyncLimiter,
    Decision,
    LimiterOptions,
    Reservation,
    RuleStatus,
    fixed_window,
    sliding_window,
    token_bucket,
)
from ._lock import Lock, LockOptions
from ._transport import ClientOptions
from .v1.reasons import Reason

__all__ = [
    "NO_EXPIRY",
    "AsyncCache",
    "AsyncClient",
    "AsyncLimiter",
    "Cache",
    "CacheOptions",
    "CallError",
    "Client",
    "ClientOptions",
    "Decision",
    "Limiter",
    "LimiterOptions",
    "LoadError",
    "Lock",
    "LockBusyError",
    "LockLostError",
    "LockOptions",
    "Reason",
    "Reservation",
    "RuleStatus",
    "TallyboxError",
    "fixed_window",
    "sliding_window",
    "token_bucket",
]
