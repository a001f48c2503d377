"""The duty to load some keys. Each lease ends in a fill or a release."""

import logging
from typing import Any

from . import v1
from ._durations import Time, expiry, to_wire
from ._errors import CallError
from ._transport import Signal, Transport, first_error
from .v1.reasons import Reason

logger = logging.getLogger("tallybox")

# The server's limit on the message of a shared failure.
MAX_FAILURE_SIZE = 1024


class Leases:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.tokens: dict[str, str] = {}

    async def keep_alive(self, ttl: float, stopped: Signal) -> None:
        """A lease that was voided stays void, and its fill stores nothing."""
        renewals = [v1.RenewLeaseRequest(key=key, lease=token, lease_ttl=to_wire(ttl)) for key, token in self._items()]
        while not await stopped.within(ttl / 3):
            warn("could not renew a lease", await self._transport.outcomes(renewals, ttl / 3))

    async def fill(self, values: dict[str, bytes], ttl: Time | None, jitter: Time | None) -> None:
        """Fails only on the caller's own mistake, such as a negative TTL.

        Anything else just leaves an entry uncached, which is no reason to throw away what was loaded.
        """
        fills = [
            v1.FillRequest(key=key, lease=self.tokens[key], value=value, jitter=to_wire(jitter), **expiry(ttl))
            for key, value in values.items()
        ]
        outcomes = await self._transport.outcomes(fills)
        for key, outcome in zip(values, outcomes, strict=True):
            if not isinstance(outcome, CallError):
                del self.tokens[key]
        if (error := first_error(outcomes)) and error.reason == Reason.INVALID_FIELD:
            raise error
        warn("could not store a loaded value", outcomes)

    async def release(self, failure: v1.LoadFailure | None = None) -> None:
        """Gives up the leases that are left."""
        releases = [v1.ReleaseLeaseRequest(key=key, lease=token, failure=failure) for key, token in self._items()]
        self.tokens.clear()

        async def send() -> None:
            warn("could not release a lease, which is left to run out", await self._transport.outcomes(releases))

        if releases:
            await self._transport.shield(send())

    def _items(self) -> list[tuple[str, str]]:
        return list(self.tokens.items())


def failure_of(error: Exception, retry_after: float) -> v1.LoadFailure | None:
    message = f"{type(error).__name__}: {error}".encode(errors="replace")[:MAX_FAILURE_SIZE].decode(errors="ignore")
    return v1.LoadFailure(message=message, retry_after=to_wire(retry_after)) if retry_after > 0 else None


def warn(what: str, outcomes: list[Any]) -> None:
    """Logs a failure, if there is one, that is no reason to fail the caller."""
    if error := first_error(outcomes):
        logger.warning("%s: %s", what, error)
