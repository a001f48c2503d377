"""Typed values, and loading a missing one just once."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from time import monotonic
from typing import Any, Generic, TypedDict, TypeVar

from . import v1
from ._codec import codec_for
from ._commands import Commands, listed
from ._durations import Time, from_wire, seconds, to_wire
from ._errors import CallError, LoadError, TallyboxError, timed_out
from ._leases import Leases, failure_of, warn
from ._transport import Transport, check_options

logger = logging.getLogger("tallybox")

T = TypeVar("T")
Loader = Callable[[list[str]], Awaitable[Mapping[str, T]]]


class CacheOptions(TypedDict, total=False):
    ttl: Time
    """How long an entry lives. The default is the namespace's."""
    jitter: Time
    """Shortens a loaded entry's TTL by a random time up to this."""
    refresh_before: Time
    """Has one caller reload, in the background, an entry with less TTL left. Meanwhile all get the stale value."""
    lease_ttl: Time
    """How long a process that died while loading holds up the others. The default is 10 s."""
    wait: Time
    """How long to wait for other callers' loaders. The default is 30 s."""
    failure_ttl: Time
    """How long others get a loader's failure instead of loading. The default is 1 s, and 0 is off."""


class AsyncCache(Generic[T]):
    """Values of one type. Strings and bytes are stored as they are, and the rest as JSON.

    An entry that does not decode as the type, such as one from an older version of a program, is logged, removed
    unless it has changed meanwhile, and read as a miss.
    """

    def __init__(self, transport: Transport, kind: type[T], options: CacheOptions) -> None:
        check_options(options, CacheOptions)
        self._transport, self._commands = transport, Commands(transport)
        self._kind, self._codec, self._options = kind, codec_for(kind), options
        self._lease_ttl = seconds(options.get("lease_ttl", 10))

    async def get(self, key: str) -> T | None:
        """Reads a value, or None on a miss."""
        return (await self.get_many([key])).get(key)

    async def get_many(self, keys: Iterable[str]) -> dict[str, T]:
        """Reads several values, and leaves out those that are missing."""
        return await self._decode(await self._commands.get_many(keys))

    async def set(self, key: str, value: T) -> None:
        await self.set_many({key: value})

    async def set_many(self, values: Mapping[str, T]) -> None:
        """Stores several values. If it fails, some of them may be stored."""
        await self._commands.set_many(self._encode(values), self._options.get("ttl"))

    async def get_or_load(self, key: str, load: Callable[[], Awaitable[T]], *, tags: Iterable[str] = ()) -> T:
        """Reads a key, and on a miss runs `load` and stores what it returns, under the tags.

        Of all who miss together, in any process, one loads and the rest wait. If it fails, they get a `LoadError`.
        If it is cancelled, one of them takes over at once. A loaded value is returned even if it cannot be stored,
        as when the key was deleted during the load.
        """

        async def load_one(_: list[str]) -> dict[str, T]:
            return {key: await load()}

        return (await self.get_or_load_many([key], load_one, tags=tags))[key]

    async def get_or_load_many(self, keys: Iterable[str], load: Loader[T], *, tags: Iterable[str] = ()) -> dict[str, T]:
        """`get_or_load` for several keys.

        `load` gets the keys that fall to this caller, and may be called again for others. A key that it leaves out
        is left out of the result.
        """
        keys, tags = list(dict.fromkeys(listed(keys))), listed(tags)
        # A plain read serves a hit at a fraction of the cost, but knows nothing of tags or of age.
        values = {} if tags or "refresh_before" in self._options else await self.get_many(keys)
        pending = [key for key in keys if key not in values]

        # A round loads all that it has leased before it returns. So nobody waits while holding a lease, and two
        # callers cannot wait for each other.
        patience = seconds(self._options.get("wait", 30))
        while pending and (pending := await self._round(pending, 0, load, tags, values)):
            if patience <= 0:
                raise timed_out("another caller is still loading the entry")
            started = monotonic()
            pending[:1] = await self._round(pending[:1], patience, load, tags, values)
            patience -= monotonic() - started
        return {key: values[key] for key in keys if key in values}

    async def _round(
        self, keys: list[str], wait: float, load: Loader[T], tags: list[str], values: dict[str, T]
    ) -> list[str]:
        """Asks for each key once, loads those that it gets a lease for, and returns those that others are loading."""
        terms: dict[str, Any] = {
            "lease_ttl": to_wire(self._lease_ttl),
            "refresh_before": to_wire(self._options.get("refresh_before")),
        }
        requests = [v1.GetOrLeaseRequest(key=key, tags=tags, wait=to_wire(wait), **terms) for key in keys]
        answers = dict(zip(keys, await self._transport.outcomes(requests, wait + self._transport.timeout), strict=True))

        missing, stale = Leases(self._transport), Leases(self._transport)
        hits, errors = {}, list[TallyboxError]()
        for key, answer in answers.items():
            if isinstance(answer, CallError):
                errors.append(answer)
                continue
            if answer.lease:
                (stale if answer.found else missing).tokens[key] = answer.lease
            if answer.found:
                hits[key] = answer.value
            elif answer.HasField("failure"):
                errors.append(LoadError(key, answer.failure.message, from_wire(answer.failure.retry_after)))
        try:
            values |= await self._decode(hits)
            # The removal of what did not decode has voided its lease.
            stale.tokens = {key: token for key, token in stale.tokens.items() if key in values}
            if stale.tokens:
                self._transport.spawn(self._refresh(stale, load))
            if errors:
                raise errors[0]
            pending = [key for key in keys if key not in values and key not in missing.tokens]
            if missing.tokens:
                values |= await self._load_and_fill(missing, load)
            return pending
        finally:
            await missing.release()

    async def _refresh(self, leases: Leases, load: Loader[T]) -> None:
        try:
            await self._load_and_fill(leases, load)
        except Exception:
            logger.exception("a refresh failed, so the stale value stands")
        finally:
            await leases.release()

    async def _load_and_fill(self, leases: Leases, load: Loader[T]) -> dict[str, T]:
        stopped = self._transport.signal()
        self._transport.spawn(leases.keep_alive(self._lease_ttl, stopped))
        try:
            returned = await load(list(leases.tokens))
        except Exception as error:
            await leases.release(failure_of(error, seconds(self._options.get("failure_ttl", 1))))
            raise
        finally:
            stopped.set()
        loaded = {key: returned[key] for key in leases.tokens if key in returned}
        await leases.fill(self._encode(loaded), self._options.get("ttl"), self._options.get("jitter"))
        return loaded

    def _encode(self, values: Mapping[str, T]) -> dict[str, bytes]:
        return {key: self._codec.encode(value) for key, value in values.items()}

    async def _decode(self, entries: dict[str, bytes]) -> dict[str, T]:
        values, removals = {}, []
        for key, stored in entries.items():
            try:
                values[key] = self._codec.decode(stored)
            except ValueError:
                # The cause is not logged, because it would quote the value.
                logger.warning("removing the entry %r, which does not decode as %s", key, self._kind)
                removals.append(v1.DelRequest(keys=[key], if_value=stored))
        if removals:
            warn("could not remove an entry", await self._transport.outcomes(removals))
        return values
