"""The transport of `AsyncClient`: the calls of one turn of the event loop make one Batch."""

import asyncio
import contextvars
import os
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any

import grpc.aio

from ._calls import Call, in_batches
from ._errors import abandoned, from_grpc, timed_out
from ._transport import DEADLINE_SLACK, Headers, Transport

Waiters = dict[Call, "asyncio.Future[Any]"]


_first_process: int | None = None


def _claim_grpc() -> None:
    """gRPC's asyncio API runs a thread that a fork leaves behind, and a call in the child would then hang or crash."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise RuntimeError("an AsyncClient made calls before this process was forked; use Client for those calls")


class AsyncioSignal(asyncio.Event):
    async def within(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.wait()
        return self.is_set()


class AsyncioTransport(Transport):
    def connect(self) -> Any:
        owner = (os.getpid(), asyncio.get_running_loop())
        if self._owner != owner:
            _claim_grpc()
            self._open(grpc.aio, owner)
            self._loop = owner[1]
            self._gathering: Waiters | None = None
            self._tasks: set[asyncio.Task[None]] = set()
        return self._channel

    async def close(self) -> None:
        if self._owner is not None:
            channel = self.connect()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await channel.close()

    async def send_alone(self, call: Call, headers: Headers = ()) -> None:
        rpc = self._rpcs[call.method.path]
        try:
            call.outcome = await rpc(call.request, timeout=call.deadline - monotonic(), metadata=self.headers + headers)
        except grpc.RpcError as failure:
            call.outcome = from_grpc(failure)

    async def send_in_company(self, call: Call) -> None:
        waiters = self._gathering
        if waiters is None:
            # The first call of a turn sees who else comes. If nobody does, it needs no task or future.
            waiters = self._gathering = {}
            try:
                await asyncio.sleep(0)
            finally:
                self._gathering = None
                if waiters:
                    # By then this call has joined them, unless it was cancelled.
                    self._loop.call_soon(self._depart, waiters, context=contextvars.Context())
            if not waiters:
                return
        waiters[call] = answered = self._loop.create_future()
        call.outcome = await answered

    def _depart(self, waiters: Waiters) -> None:
        for calls in in_batches([call for call, answered in waiters.items() if not answered.done()]):
            self.spawn(self._deliver(calls, waiters))

    async def _deliver(self, calls: list[Call], waiters: Waiters) -> None:
        def answer(call: Call, outcome: Any) -> None:
            if not waiters[call].done():
                waiters[call].set_result(outcome)

        now, latest = monotonic(), max(call.deadline for call in calls)
        hurried = (call for call in calls if call.deadline < latest - DEADLINE_SLACK)
        timers = [self._loop.call_later(call.deadline - now, answer, call, timed_out()) for call in hurried]
        outcomes = None
        try:
            outcomes = await self.send_batch(calls)
        finally:
            for timer in timers:
                timer.cancel()
            for call, outcome in zip(calls, outcomes or [abandoned() for _ in calls], strict=True):
                answer(call, outcome)

    async def sleep(self, pause: float) -> None:
        await asyncio.sleep(pause)

    def signal(self) -> AsyncioSignal:
        return AsyncioSignal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        # The loop itself keeps only a weak reference to a task.
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def shield(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.shield(self.spawn(work))
