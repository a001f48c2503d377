"""Gives each call its deadline, span, request id and retries.

The client's logic is written once, as coroutines over a `Transport`. The asyncio transport suspends them. The
blocking one never does, so `finish` runs them with no event loop.
"""

import itertools
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from time import monotonic
from typing import Any, Protocol, TypedDict, TypeVar

import grpc
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ._calls import METHODS, Call, in_batches, pack, unpack
from ._durations import Time, seconds
from ._errors import CallError

T = TypeVar("T")
Headers = tuple[tuple[str, str], ...]

# Keeps a request id past its call's deadline, for an attempt that Redis runs late.
ID_MARGIN = 5
# A call may overrun its deadline by this much, which spares it a timer of its own in a Batch.
DEADLINE_SLACK = 0.01

_CHANNEL_OPTIONS = {
    "grpc.service_config": json.dumps({"loadBalancingConfig": [{"round_robin": {}}]}),
    # gRPC's own pauses grow to two minutes, which would outlast the outage that caused them.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": 30_000,
    # The server's max_reply_size is the limit.
    "grpc.max_receive_message_length": -1,
    # A child process must not find its parent's connections.
    "grpc.use_local_subchannel_pool": 1,
}


class ClientOptions(TypedDict, total=False):
    namespace: str
    """Holds every key. The default is the server's choice."""
    token: str
    """The credential, if the server asks for one."""
    tls: grpc.ChannelCredentials
    """Turns TLS on. `grpc.ssl_channel_credentials()` trusts the usual roots."""
    timeout: Time
    """Bounds a call and its retries. The default is 5 s."""
    channel_options: dict[str, Any]
    """Go to the gRPC channel, over the client's own."""


class Signal(Protocol):
    def set(self) -> None: ...

    def is_set(self) -> bool: ...

    def within(self, timeout: float) -> Awaitable[bool]:
        """Waits until it is set, and answers False if the time runs out first."""


class Transport(ABC):
    def __init__(self, address: str, options: ClientOptions) -> None:
        check_options(options, ClientOptions)
        self.timeout = seconds(options.get("timeout", 5))
        self._address, self._options = address, options
        self.headers: Headers = ()
        if namespace := options.get("namespace"):
            self.headers += (("tallybox-namespace", namespace),)
        if token := options.get("token"):
            self.headers += (("authorization", f"Bearer {token}"),)
        self._owner: object = None

    @abstractmethod
    def connect(self) -> Any:
        """The channel, which is opened anew in a forked child, and for another event loop."""

    @abstractmethod
    async def send_alone(self, call: Call, headers: Headers = ()) -> None: ...

    @abstractmethod
    async def send_in_company(self, call: Call) -> None:
        """Sends a call in a Batch with those made meanwhile, if there are any."""

    @abstractmethod
    async def sleep(self, pause: float) -> None: ...

    @abstractmethod
    def signal(self) -> Signal: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> object: ...

    @abstractmethod
    async def shield(self, work: Coroutine[Any, Any, None]) -> None:
        """Finishes the work even if the caller is cancelled."""

    def _open(self, api: Any, owner: object) -> None:
        options = list((_CHANNEL_OPTIONS | self._options.get("channel_options", {})).items())
        if tls := self._options.get("tls"):
            self._channel = api.secure_channel(self._address, tls, options)
        else:
            self._channel = api.insecure_channel(self._address, options)
        self._rpcs: dict[str, Callable[..., Any]] = {
            method.path: self._channel.unary_unary(
                method.path, request_type.SerializeToString, method.response_type.FromString, _registered_method=True
            )
            for request_type, method in METHODS.items()
        }
        self._ids = map(f"{secrets.token_urlsafe(12)}{{:x}}".format, itertools.count())
        self._owner = owner

    async def call(self, request: Any, timeout: Time | None = None, headers: Headers = ()) -> Any:
        """May write a request id into the request."""
        (outcome,) = await self.outcomes([request], timeout, headers)
        if isinstance(outcome, CallError):
            raise outcome
        return outcome

    async def outcomes(self, requests: Sequence[Any], timeout: Time | None = None, headers: Headers = ()) -> list[Any]:
        """The response or the CallError of each request. They travel together."""
        self.connect()
        limit = self.timeout if timeout is None else seconds(timeout)
        deadline = monotonic() + limit
        calls = [Call(request, deadline) for request in requests]
        for call in calls:
            if call.own_id:
                call.request.request_id = next(self._ids)
                call.request.request_id_ttl.seconds = int(max(limit, 0)) + ID_MARGIN
        if calls and trace.get_current_span().get_span_context().trace_flags.sampled:
            await self._trace(calls, headers)
        else:
            await self._retry(calls, headers)
        return [call.outcome for call in calls]

    async def _trace(self, calls: list[Call], headers: Headers) -> None:
        name = calls[0].method.path[1:]
        attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        tracer = trace.get_tracer("tallybox")
        with tracer.start_as_current_span(name, kind=trace.SpanKind.CLIENT, attributes=attributes) as span:
            carrier: dict[str, str] = {}
            TraceContextTextMapPropagator().inject(carrier)
            await self._retry(calls, (*headers, *carrier.items()))
            if error := first_error([call.outcome for call in calls]):
                # The name alone, because a message may quote a key.
                span.set_attribute("error.type", str(error.reason or error.code.name))
                span.set_status(trace.StatusCode.ERROR, str(error.reason or error.code.name))

    async def _retry(self, calls: list[Call], headers: Headers) -> None:
        for attempt in itertools.count():
            # Headers, a trace's among them, belong to a whole RPC.
            if len(calls) == 1 and not headers and calls[0].fits_batch():
                await self.send_in_company(calls[0])
            elif len(calls) > 1:
                for together in in_batches([call for call in calls if call.fits_batch()]):
                    for call, outcome in zip(together, await self.send_batch(together, headers), strict=True):
                        call.outcome = outcome
            pauses = {}
            for call in calls:
                if call.outcome is None:
                    await self.send_alone(call, headers)
                if isinstance(call.outcome, CallError) and (pause := call.pause_before_retry(attempt, monotonic())):
                    pauses[call] = pause
            if not pauses:
                return
            calls = list(pauses)
            await self.sleep(max(pauses.values()))

    async def send_batch(self, calls: list[Call], headers: Headers = ()) -> list[Any]:
        batch = pack(calls)
        await self.send_alone(batch, headers)
        return unpack(batch)


def check_options(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")


def first_error(outcomes: list[Any]) -> CallError | None:
    return next((outcome for outcome in outcomes if isinstance(outcome, CallError)), None)


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    work.close()
    raise RuntimeError("the blocking client cannot await; use AsyncClient")
