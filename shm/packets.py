"""Packets, which carry rows across a network with the ring's compression.

A packet is a sequence of 64-bit little-endian words: each row's header, then its data.

    header:  bits 0-31 the data's length in words | 32-47 the stream | 48-55 the flags

Data as long as a whole row is raw. Shorter data is the codec's changes to the stream's previous
row, which may have come in an earlier packet. Packets must therefore be read in order, with none
missing.

Invariants:
1. `find_fault` reads nothing outside the packet, whatever it holds, and writes only `is_open`.
2. `unpack` is given only packets in which `find_fault` found no fault.
"""

import numpy as np

from ringrl.core.spaces import Array
from ringrl.shm.codec import (
    CONTEXT,
    ENDED,
    FIRST,
    FLAGS_SHIFT,
    NO_ROW,
    OFF_STRIDE,
    OVERRIDDEN,
    apply_changes,
    copy_words,
    write_changes,
)
from ringrl.shm.kernel import Bools, Int, Ints, Ints2, ReadOnlyInts, inline, kernel
from ringrl.shm.layout import WORD_BYTES
from ringrl.shm.writer import ROWS_PER_STEP

FAULTS = (
    "",
    "a row's data runs past the packet's end, or is longer than a row",
    "a row names a stream that the actor does not have",
    "a row has flags that no environment gives",
    "an episode begins inside another, or a step comes outside any",
    "a row changes a word past its end",
    "the packet has too many rows",
)
_MOST_UNPACKED_BYTES = 1 << 20
_MOST_ROWS = 2048


def most_rows(record_bytes: int, streams: int) -> int:
    return max(min(_MOST_UNPACKED_BYTES // record_bytes, _MOST_ROWS), ROWS_PER_STEP * streams)


def most_bytes(record_bytes: int, streams: int) -> int:
    return most_rows(record_bytes, streams) * (WORD_BYTES + record_bytes)


class PacketWriter:
    """Collects rows into a packet, with the same interface as a RingWriter."""

    def __init__(self, record: np.dtype[np.void], streams: int) -> None:
        self.record = record
        self._previous = np.zeros((streams, record.itemsize // WORD_BYTES), np.int64)
        self._packet = np.zeros(most_bytes(record.itemsize, streams) // WORD_BYTES, np.int64)
        self._rows_left = self._most_rows = most_rows(record.itemsize, streams)
        self._used = 0

    def has_room(self) -> bool:
        return self._rows_left >= ROWS_PER_STEP * len(self._previous)

    def extend(self, records: Array, flags: Array, streams: Array) -> int:
        """Appends at most one step's rows, and returns their number. Check `has_room` first."""
        self._used = _pack(self._packet, self._used, records, self._previous, flags, streams)
        self._rows_left -= int(np.count_nonzero(flags != NO_ROW))
        return len(records)

    def clear(self) -> None:
        """Forgets every row so far, for a reader that has seen none of them."""
        self._previous[:] = 0
        self._used, self._rows_left = 0, self._most_rows

    def take(self) -> bytes:
        packet = self._packet[: self._used].tobytes()
        self._used, self._rows_left = 0, self._most_rows
        return packet


@kernel(Ints, Int, Ints2, Ints2, Ints, Ints)
def _pack(
    packet: Array, used: int, records: Array, previous: Array, flags: Array, streams: Array
) -> int:
    words = records.shape[1]
    for i, stream in enumerate(streams):
        if flags[i] != NO_ROW:
            data = packet[used + 1 :]
            size = write_changes(data[: words * 3 // 4], records[i], previous[stream])
            if size < 0:
                size = words
                copy_words(data, records[i])
            copy_words(previous[stream], records[i])
            packet[used] = size | stream << 32 | flags[i] << FLAGS_SHIFT
            used += 1 + size
    return used


@inline
def _read_header(header: int) -> tuple[int, int, int]:
    return header & 0xFFFFFFFF, (header >> 32) & 0xFFFF, header >> FLAGS_SHIFT


@kernel(ReadOnlyInts, Int, Int, Bools)
def find_fault(packet: Array, words: int, row_limit: int, is_open: Array) -> tuple[int, int]:
    """Validates a packet. Returns an index into FAULTS, which is 0 if it is valid, and its number
    of rows. `is_open` tracks whether each stream is inside an episode."""
    at = rows = 0
    while at < len(packet):
        size, stream, flags = _read_header(packet[at])
        at += 1
        if size > words or size > len(packet) - at:
            return 1, rows
        if stream >= len(is_open):
            return 2, rows
        flags &= ~CONTEXT
        if flags != FIRST and flags & ~(ENDED | OFF_STRIDE | OVERRIDDEN):
            return 3, rows
        if (flags == FIRST) == is_open[stream]:
            return 4, rows
        is_open[stream] = not flags & ENDED
        reached = 0
        for group in range(0, size if size < words else 0, 9):
            for i in range(min(8, size - group - 1)):
                reached += ((packet[at + group] >> 8 * i) & 0xFF) + 1
        if reached > words:
            return 5, rows
        at, rows = at + size, rows + 1
        if rows > row_limit:
            return 6, rows
    return 0, rows


@kernel(ReadOnlyInts, Ints2, Ints2, Ints, Ints)
def unpack(packet: Array, previous: Array, records: Array, streams: Array, flags: Array) -> None:
    """Decodes each row of the packet into `records`, `streams` and `flags`."""
    at = 0
    for row in range(len(records)):
        size, streams[row], flags[row] = _read_header(packet[at])
        data, latest = packet[at + 1 : at + 1 + size], previous[streams[row]]
        if size == len(latest):
            copy_words(latest, data)
        else:
            apply_changes(latest, data)
        copy_words(records[row], latest)
        at += 1 + size
