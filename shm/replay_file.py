"""Replay on disk: rows as the codec encodes them, in chunks, oldest first.

    file:   "ringrl replay\\n" | frame(a JSON header) | frame(chunk) ... | frame(nothing)
    frame:  its length, u32 | its CRC-32, u32 | its bytes
    chunk:  stream, i64 | rows, u32 | priorities, u32 | the priorities, f32 | a block's words

All is little-endian. A chunk's words are a block of the codec whose table has `rows` entries. A
stream is one environment's unbroken rows: those of its first chunk, then those of its later ones
that are not flagged COPIED. Its priorities are those of its starts, in order; the last few starts
may have none yet.

So saving decodes nothing, and the format fixes neither the size of a block nor the window.
"""

import json
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ringrl.errors import RefusedError
from ringrl.shm.codec import COPIED, FLAGS_SHIFT, decode_rows, words_used
from ringrl.shm.layout import WORD_BYTES
from ringrl.specs import Array

FORMAT_VERSION = 1

_MAGIC = b"ringrl replay\n"
_FRAME = struct.Struct("<II")
_CHUNK = struct.Struct("<qII")
_CACHED_BYTES = 16 << 20
"""Pages that wait to be written count against a container's limit, so few may."""
_DECODED_BYTES = 256 << 10


class DamagedError(RefusedError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} is damaged: {how}.")


def describe_record(record: np.dtype[np.void]) -> dict[str, Any]:
    assert record.fields is not None
    columns = [
        {"name": name, "dtype": dtype.base.name, "shape": list(dtype.shape), "offset": offset}
        for name, (dtype, offset, *_) in record.fields.items()
    ]
    return {"columns": columns, "bytes": record.itemsize}


def _record_from(description: dict[str, Any]) -> np.dtype[np.void]:
    columns = description["columns"]
    layout: Any = {
        "names": [column["name"] for column in columns],
        "formats": [(column["dtype"], tuple(column["shape"])) for column in columns],
        "offsets": [column["offset"] for column in columns],
        "itemsize": description["bytes"],
    }
    record: np.dtype[np.void] = np.dtype(layout)
    return record


class ReplayWriter:
    def __init__(self, file: BinaryIO, record: np.dtype[np.void], priority_exponent: float) -> None:
        self._file = file
        self._cached_bytes = 0
        header = {
            "format_version": FORMAT_VERSION,
            "record": describe_record(record),
            "priority_exponent": priority_exponent,
        }
        file.write(_MAGIC)
        self._write_frame(json.dumps(header).encode())

    def add(self, stream: int, block: Array, table_rows: int, rows: int, priorities: Array) -> None:
        """Writes a block's first `rows` rows, straight from the ring."""
        table = block[:rows] - (table_rows - rows)  # the data moves up to the shorter table
        data = block[table_rows : words_used(block, table_rows, rows)]
        self._write_frame(_CHUNK.pack(stream, rows, len(priorities)), priorities, table, data)

    def finish(self) -> None:
        self._write_frame()
        self._drop_from_cache()

    def _write_frame(self, *parts: Any) -> None:
        crc = size = 0
        for part in parts:
            crc, size = zlib.crc32(part, crc), size + memoryview(part).nbytes
        self._file.writelines([_FRAME.pack(size, crc), *parts])
        self._cached_bytes += size
        if self._cached_bytes >= _CACHED_BYTES:
            self._drop_from_cache()

    def _drop_from_cache(self) -> None:
        self._file.flush()
        os.fdatasync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._cached_bytes = 0


class Chunk(NamedTuple):
    age: int
    """Its place in the file."""
    offset: int
    rows: int
    priorities: int


class Rows(NamedTuple):
    """Consecutive rows of one stream. The next ones overwrite them."""

    records: Array
    flags: Array
    age: int


class ReplayReader:
    """Any method raises DamagedError before it gives a byte that fails its checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._fd = file.fileno()
        self._path = Path(file.name)
        self._size = os.fstat(self._fd).st_size
        if os.pread(self._fd, len(_MAGIC), 0) != _MAGIC:
            raise DamagedError(self._path, "it does not begin as a ringrl replay does")
        text = self._read_frame(len(_MAGIC))
        header = json.loads(text or "{}")
        if not header:
            raise DamagedError(self._path, "it has no header")
        if header["format_version"] > FORMAT_VERSION:
            raise RefusedError(f"{self._path} was written by a newer ringrl. Upgrade to open it.")
        self.record = _record_from(header["record"])
        self.priority_exponent: float = header["priority_exponent"]
        self.streams = self._find_streams(len(_MAGIC) + _FRAME.size + len(text))
        """The chunks of each."""

    def rows(self, stream: list[Chunk]) -> Iterator[Rows]:
        words = self.record.itemsize // WORD_BYTES
        decoded = np.zeros((max(_DECODED_BYTES // self.record.itemsize, 4), words), np.int64)
        for chunk in stream:
            frame = self._read_frame(chunk.offset)
            block = np.frombuffer(frame, np.int64, offset=_CHUNK.size + 4 * chunk.priorities).copy()
            flags = block[: chunk.rows] >> FLAGS_SHIFT
            seen = 0 if chunk is stream[0] else int(np.count_nonzero(flags & COPIED))
            flags &= ~COPIED
            for first in range(seen, chunk.rows, len(decoded)):
                piece = decoded[: chunk.rows - first]
                decode_rows(block, chunk.rows, first, piece)
                records = piece.view(self.record)[:, 0]
                yield Rows(records, flags[first : first + len(piece)], chunk.age)

    def priorities(self, stream: list[Chunk]) -> Iterator[Array]:
        for chunk in stream:
            frame = self._read_frame(chunk.offset)
            yield np.frombuffer(frame, np.float32, chunk.priorities, _CHUNK.size)

    def _find_streams(self, offset: int) -> list[list[Chunk]]:
        streams = defaultdict(list)
        age = 0
        while size := self._frame_header(offset)[0]:
            head = os.pread(self._fd, _CHUNK.size, offset + _FRAME.size).ljust(_CHUNK.size, b"\0")
            stream, rows, priorities = _CHUNK.unpack(head)
            streams[stream].append(Chunk(age, offset, rows, priorities))
            offset, age = offset + _FRAME.size + size, age + 1
        if offset + _FRAME.size != self._size:
            raise DamagedError(self._path, f"it has a gap at byte {offset}")
        return list(streams.values())

    def _frame_header(self, offset: int) -> tuple[int, int]:
        if offset + _FRAME.size <= self._size:
            size, crc = _FRAME.unpack(os.pread(self._fd, _FRAME.size, offset))
            if offset + _FRAME.size + size <= self._size:
                return size, crc
        raise DamagedError(self._path, "it ends too soon")

    def _read_frame(self, offset: int) -> bytes:
        size, crc = self._frame_header(offset)
        data = os.pread(self._fd, size, offset + _FRAME.size)
        if zlib.crc32(data) != crc:
            raise DamagedError(self._path, f"the checksum at byte {offset} is wrong")
        return data
