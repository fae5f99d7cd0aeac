"""Encodes dataclasses as msgpack, and checks them against their annotations when decoding.

Only plain values can be encoded: an array, a tensor or any other object is an error. Decoding
builds nothing but the types that the receiver names.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import msgpack
import numpy as np
from numpy.typing import ArrayLike

from ringrl.core.spaces import Array

PROTOCOL_VERSION = 4
MAX_MESSAGE_BYTES = 192 * 1024
"""The limit on a Link. A whole message must fit in a Unix socket's default buffer."""
_BATCH_BYTES = 64 * 1024

Message = TypeVar("Message")
_Reader = Callable[[Any], Any]


class MalformedError(ValueError):
    """Bytes that are not one of the expected messages."""


class OtherVersionError(MalformedError):
    """A message from a ringrl that speaks another version of the protocol."""


def encode(message: object) -> bytes:
    data: bytes = msgpack.packb(
        (PROTOCOL_VERSION, type(message).__name__, message), default=_plain_value
    )
    return data


def decode(data: bytes, *expected: type[Message]) -> Message:
    try:
        version, name, body = _unpack(data)
    except (ValueError, TypeError) as error:
        raise MalformedError(f"not a message: {error}") from None
    if version != PROTOCOL_VERSION:
        raise OtherVersionError(f"protocol version {version!r}, not {PROTOCOL_VERSION}")
    for kind in expected:
        if name == kind.__name__:
            message: Message = _reader(cast(type, kind))(body)
            return message
    raise MalformedError(f"unexpected message {name!r}")


def decode_record(data: bytes, kind: type[Message]) -> Message:
    """Decodes and checks a record that was packed inside a message, without a version or a name."""
    record: Message = _reader(cast(type, kind))(_unpack(data))
    return record


def pack_table(table: ArrayLike) -> bytes:
    """Packs lines of whole numbers. A wide actor's messages have a line for each of thousands of
    blocks, and msgpack would make an object of each number."""
    return np.asarray(table, "<i8").tobytes()


def unpack_table(data: bytes, line: Any) -> Array:
    """Returns a read-only table whose columns are the fields of the NamedTuple `line`."""
    try:
        return np.frombuffer(data, "<i8").reshape(-1, len(line._fields))
    except ValueError:
        raise MalformedError(f"{len(data)} bytes are no table of {line.__name__}") from None


def batches(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Splits records into lists that each fit a message on a link."""
    batch: list[bytes] = []
    size = 0
    for record in records:
        if batch and size + len(record) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(record)
        size += len(record)
    if batch:
        yield batch


def _unpack(data: bytes) -> Any:
    try:
        # unpackb bounds every length by that of the data.
        return msgpack.unpackb(data, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise MalformedError(f"not msgpack: {error}") from None


def _plain_value(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a message cannot carry a {type(value).__name__}")


def _expect(kind: type, value: Any) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise MalformedError(f"expected {kind.__name__}, got {type(value).__name__}")


@functools.cache
def _reader(hint: Any) -> _Reader:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if hint in (bool, int, float, str, bytes):
        return functools.partial(_expect, hint)
    if origin is types.UnionType and arguments[1:] == (types.NoneType,):
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is list or (origin is tuple and arguments[1:] == (...,)):
        read = _reader(arguments[0])
        return lambda value: origin(map(read, _expect(list, value)))
    if origin is dict:
        read_key, read = map(_reader, arguments)
        return lambda value: {read_key(k): read(v) for k, v in _expect(dict, value).items()}
    if dataclasses.is_dataclass(hint):
        return _record_reader(hint)
    if hasattr(hint, "_fields"):
        # A message may list thousands of these, so all fields are checked at once.
        read, kinds = _record_reader(hint), list(get_type_hints(hint).values())
        return lambda value: (
            hint._make(value) if list(map(type, _expect(list, value))) == kinds else read(value)
        )
    raise TypeError(f"a message cannot have a field of type {hint}")


def _record_reader(kind: Any) -> _Reader:
    readers: list[tuple[str, _Reader]] = []

    def read_record(values: Any) -> Any:
        if not readers:  # built lazily, because a record type may be recursive
            readers.extend((name, _reader(hint)) for name, hint in get_type_hints(kind).items())
        if len(_expect(list, values)) != len(readers):
            raise MalformedError(f"{kind.__name__} has {len(readers)} fields, got {len(values)}")
        pairs = zip(readers, values, strict=True)
        return kind(**{name: read(value) for (name, read), value in pairs})

    return read_record
