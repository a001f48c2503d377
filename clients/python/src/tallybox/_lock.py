"""Locks that renew themselves."""

import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import TypedDict

from . import v1
from ._durations import Time, seconds, to_wire
from ._errors import CallError, LockBusyError, LockLostError
from ._leases import warn
from ._transport import Transport, check_options
from .v1.reasons import Reason


class LockOptions(TypedDict, total=False):
    ttl: Time
    """How long a process that died keeps the lock. The default is 10 s."""
    wait: Time
    """How long to wait for the lock. The default is not to."""
    limit: int
    """Makes a semaphore, which this many may hold at once. The default is 1."""


@dataclass(frozen=True)
class Lock:
    fence: int
    """Rises with each grant, so that what the lock guards can refuse a holder that was overtaken."""
    lost: threading.Event = field(default_factory=threading.Event)
    """Set once another may hold the lock."""


class Hold:
    """One holder's calls, from taking a lock to giving it back."""

    def __init__(self, transport: Transport, key: str, options: LockOptions) -> None:
        check_options(options, LockOptions)
        self._transport, self._released = transport, transport.signal()
        self._ttl, self._wait = seconds(options.get("ttl", 10)), seconds(options.get("wait", 0))
        self._request = v1.AcquireRequest(
            key=key,
            holder=uuid.uuid4().hex,
            limit=options.get("limit"),
            ttl=to_wire(self._ttl),
            wait=to_wire(self._wait),
        )

    async def acquire(self, on_loss: Callable[[], object] = lambda: None) -> Lock:
        asked = monotonic()
        try:
            grant = await self._transport.call(self._request, self._wait + self._transport.timeout)
            self._request.fence = grant.fence
            self._request.wait.FromSeconds(0)
            # The TTL began at some point of the wait, so after a long one only a renewal tells what is left.
            if grant.acquired and monotonic() - asked > self._ttl / 3:
                asked = monotonic()
                if not (await self._transport.call(self._request)).acquired:
                    raise LockLostError(self._request.key)
        except BaseException as error:
            if not isinstance(error, CallError) or error.reason == Reason.DEADLINE_EXCEEDED:
                self._transport.spawn(self._send_release())  # The grant may have been on its way.
            raise
        if not grant.acquired:
            raise LockBusyError(self._request.key)
        lock = Lock(grant.fence)
        self._transport.spawn(self._keep(lock, asked, on_loss))
        return lock

    async def _keep(self, lock: Lock, renewed: float, on_loss: Callable[[], object]) -> None:
        """Counts a TTL from when its request was sent, so it gives up before the server does."""
        pause = self._ttl / 3
        try:
            while not await self._released.within(min(pause, renewed + self._ttl - monotonic())):
                asked = monotonic()
                if asked >= renewed + self._ttl:
                    return
                (reply,) = await self._transport.outcomes([self._request], renewed + self._ttl - asked)
                if isinstance(reply, CallError):
                    pause = self._ttl / 10
                elif reply.acquired:
                    renewed, pause = asked, self._ttl / 3
                else:
                    return
        finally:
            if not self._released.is_set():
                lock.lost.set()
                on_loss()

    async def release(self) -> None:
        self._released.set()
        await self._transport.shield(self._send_release())

    async def _send_release(self) -> None:
        release = v1.ReleaseRequest(key=self._request.key, holder=self._request.holder)
        warn("could not release a lock, which is left to run out", await self._transport.outcomes([release]))
