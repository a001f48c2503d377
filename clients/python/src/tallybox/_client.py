"""The two clients: the same coroutines, awaited or run to their end."""

import asyncio
import copy
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, cast

from . import v1
from ._asyncio import AsyncioTransport
from ._cache import AsyncCache, CacheOptions
from ._commands import Commands
from ._errors import LockLostError
from ._limiter import AsyncLimiter, LimiterOptions
from ._lock import Hold, Lock, LockOptions
from ._threads import ThreadTransport
from ._transport import ClientOptions, Headers, Transport, finish
from .v1.service_pb2_grpc import AdminServiceStub, CacheServiceStub

if TYPE_CHECKING:
    from .v1.service_pb2_grpc import AdminServiceAsyncStub, CacheServiceAsyncStub

P = ParamSpec("P")
T = TypeVar("T")


class StubChannel:
    """Lies under the generated stubs. Unary calls go through the transport, and streams straight to gRPC."""

    def __init__(self, transport: Transport, run: Callable[[Any], Any]) -> None:
        self._transport, self._run = transport, run
        self.unary_stream = functools.partial(self._stream, "unary_stream")
        self.stream_stream = functools.partial(self._stream, "stream_stream")

    def unary_unary(self, *_: Any, **__: Any) -> Callable[..., Any]:
        def call(request: Any, timeout: float | None = None, metadata: Headers = ()) -> Any:
            # A copy, since it may be given a request id, and its owner may send it again as a new call.
            return self._run(self._transport.call(copy.copy(request), timeout, tuple(metadata or ())))

        return call

    def _stream(self, kind: str, path: str, **codecs: Any) -> Callable[..., Any]:
        def call(*requests: Any, metadata: Headers = (), **options: Any) -> Any:
            rpc = getattr(self._transport.connect(), kind)(path, **codecs)
            return rpc(*requests, metadata=self._transport.headers + tuple(metadata or ()), **options)

        return call


class AsyncClient(Commands):
    """A client for asyncio. Make one and keep it: the first call connects, and concurrent calls travel together.

    `address` is `host:port` or `unix:///path`. Calls are spread over all the addresses that a host has.
    """

    _transport: AsyncioTransport

    def __init__(self, address: str = "localhost:50051", **options: Unpack[ClientOptions]) -> None:
        super().__init__(AsyncioTransport(address, options))
        channel: Any = StubChannel(self._transport, lambda call: call)
        self.rpc = cast("CacheServiceAsyncStub", CacheServiceStub(channel))
        """Every RPC as its generated method, with this client's batching, retries and errors."""
        self.admin = cast("AdminServiceAsyncStub", AdminServiceStub(channel))

    def cache(self, kind: type[T], **options: Unpack[CacheOptions]) -> AsyncCache[T]:
        """A view of the keys as values of `kind`: `str`, `bytes`, or any type that pydantic validates."""
        return AsyncCache(self._transport, kind, options)

    def limiter(self, *rules: v1.Rule, **options: Unpack[LimiterOptions]) -> AsyncLimiter:
        """Limits subjects by these rules, or by a `policy`."""
        return AsyncLimiter(self._transport, rules, options)

    @asynccontextmanager
    async def lock(self, key: str, **options: Unpack[LockOptions]) -> AsyncIterator[Lock]:
        """Holds and renews a lock, or raises `LockBusyError`.

        If the lock is lost, the block is cancelled and raises `LockLostError`.
        """
        hold = Hold(self._transport, key, options)
        scope = asyncio.timeout(None)
        lock = await hold.acquire(on_loss=lambda: scope.reschedule(0))
        try:
            async with scope:
                yield lock
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            await hold.release()
        if lock.lost.is_set():
            raise LockLostError(key)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._core, *args, **kwargs))

    return run


def as_coroutine(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return run


class Cache(Generic[T]):
    """`AsyncCache`, blocking. A loader runs in its caller's thread, and a refresh in a thread of its own."""

    def __init__(self, core: AsyncCache[T]) -> None:
        self._core = core

    def get(self, key: str) -> T | None:
        return finish(self._core.get(key))

    def get_many(self, keys: Iterable[str]) -> dict[str, T]:
        return finish(self._core.get_many(keys))

    def set(self, key: str, value: T) -> None:
        finish(self._core.set(key, value))

    def set_many(self, values: Mapping[str, T]) -> None:
        finish(self._core.set_many(values))

    def get_or_load(self, key: str, load: Callable[[], T], *, tags: Iterable[str] = ()) -> T:
        return finish(self._core.get_or_load(key, as_coroutine(load), tags=tags))

    def get_or_load_many(
        self, keys: Iterable[str], load: Callable[[list[str]], Mapping[str, T]], *, tags: Iterable[str] = ()
    ) -> dict[str, T]:
        return finish(self._core.get_or_load_many(keys, as_coroutine(load), tags=tags))


class Limiter:
    """`AsyncLimiter`, blocking."""

    def __init__(self, core: AsyncLimiter) -> None:
        self._core = core

    allow = blocking(AsyncLimiter.allow)
    peek = blocking(AsyncLimiter.peek)
    reserve = blocking(AsyncLimiter.reserve)
    settle = blocking(AsyncLimiter.settle)


class Client:
    """`AsyncClient`, blocking. Threads share one, and a forked child can go on using its parent's."""

    def __init__(self, address: str = "localhost:50051", **options: Unpack[ClientOptions]) -> None:
        self._transport = ThreadTransport(address, options)
        self._core = Commands(self._transport)
        channel: Any = StubChannel(self._transport, finish)
        self.rpc: CacheServiceStub = CacheServiceStub(channel)
        """Every RPC as its generated method, with this client's batching, retries and errors."""
        self.admin: AdminServiceStub = AdminServiceStub(channel)

    get = blocking(Commands.get)
    get_many = blocking(Commands.get_many)
    set = blocking(Commands.set)
    set_many = blocking(Commands.set_many)
    delete = blocking(Commands.delete)
    expire = blocking(Commands.expire)
    ttl = blocking(Commands.ttl)
    incr = blocking(Commands.incr)
    invalidate_tags = blocking(Commands.invalidate_tags)

    def cache(self, kind: type[T], **options: Unpack[CacheOptions]) -> Cache[T]:
        """A view of the keys as values of `kind`: `str`, `bytes`, or any type that pydantic validates."""
        return Cache(AsyncCache(self._transport, kind, options))

    def limiter(self, *rules: v1.Rule, **options: Unpack[LimiterOptions]) -> Limiter:
        """Limits subjects by these rules, or by a `policy`."""
        return Limiter(AsyncLimiter(self._transport, rules, options))

    @contextmanager
    def lock(self, key: str, **options: Unpack[LockOptions]) -> Iterator[Lock]:
        """Holds and renews a lock, or raises `LockBusyError`.

        If the lock is lost, its `lost` event is set, and the block raises `LockLostError` when it ends.
        """
        hold = Hold(self._transport, key, options)
        lock = finish(hold.acquire())
        try:
            yield lock
        finally:
            finish(hold.release())
        if lock.lost.is_set():
            raise LockLostError(key)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
