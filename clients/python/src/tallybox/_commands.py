"""Bytes, TTLs, counters and tags."""

from collections.abc import Iterable, Mapping

from . import v1
from ._durations import NO_EXPIRY, Time, expiry, from_wire, to_wire
from ._transport import Transport, first_error


class Commands:
    """A `timeout` bounds that call and its retries, in place of the client's."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def get(self, key: str, *, timeout: Time | None = None) -> bytes | None:
        """Reads a value, or None on a miss."""
        reply: v1.GetResponse = await self._transport.call(v1.GetRequest(key=key), timeout)
        return reply.value if reply.found else None

    async def get_many(self, keys: Iterable[str], *, timeout: Time | None = None) -> dict[str, bytes]:
        """Reads several values, and leaves out those that are missing."""
        request = v1.MGetRequest(keys=listed(keys))
        reply = await self._transport.call(request, timeout)
        return {key: result.value for key, result in zip(request.keys, reply.results, strict=True) if result.found}

    async def set(self, key: str, value: bytes | str, ttl: Time | None = None, *, timeout: Time | None = None) -> None:
        """Stores a value. With no `ttl`, it takes the namespace's default."""
        await self.set_many({key: value}, ttl, timeout=timeout)

    async def set_many(
        self, values: Mapping[str, bytes | str], ttl: Time | None = None, *, timeout: Time | None = None
    ) -> None:
        """Stores several values. If it fails, some of them may be stored."""
        requests = [
            v1.SetRequest(key=key, value=value.encode() if isinstance(value, str) else value, **expiry(ttl))
            for key, value in values.items()
        ]
        if error := first_error(await self._transport.outcomes(requests, timeout)):
            raise error

    async def delete(self, *keys: str, timeout: Time | None = None) -> int:
        """Removes keys of any type, and returns how many there were."""
        reply: v1.DelResponse = await self._transport.call(v1.DelRequest(keys=keys), timeout)
        return reply.deleted

    async def expire(self, key: str, ttl: Time, *, timeout: Time | None = None) -> bool:
        """Gives a key a new TTL, which may be `NO_EXPIRY`, and tells whether the key exists."""
        reply: v1.ExpireResponse = await self._transport.call(v1.ExpireRequest(key=key, **expiry(ttl)), timeout)
        return reply.applied

    async def ttl(self, key: str, *, timeout: Time | None = None) -> float | None:
        """The seconds that a key has left, `NO_EXPIRY`, or None if it is missing."""
        reply = await self._transport.call(v1.TTLRequest(key=key), timeout)
        return {v1.TTL_STATE_NO_EXPIRY: NO_EXPIRY, v1.TTL_STATE_EXPIRES: from_wire(reply.ttl)}.get(reply.state)

    async def incr(self, key: str, by: int = 1, *, ttl: Time | None = None, timeout: Time | None = None) -> int:
        """Adds to a counter, exactly once, and returns the new count. `ttl` goes to a counter that has none."""
        reply: v1.IncrResponse = await self._transport.call(v1.IncrRequest(key=key, by=by, ttl=to_wire(ttl)), timeout)
        return reply.value

    async def invalidate_tags(self, *tags: str, timeout: Time | None = None) -> int:
        """Removes the entries that were loaded under any of the tags, and returns how many."""
        reply: v1.InvalidateTagsResponse = await self._transport.call(v1.InvalidateTagsRequest(tags=tags), timeout)
        return reply.deleted


def listed(names: Iterable[str]) -> list[str]:
    """Refuses one string, which would otherwise pass for its letters."""
    if isinstance(names, str):
        raise TypeError(f"expected several strings, such as [{names!r}]")
    return list(names)
