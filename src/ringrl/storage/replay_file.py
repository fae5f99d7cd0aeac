"""Replay on disk: rows as the codec encodes them, in chunks, oldest first.

    file:   "ringrl replay\\n" | frame(a JSON header) | frame(chunk) ... | frame(nothing)
    frame:  its length, u32 | its CRC-32, u32 | its bytes
    chunk:  stream, i64 | serial, i64 | rows, u32 | priorities, u32 | those, f32 | a block's words

Everything is little-endian. A chunk's words are a block of the codec whose table has `rows`
entries. A row is a C struct of the columns that `record_dtype` gives for the header.

A stream is one environment's unbroken sequence of rows: all rows of its first chunk, then the rows
of its later chunks that are not flagged COPIED. Serials rise within a stream. A stream's priorities
belong to its starts, in order, and the last few starts may have none yet.

A recording has the same layout, without the last, empty frame. Saving decodes nothing, and the
format fixes neither the size of a block nor the length of a window.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import struct
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ringrl.core.errors import RingrlWarning, refuse_newer_format
from ringrl.core.spaces import Array
from ringrl.core.specs import ArraySpec, EnvSpec, ReplaySpec
from ringrl.core.system.files import HeldPath
from ringrl.shm.codec import COPIED, FLAGS_SHIFT, decode_rows, words_used
from ringrl.shm.layout import WORD_BYTES, record_dtype
from ringrl.storage.damage import DamagedError, reading

FORMAT_VERSION = 2
"""Version 2 added the flag OVERRIDDEN, and `action_repeat` and `takes_turns` in the header. Version
1 had no use for them, so both are read alike."""
RECORDING = "recording.ring"

_MAGIC = b"ringrl replay\n"
_FRAME = struct.Struct("<II")
_CHUNK = struct.Struct("<qqII")
_RECORDED_CHUNK = re.compile(rb"(?s)(?=.{12}\0{4}.{4}\0{4}(?!\0{4}).{4}\0{4})")
"""Matches where a recording's chunk may begin: a frame header, a small stream and serial, a
non-zero row count and no priorities."""
_CACHED_BYTES = 16 << 20
"""The limit on unflushed bytes. Dirty pages count against a container's memory limit."""
_DECODED_BYTES = 256 << 10


class ReplayWriter:
    """Appends chunks to `file`, after writing a header if the file is empty."""

    def __init__(self, file: BinaryIO, env: EnvSpec, replay: ReplaySpec) -> None:
        self._file = file
        self._cached_bytes = 0
        header = {
            "format_version": FORMAT_VERSION,
            "env": asdict(env),
            "extras": {name: asdict(spec) for name, spec in replay.extras.items()},
            "priority_exponent": replay.priority_exponent,
        }
        if not file.tell():
            file.write(_MAGIC)
            self._write_frame(json.dumps(header).encode())

    def add(
        self, stream: int, serial: int, block: Array, table_rows: int, rows: int, priorities: Array
    ) -> None:
        """Writes a block's first `rows` rows, straight from the ring."""
        table = block[:rows] - (table_rows - rows)  # the data moves up to the shorter table
        data = block[table_rows : words_used(block, table_rows, rows)]
        head = _CHUNK.pack(stream, serial, rows, len(priorities))
        self._write_frame(head, priorities, table, data)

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
    """The chunk's index in the file. The oldest chunk has 0."""
    offset: int
    stream: int
    serial: int
    rows: int
    priorities: int


class Rows(NamedTuple):
    """Consecutive rows of one stream. Their memory is reused for the next Rows."""

    records: Array
    flags: Array
    age: int


