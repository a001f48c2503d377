"""A Django cache backend.

    CACHES = {"default": {"BACKEND": "tallybox.django.TallyboxCache", "LOCATION": "localhost:50051"}}

`OPTIONS` are those of `Client`. Integers are stored as counters, and everything else is pickled.
"""

import pickle
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from asgiref.sync import sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache

from . import NO_EXPIRY, Client, Reason, v1
from ._durations import expiry
from ._errors import from_operation

# Django makes a backend for each thread and task, and they are to share a connection.
_clients: dict[str, Client] = {}

# clear() walks every key in Redis, which can take far longer than other calls.
CLEAR_TIMEOUT = 300


class TallyboxCache(BaseCache):
    def __init__(self, location: str, params: dict[str, Any]) -> None:
        super().__init__(params)
        options = params.get("OPTIONS", {})
        settings = repr((location, options))
        self.client = _clients.get(settings) or _clients.setdefault(settings, Client(location, **options))
        # So that clear() leaves alone the counters, limits and other caches of the namespace.
        self._prefix = f"django/{quote(self.key_prefix, safe='')}/"

    def add(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        if (ttl := self._ttl(timeout)) <= 0:
            return not self.has_key(key, version)
        request = v1.SetNXRequest(key=self._key(key, version), value=_encode(value), **expiry(ttl))
        return self.client.rpc.SetNX(request).stored

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        stored = self.client.get(self._key(key, version))
        return default if stored is None else _decode(stored)

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        asked = {self._key(key, version): key for key in keys}
        return {asked[key]: _decode(stored) for key, stored in self.client.get_many(asked).items()}

    def set(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> None:
        self.set_many({key: value}, timeout, version)

    def set_many(self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> list[Any]:
        if (ttl := self._ttl(timeout)) <= 0:
            self.delete_many(data, version)
        else:
            self.client.set_many({self._key(key, version): _encode(value) for key, value in data.items()}, ttl)
        return []

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        if (ttl := self._ttl(timeout)) <= 0:
            return self.delete(key, version)
        return self.client.expire(self._key(key, version), ttl)

    def delete(self, key: Any, version: int | None = None) -> bool:
        return self.client.delete(self._key(key, version)) > 0

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        self.client.delete(*(self._key(key, version) for key in keys))

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return self.client.ttl(self._key(key, version)) is not None

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        """Atomic, and never brings back a key that has just expired."""
        stored_key = self._key(key, version)
        increment = v1.Operation(incr=v1.IncrRequest(key=stored_key, by=delta))
        guard = v1.Guard(key=stored_key, exists=True)
        reply = self.client.rpc.Transaction(v1.TransactionRequest(guards=[guard], operations=[increment]))
        if not reply.committed:
            raise ValueError(f"Key '{key}' not found.")
        if reply.results[0].error.reason == Reason.NOT_AN_INTEGER:
            raise TypeError(f"Key '{key}' does not hold an integer.")
        if reply.results[0].HasField("error"):
            raise from_operation(reply.results[0].error)
        return reply.results[0].incr.value

    def clear(self) -> None:
        self.client.rpc.RemovePrefix(v1.RemovePrefixRequest(prefix=self._prefix), timeout=CLEAR_TIMEOUT)

    # Django's own forms of these make a call for each key, or a read and then a write.
    async def aget_many(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return await sync_to_async(self.get_many)(*args, **kwargs)

    async def aset_many(self, *args: Any, **kwargs: Any) -> list[Any]:
        return await sync_to_async(self.set_many)(*args, **kwargs)

    async def adelete_many(self, *args: Any, **kwargs: Any) -> None:
        await sync_to_async(self.delete_many)(*args, **kwargs)

    async def aincr(self, *args: Any, **kwargs: Any) -> int:
        return await sync_to_async(self.incr)(*args, **kwargs)

    def _key(self, key: Any, version: int | None) -> str:
        return self._prefix + self.make_and_validate_key(key, version)

    def _ttl(self, timeout: Any) -> float:
        ttl = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return NO_EXPIRY if ttl is None else float(ttl)


def _encode(value: Any) -> bytes:
    return b"%d" % value if type(value) is int else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _decode(stored: bytes) -> Any:
    return pickle.loads(stored) if stored.startswith(pickle.PROTO) else int(stored)
