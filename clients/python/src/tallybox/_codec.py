"""Stores text and bytes as they are, and everything else as JSON, as every Tallybox client does.

The type decides, never the value: in a type that can hold both, "1" and 1 stay apart.
"""

from collections.abc import Callable
from datetime import date
from ipaddress import IPv4Address, IPv6Address
from typing import Any, NamedTuple
from uuid import UUID

_TEXT = (str, UUID, date, IPv4Address, IPv6Address)


class Codec(NamedTuple):
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    """Raises ValueError if the bytes are not of the type."""


def codec_for(kind: Any) -> Codec:
    if kind is bytes:
        return Codec(lambda value: bytes(memoryview(value)), bytes)

    from pydantic import TypeAdapter  # It is slow to import, and only typed values need it.

    adapter = TypeAdapter(kind)
    if isinstance(kind, type) and issubclass(kind, _TEXT):
        return Codec(
            lambda value: adapter.dump_python(value, mode="json", warnings="error").encode(),
            lambda stored: adapter.validate_strings(stored.decode()),
        )
    return Codec(
        lambda value: adapter.dump_json(value, by_alias=True, warnings="error"),
        lambda stored: adapter.validate_json(stored, strict=True),
    )
