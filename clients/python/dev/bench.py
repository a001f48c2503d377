"""Measures `Client` or `AsyncClient` beside redis-py with hiredis, as clients/bench.py describes."""

import asyncio
import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import limits
import limits.aio
import redis.asyncio

import tallybox
from tallybox import v1
from tallybox.v1.service_pb2_grpc import CacheServiceStub

IN_FLIGHT, KEY_COUNT, ALLOWANCE = 64, 1000, 1_000_000
MODE, TALLYBOX, REDIS, WARM_UP, MEASURE = sys.argv[1:]
Operation = Callable[[str], Any]


def keys(kind: str) -> list[str]:
    """Spelled as Redis has them, so that the client and the library read the same ones."""
    return [f"default:{kind}:{number}" for number in range(KEY_COUNT)]


async def run(seconds: str, callers: int, names: list[str], operation: Operation) -> int:
    done, end = itertools.count(), time.monotonic() + float(seconds)

    def call_in_thread(_: int) -> None:
        while time.monotonic() < end:
            operation(names[next(done) % KEY_COUNT])

    async def call_in_task() -> None:
        while time.monotonic() < end:
            await operation(names[next(done) % KEY_COUNT])

    if MODE == "blocking":
        with ThreadPoolExecutor(callers) as threads:
            list(threads.map(call_in_thread, range(callers)))
    else:
        await asyncio.gather(*(call_in_task() for _ in range(callers)))
    return next(done)


async def measure(name: str, callers: int, kind: str, operation: Operation) -> None:
    names = keys(kind)
    await run(WARM_UP, callers, names, operation)
    started, cpu_before = time.monotonic(), time.process_time()
    operations = await run(MEASURE, callers, names, operation)
    print(name, operations, time.monotonic() - started, time.process_time() - cpu_before)


def connect() -> tuple[Any, Any, Any, Any]:
    url = f"redis://{REDIS}"
    if MODE == "blocking":
        limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.RedisStorage(url))
        return tallybox.Client(TALLYBOX), grpc.insecure_channel(TALLYBOX), redis.Redis.from_url(url), limiter
    storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy")
    return (
        tallybox.AsyncClient(TALLYBOX),
        grpc.aio.insecure_channel(TALLYBOX),
        redis.asyncio.Redis.from_url(url),
        limits.aio.strategies.FixedWindowRateLimiter(storage),
    )


async def main() -> None:
    redis.Redis.from_url(f"redis://{REDIS}").mset({key: bytes(100) for key in keys("value")})
    client, channel, library, library_limiter = connect()
    stub = CacheServiceStub(channel)
    limiter, rule = client.limiter(tallybox.fixed_window(ALLOWANCE, 3600)), limits.RateLimitItemPerHour(ALLOWANCE)

    await measure("get/client", IN_FLIGHT, "value", client.get)
    await measure("get/library", IN_FLIGHT, "value", library.get)
    await measure("incr/client", IN_FLIGHT, "count", client.incr)
    await measure("incr/library", IN_FLIGHT, "count", library.incr)
    await measure("limit/client", IN_FLIGHT, MODE, limiter.allow)
    await measure("limit/library", IN_FLIGHT, MODE, lambda key: library_limiter.hit(rule, key))
    await measure("lone/client", 1, "value", client.get)
    await measure("lone/library", 1, "value", library.get)
    await measure("lone/stub", 1, "value", lambda key: stub.Get(v1.GetRequest(key=key), timeout=5))


if __name__ == "__main__":
    asyncio.run(main())
