"""Passes the acting network's weights from the learner to the actors, through two shared slots.

Invariants:
1. There is one writer. Version n goes to slot n % 2, so the newest complete version is never
   overwritten.
2. A slot's checksum covers its version and its weights.
3. A reader verifies its own copy of a slot, and discards the copy if the checksum is wrong.
4. Frozen weights have two more slots, and each version names its frozen weights by their checksum.
   New ones are written before the version that names them, and never over those of the newest.

No actor therefore uses torn weights, in whatever order the writes become visible. Nobody waits: a
reader that the writer has overtaken tries again later.
"""

import itertools
import zlib
from collections.abc import Mapping

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import WeightSpec
from ringrl.shm.memory import PAGE_BYTES, map_bytes, round_up

_CHECKSUM, _VERSION, _ENV_STEPS, _UPDATES, _FROZEN = range(5)
_ALIGNMENT = 64
_ROW_BYTES = 4096

Specs = Mapping[str, WeightSpec]


class _Slot:
    def __init__(self, memory: Array, specs: Specs) -> None:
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

    @property
    def is_intact(self) -> bool:
        return bool(self.header[_CHECKSUM] == self.checksum())


def _slot_bytes(specs: Specs) -> int:
    size = sum(round_up(spec.nbytes, _ALIGNMENT) for spec in specs.values())
    return _ALIGNMENT + round_up(size, _ROW_BYTES)


def _private_slot(specs: Specs) -> _Slot:
    return _Slot(np.zeros(_slot_bytes(specs), np.uint8), specs)


def _split(specs: Specs) -> tuple[Specs, Specs]:
    """Returns the specs of the changing weights, and those of the frozen ones."""
    frozen = {name: spec for name, spec in specs.items() if spec.is_frozen}
    return {name: spec for name, spec in specs.items() if name not in frozen}, frozen


def _specs_of_slots(specs: Specs) -> list[Specs]:
    changing, frozen = _split(specs)
    return [changing, changing, frozen, frozen] if frozen else [changing, changing]


def weights_memory_bytes(specs: Specs) -> int:
    return round_up(sum(map(_slot_bytes, _specs_of_slots(specs))), PAGE_BYTES)


def _map_slots(fd: int, specs: Specs, writable: bool) -> tuple[list[_Slot], list[_Slot]]:
    """Returns the slots for the changing weights, and any for the frozen ones."""
    each = _specs_of_slots(specs)
    *starts, size = itertools.accumulate(map(_slot_bytes, each))
    memory = map_bytes(fd, 0, size, writable=writable)
    slots = list(map(_Slot, np.split(memory, starts), each))
    return slots[:2], slots[2:]


