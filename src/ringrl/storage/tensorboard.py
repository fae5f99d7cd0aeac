"""Writes scalars as TensorBoard events.

The format is three tiny protobuf messages in checksummed records. Writing it directly avoids a
dependency on TensorBoard and gRPC. It also keeps a library's writer thread, whose failed writes
could not be retried, out of the supervisor. tensorboardX would even import torch.
"""

import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ringrl.core.system.files import drafting


class Scalars(NamedTuple):
    env_steps: int
    time_s: float
    """Unix time."""
    values: dict[str, float]


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def write_events(folder: Path, points: Iterable[Scalars]) -> Path:
    """Replaces the folder's events. The file gets a new name, so a live TensorBoard reloads it."""
    earlier = set(folder.glob("events.out.tfevents.*.ringrl"))
    now_ns = time.time_ns()
    path = folder / f"events.out.tfevents.{now_ns // 10**9}.{now_ns % 10**9:09}.ringrl"
    # All attempts share one draft name, so kills leave no litter and errors name the same file.
    with (
        drafting(folder / "events.out", durable=False, name_for=lambda _: path) as draft,
        draft.open("wb") as file,
    ):
        file.write(_record(_wall_time(time.time()) + _nested(3, b"brain.Event:2")))
        file.writelines(map(_event, points))
    for old in earlier:
        old.unlink()
    return path


def append_events(path: Path, points: Iterable[Scalars]) -> int:
    """Appends the points, and returns the file's new size."""
    with path.open("r+b") as file:
        file.seek(0, 2)
        file.writelines(map(_event, points))
        return file.tell()


def _event(point: Scalars) -> bytes:
    values = b"".join(
        _nested(1, _nested(1, tag.encode(errors="replace")) + b"\x15" + struct.pack("<f", value))
        for tag, value in point.values.items()
        if abs(value) < 3e38
    )
    step = b"\x10" + _varint(point.env_steps)
    return _record(_wall_time(point.time_s) + step + _nested(5, values))


def _wall_time(seconds: float) -> bytes:
    return b"\x09" + struct.pack("<d", seconds)


def _nested(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _masked_crc32c(length) + data + _masked_crc32c(data)


def _masked_crc32c(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
