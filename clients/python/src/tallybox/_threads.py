"""The transport of `Client`, which gathers the calls of several threads as Nagle's algorithm gathers bytes.

A call leaves at once unless another left within MAX_HOLD and is still unanswered. Otherwise it joins a group,
which the group's first caller sends. So there is no thread of the client's own for a fork to lose.
"""

import contextvars
import os
import threading
import time
from collections.abc import Coroutine
from time import monotonic
from typing import Any

import grpc

from ._calls import MAX_OPERATIONS, Call
from ._errors import abandoned, from_grpc, timed_out
from ._transport import DEADLINE_SLACK, Headers, Transport, finish

# The longest that a call waits for company, however slow the answers before it.
MAX_HOLD = 0.001

_opening = threading.Lock()
# Another thread may hold it at the moment of a fork.
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


class ThreadSignal(threading.Event):
    async def within(self, timeout: float) -> bool:
        return self.wait(timeout)


class Group:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.outcomes: list[Any] = []
        self.may_leave = threading.Event()
        self.answered = threading.Event()


class ThreadTransport(Transport):
    def connect(self) -> Any:
        if self._owner != os.getpid():
            with _opening:
                if self._owner != os.getpid():
                    self._mutex = threading.Lock()
                    self._gathering: Group | None = None
                    self._held_until = 0.0
                    # Only the answer to the latest RPC ends the hold, or else a few slow answers would split the
                    # callers into ever more, ever smaller batches.
                    self._latest: Call | Group | None = None
                    self._open(grpc, os.getpid())
        return self._channel

    def close(self) -> None:
        if self._owner == os.getpid():
            self._channel.close()

    async def send_alone(self, call: Call, headers: Headers = ()) -> None:
        rpc = self._rpcs[call.method.path]
        try:
            call.outcome = rpc(call.request, timeout=call.deadline - monotonic(), metadata=self.headers + headers)
        except grpc.RpcError as failure:
            call.outcome = from_grpc(failure)

    async def send_in_company(self, call: Call) -> None:
        with self._mutex:
            group, now = self._gathering, monotonic()
            if group is None and now >= self._held_until:
                self._held_until, self._latest = now + MAX_HOLD, call
            else:
                if group is None or len(group.calls) == MAX_OPERATIONS:
                    group = self._gathering = Group()
                place = len(group.calls)
                group.calls.append(call)
        if group is None:
            await self.send_alone(call)
            self._end_hold(call)
            return
        if place == 0:
            self._lead(group)
        call.outcome = group.outcomes[place] if group.answered.wait(call.deadline - monotonic()) else timed_out()

    def _lead(self, group: Group) -> None:
        waited = False
        try:
            group.may_leave.wait(self._held_until - monotonic())
            waited = True
        finally:
            with self._mutex:
                if self._gathering is group:
                    self._gathering = None
                self._held_until, self._latest = monotonic() + MAX_HOLD, group
            if waited and group.calls[0].deadline > max(call.deadline for call in group.calls) - DEADLINE_SLACK:
                finish(self._deliver(group))
            else:  # The leader was interrupted, or may have to give up before the others.
                self.spawn(self._deliver(group))

    async def _deliver(self, group: Group) -> None:
        try:
            group.outcomes = await self.send_batch(group.calls)
        finally:
            group.outcomes = group.outcomes or [abandoned() for _ in group.calls]
            self._end_hold(group)
            group.answered.set()

    def _end_hold(self, answered: Call | Group) -> None:
        with self._mutex:
            if answered is self._latest:
                self._held_until, self._latest = 0, None
                if self._gathering:
                    self._gathering.may_leave.set()

    async def sleep(self, pause: float) -> None:
        time.sleep(pause)  # noqa: ASYNC251, since no event loop runs this

    def signal(self) -> ThreadSignal:
        return ThreadSignal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        threading.Thread(
            target=contextvars.copy_context().run, args=(finish, work), name="tallybox", daemon=True
        ).start()

    async def shield(self, work: Coroutine[Any, Any, None]) -> None:
        await work
