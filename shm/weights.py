"""Passes the acting network's weights from the learner to the actors, through two shared slots.

Invariants:
1. There is one writer. Version n goes to slot n % 2, so the newest complete version is never
   overwritten.
2. A slot's checksum covers its version and its weights.
3. A reader verifies its own copy of a slot, and discards the copy if the checksum is wrong.

No actor therefore uses torn weights, in whatever order the writes become visible. Nobody waits: a
reader that the writer has overtaken tries again later.
"""

import zlib
from collections.abc import Mapping

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import ArraySpec
from ringrl.shm.memory import PAGE_BYTES, map_bytes, round_up

_CHECKSUM, _VERSION, _ENV_STEPS, _UPDATES = range(4)
_ALIGNMENT = 64
_ROW_BYTES = 4096


class _Slot:
    def __init__(self, memory: Array, specs: Mapping[str, ArraySpec]) -> None:
        self.memory = memory
        self.header = memory[:_ALIGNMENT].view(np.int64)
        self._table = memory[_ALIGNMENT:].view(np.uint64).reshape(-1, _ROW_BYTES // 8)
        self.arrays: dict[str, Array] = {}
        offset = _ALIGNMENT
        for name, spec in specs.items():
            self.arrays[name] = np.ndarray(spec.shape, spec.dtype, memory.data, offset)
            offset += round_up(spec.nbytes, _ALIGNMENT)

    def checksum(self) -> int:
        """Returns a CRC of the header and of the row and column sums of the weights' words.

        A torn copy passes only if its errors cancel in every row and every column. Summing first
        is ten times as fast as a CRC of all the weights.
        """
        crc = zlib.crc32(self.header[_VERSION:].data)
        for axis in (0, 1):
            crc = zlib.crc32(self._table.sum(axis).data, crc)
        return crc


def _slot_bytes(specs: Mapping[str, ArraySpec]) -> int:
    size = sum(round_up(spec.nbytes, _ALIGNMENT) for spec in specs.values())
    return _ALIGNMENT + round_up(size, _ROW_BYTES)


def weights_memory_bytes(specs: Mapping[str, ArraySpec]) -> int:
    return round_up(2 * _slot_bytes(specs), PAGE_BYTES)


def _map_slots(fd: int, specs: Mapping[str, ArraySpec], writable: bool) -> list[_Slot]:
    memory = map_bytes(fd, 0, 2 * _slot_bytes(specs), writable=writable)
    return [_Slot(half, specs) for half in np.split(memory, 2)]


class WeightsWriter:
    def __init__(self, fd: int, specs: Mapping[str, ArraySpec]) -> None:
        self._slots = _map_slots(fd, specs, writable=True)
        self.version = max(int(slot.header[_VERSION]) for slot in self._slots)
        """The newest published version, or 0 if there is none."""

    def publish(self, arrays: Mapping[str, Array], env_steps: int, updates: int = 0) -> None:
        slot = self._slots[(self.version + 1) % 2]
        shapes = {name: array.shape for name, array in arrays.items()}
        planned = {name: array.shape for name, array in slot.arrays.items()}
        if shapes != planned:
            differences = dict(shapes.items() ^ planned.items())
            raise ValueError(f"these weights differ from the planned ones: {sorted(differences)}")
        for name, array in arrays.items():
            slot.arrays[name][...] = array
        self._finish(slot, env_steps, updates)

    def publish_bytes(self, data: bytes) -> None:
        """Publishes the bytes that `WeightsReader.as_bytes` returned on another machine."""
        slot, memory = self._slots[(self.version + 1) % 2], np.frombuffer(data, np.uint8)
        slot.memory[_ALIGNMENT:] = memory[_ALIGNMENT:]
        header = memory[:_ALIGNMENT].view(np.int64)
        self._finish(slot, int(header[_ENV_STEPS]), int(header[_UPDATES]))

    def _finish(self, slot: _Slot, env_steps: int, updates: int) -> None:
        self.version += 1
        slot.header[_ENV_STEPS], slot.header[_UPDATES] = env_steps, updates
        slot.header[_VERSION] = self.version
        slot.header[_CHECKSUM] = slot.checksum()


class WeightsReader:
    def __init__(self, fd: int, specs: Mapping[str, ArraySpec]) -> None:
        self._slots = _map_slots(fd, specs, writable=False)
        self._headers = [slot.header.data for slot in self._slots]  # faster to index than arrays
        self._copy = _Slot(np.zeros(_slot_bytes(specs), np.uint8), specs)
        self.version = 0
        self.env_steps = self.updates = 0
        """The steps and the updates for which the weights of `version` were trained."""

    def as_bytes(self) -> bytes:
        """Returns the weights that `read_newer` has just read, with their header."""
        return self._copy.memory.tobytes()

    def read_newer(self) -> dict[str, Array] | None:
        """Returns weights that are newer than the last ones read, or None if there are none.

        The arrays are valid until the next call.
        """
        slots, (one, other) = self._slots, self._headers
        if one[_VERSION] <= self.version >= other[_VERSION]:
            return None
        for slot in slots if one[_VERSION] > other[_VERSION] else slots[::-1]:
            if slot.header[_VERSION] <= self.version:
                break
            np.copyto(self._copy.memory, slot.memory)
            header = self._copy.header
            if header[_CHECKSUM] == self._copy.checksum():
                self.version, self.env_steps = int(header[_VERSION]), int(header[_ENV_STEPS])
                self.updates = int(header[_UPDATES])
                return self._copy.arrays
        return None