class ReplayReader:
    """Reads a replay file. It raises DamagedError rather than return data with a wrong checksum."""

    def __init__(self, file: BinaryIO, *, is_recording: bool = False) -> None:
        self._fd = file.fileno()
        self._path = HeldPath(file.name)
        self.size = os.fstat(self._fd).st_size
        with reading(self._path):
            if os.pread(self._fd, len(_MAGIC), 0) != _MAGIC:
                raise ValueError("it does not begin as a ringrl replay does")
            header = json.loads(text := self._read_frame(len(_MAGIC)))
            refuse_newer_format(self._path, header["format_version"], FORMAT_VERSION)
            self.env = EnvSpec.from_json(header["env"])
            extras = {
                name: ArraySpec(tuple(spec["shape"]), spec["dtype"])
                for name, spec in header["extras"].items()
            }
            self.record = record_dtype(self.env, ReplaySpec(extras=extras))
            self.priority_exponent = float(header["priority_exponent"])
            self.end = len(_MAGIC) + _FRAME.size + len(text)
            """The offset at which the last complete chunk ends."""
            self.chunks = list(self._find_chunks())
            if is_recording:
                self._drop_torn_tail()
            elif os.pread(self._fd, _FRAME.size + 1, self.end) != _FRAME.pack(0, 0):
                raise ValueError(f"it breaks off at byte {self.end}")

    def streams(self) -> list[list[Chunk]]:
        streams = defaultdict(list)
        for chunk in self.chunks:
            streams[chunk.stream].append(chunk)
        return list(streams.values())

    def rows(self, stream: list[Chunk]) -> Iterator[Rows]:
        return self._decode(stream, (self._read_frame(chunk.offset) for chunk in stream))

    def rows_and_priorities(self, stream: list[Chunk]) -> tuple[Iterator[Rows], Iterator[Array]]:
        """Returns iterators over a stream's rows and over each chunk's priorities.

        Each chunk is read only once, provided that the priorities run at most one chunk ahead.
        """
        read = functools.lru_cache(2)(self._read_frame)
        waiting: dict[Chunk, Array] = {}

        def frame_of(chunk: Chunk) -> bytes:
            frame = read(chunk.offset)
            waiting[chunk] = np.frombuffer(frame, np.float32, chunk.priorities, _CHUNK.size).copy()
            return frame

        def priorities_of(chunk: Chunk) -> Array:
            if chunk not in waiting:
                frame_of(chunk)
            return waiting.pop(chunk)

        return self._decode(stream, map(frame_of, stream)), map(priorities_of, stream)

    def _decode(self, stream: list[Chunk], frames: Iterator[bytes]) -> Iterator[Rows]:
        words = self.record.itemsize // WORD_BYTES
        decoded = np.zeros((max(_DECODED_BYTES // self.record.itemsize, 4), words), np.int64)
        for chunk, frame in zip(stream, frames, strict=True):
            block = np.frombuffer(frame, np.int64, offset=_CHUNK.size + 4 * chunk.priorities).copy()
            flags = block[: chunk.rows] >> FLAGS_SHIFT
            seen = 0 if chunk is stream[0] else int(np.count_nonzero(flags & COPIED))
            flags &= ~COPIED
            for first in range(seen, chunk.rows, len(decoded)):
                piece = decoded[: chunk.rows - first]
                decode_rows(block, chunk.rows, first, piece)
                records = piece.view(self.record)[:, 0]
                yield Rows(records, flags[first : first + len(piece)], chunk.age)

    def _find_chunks(self) -> Iterator[Chunk]:
        for age in itertools.count():
            head = os.pread(self._fd, _FRAME.size + _CHUNK.size, self.end)
            if len(head) < _FRAME.size + _CHUNK.size:
                return
            size, _ = _FRAME.unpack_from(head)
            if size < _CHUNK.size or self.end + _FRAME.size + size > self.size:
                return
            yield Chunk(age, self.end, *_CHUNK.unpack_from(head, _FRAME.size))
            self.end += _FRAME.size + size

    def _drop_torn_tail(self) -> None:
        """Drops the incomplete tail that a kill or a power cut can leave. If a complete chunk
        follows the broken part, the file is damaged and not merely cut short."""
        while self.chunks and not self._is_intact(self.chunks[-1].offset):
            self.end = self.chunks.pop().offset
        tail = os.pread(self._fd, min(self.size - self.end, 2 * _CACHED_BYTES), self.end)
        if any(self._is_intact(self.end + at.start()) for at in _RECORDED_CHUNK.finditer(tail)):
            raise ValueError(f"the chunk at byte {self.end} is not whole")

    def _is_intact(self, offset: int) -> bool:
        with contextlib.suppress(DamagedError):
            return bool(self._read_frame(offset))
        return False

    def _read_frame(self, offset: int) -> bytes:
        with reading(self._path):
            head = os.pread(self._fd, _FRAME.size, offset)
            size, crc = _FRAME.unpack(head.ljust(_FRAME.size, b"\xff"))
            if offset + _FRAME.size + size > self.size:
                raise ValueError(f"it breaks off after byte {offset}")
            data = os.pread(self._fd, size, offset + _FRAME.size)
            if zlib.crc32(data) != crc:
                raise ValueError(f"the checksum at byte {offset} is wrong")
        return data


@contextlib.contextmanager
def open_replay(path: Path, *, is_recording: bool = False) -> Iterator[ReplayReader]:
    with reading(path):
        file = path.open("rb")
    with file:
        reader = ReplayReader(file, is_recording=is_recording)
        if is_recording and (lost := reader.size - reader.end):
            text = f"The last {lost:,} bytes of {path} are not a whole chunk, and are left out."
            warnings.warn(text, RingrlWarning, stacklevel=1)
        yield reader