class WeightsWriter:
    def __init__(self, fd: int, specs: Specs) -> None:
        self._slots, self._frozen_slots = _map_slots(fd, specs, writable=True)
        self._shapes = {name: spec.shape for name, spec in specs.items()}
        self.frozen_names = _split(specs)[1].keys()
        self.version = max(int(slot.header[_VERSION]) for slot in self._slots)
        """The newest published version, or 0 if there is none."""
        self._frozen = int(self._slots[self.version % 2].header[_FROZEN])
        """The checksum of the newest version's frozen weights."""

    def publish(self, arrays: Mapping[str, Array], env_steps: int, updates: int = 0) -> None:
        """After the first version, `arrays` may leave out all the frozen weights, to keep them."""
        slot = self._slots[(self.version + 1) % 2]
        shapes = {name: array.shape for name, array in arrays.items()}
        keeps_frozen = self.version > 0 and self.frozen_names.isdisjoint(arrays)
        planned = {
            name: self._shapes[name] for name in (slot.arrays if keeps_frozen else self._shapes)
        }
        if shapes != planned:
            differences = dict(shapes.items() ^ planned.items())
            raise ValueError(f"these weights differ from the planned ones: {sorted(differences)}")
        if self._frozen_slots and not keeps_frozen:
            spare = self._spare_frozen_slot()
            for name, array in spare.arrays.items():
                array[...] = arrays[name]
            spare.header[_CHECKSUM] = self._frozen = spare.checksum()
        for name, array in slot.arrays.items():
            array[...] = arrays[name]
        self._finish(slot, env_steps, updates)

    def publish_bytes(self, data: bytes) -> bool:
        """Publishes what a `WeightsReader` on another machine gave as bytes, which may be followed
        by its frozen bytes. Returns False if those were needed but did not come."""
        slot = self._slots[(self.version + 1) % 2]
        memory, frozen = np.split(np.frombuffer(data, np.uint8), [len(slot.memory)])
        header = memory[:_ALIGNMENT].view(np.int64)
        if len(frozen):
            self._spare_frozen_slot().memory[:] = frozen
            self._frozen = int(header[_FROZEN])
        elif header[_FROZEN] != self._frozen:
            return False
        slot.memory[_ALIGNMENT:] = memory[_ALIGNMENT:]
        self._finish(slot, int(header[_ENV_STEPS]), int(header[_UPDATES]))
        return True

    def _spare_frozen_slot(self) -> _Slot:
        first, second = self._frozen_slots
        return second if first.header[_CHECKSUM] == self._frozen and first.is_intact else first

    def _finish(self, slot: _Slot, env_steps: int, updates: int) -> None:
        self.version += 1
        slot.header[_ENV_STEPS], slot.header[_UPDATES] = env_steps, updates
        slot.header[_FROZEN], slot.header[_VERSION] = self._frozen, self.version
        slot.header[_CHECKSUM] = slot.checksum()


class WeightsReader:
    def __init__(self, fd: int, specs: Specs) -> None:
        self._slots, self._frozen_slots = _map_slots(fd, specs, writable=False)
        self._headers = [slot.header.data for slot in self._slots]  # faster to index than arrays
        changing, self._frozen_specs = _split(specs)
        self._copy = _private_slot(changing)
        self._frozen = None if self._frozen_specs else 0
        """The checksum of the frozen weights that were last returned."""
        self.version = 0
        self.env_steps = self.updates = 0
        """The steps and the updates for which the weights of `version` were trained."""

    def as_bytes(self) -> bytes:
        """Returns the changing weights that `read_newer` has just read, with their header."""
        return self._copy.memory.tobytes()

    def frozen_bytes(self) -> bytes:
        """Returns the frozen weights of `version`, or nothing if they have just been replaced."""
        frozen = self._read_frozen(self._frozen)
        return frozen.memory.tobytes() if frozen else b""

    def read_newer(self) -> dict[str, Array] | None:
        """Returns weights that are newer than the last ones read, or None if there are none.

        Frozen weights are left out if this reader has returned the same ones before. The arrays are
        valid until the next call.
        """
        slots, (one, other) = self._slots, self._headers
        if one[_VERSION] <= self.version >= other[_VERSION]:
            return None
        for slot in slots if one[_VERSION] > other[_VERSION] else slots[::-1]:
            if slot.header[_VERSION] <= self.version:
                break
            np.copyto(self._copy.memory, slot.memory)
            header, arrays = self._copy.header, self._copy.arrays
            if not self._copy.is_intact:
                continue
            if header[_FROZEN] != self._frozen:
                if (frozen := self._read_frozen(int(header[_FROZEN]))) is None:
                    continue
                self._frozen, arrays = int(header[_FROZEN]), arrays | frozen.arrays
            self.version, self.env_steps = int(header[_VERSION]), int(header[_ENV_STEPS])
            self.updates = int(header[_UPDATES])
            return arrays
        return None

    def _read_frozen(self, checksum: int | None) -> _Slot | None:
        for slot in self._frozen_slots:
            if slot.header[_CHECKSUM] == checksum:
                np.copyto((copy := _private_slot(self._frozen_specs)).memory, slot.memory)
                if copy.checksum() == checksum:
                    return copy
        return None
