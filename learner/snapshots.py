"""Frequent copies of a learner's whole state, so that its death costs only seconds of updates.

A snapshot is the length of a JSON note, the note, and then each tensor's bytes. As in a model file,
the note holds the nested state, with names in place of the tensors.
"""

import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ringrl.core.quantities import format_size
from ringrl.core.spaces import Array
from ringrl.core.system import machine
from ringrl.learner.counters import Label
from ringrl.shm.snapshot import SnapshotMemory
from ringrl.storage.model_file import FlatState, nested_state

_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.5, 4.5
_USUAL_TIME_FRACTION, _MOST_TIME_FRACTION = 0.005, 0.019
_LENGTH_BYTES = 8


def wait_after(cost_s: float) -> float:
    """Returns the time until the next snapshot, given the time that the last one took. For a very
    large state, the limit on the fraction of the learner's time overrides the longest wait."""
    wait_s = min(max(cost_s / _USUAL_TIME_FRACTION, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
    return max(wait_s, cost_s / _MOST_TIME_FRACTION)


class Snapshots:
    def __init__(self, fd: int, warn: Callable[[str], None]) -> None:
        self._memory, self._warn = SnapshotMemory(fd), warn
        self._next_s = time.monotonic() + _SHORTEST_WAIT_S
        self._has_warned = False

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_s

    def take(self, flatten: Callable[[], FlatState], label: Label) -> bool:
        """Returns False if there is no memory for a snapshot. A state that is not finite raises an
        error, and is not kept."""
        began_s = time.thread_time()  # in CPU time, so a busy core does not delay the next one
        state = flatten()
        layout = {
            name: (str(tensor.dtype).removeprefix("torch."), tensor.shape)
            for name, tensor in state.tensors.items()
        }
        note = json.dumps(
            {"label": label, "state": state.tree, "tensors": layout, "frozen": state.frozen}
        ).encode()

        def pieces() -> Iterator[bytes | Array]:
            yield len(note).to_bytes(_LENGTH_BYTES) + note
            for _, tensor in state.on_host():
                yield _bytes_of(tensor)

        size = _LENGTH_BYTES + len(note) + sum(each.nbytes for each in state.tensors.values())
        is_kept = self._write(size, pieces())
        self._next_s = time.monotonic() + wait_after(time.thread_time() - began_s)
        return is_kept

    def read(
        self, find_frozen: Callable[[Collection[str]], Mapping[str, torch.Tensor]] = lambda _: {}
    ) -> tuple[dict[str, Any], Label] | None:
        """Returns the state that an earlier learner of this run left, if there is one.
        `find_frozen` returns frozen weights by their digests."""
        if self._memory.is_empty:
            return None
        self._memory.read_into(length := bytearray(_LENGTH_BYTES), 0)
        self._memory.read_into(text := bytearray(int.from_bytes(length)), _LENGTH_BYTES)
        note, start, tensors = json.loads(text), _LENGTH_BYTES + len(text), {}
        for name, (dtype, shape) in note["tensors"].items():
            tensors[name] = tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            self._memory.read_into(_bytes_of(tensor), start)
            start += tensor.nbytes
        frozen = find_frozen(note["frozen"].values())
        tensors |= {name: frozen[digest].clone() for name, digest in note["frozen"].items()}
        return nested_state(note["state"], tensors.__getitem__), Label(*note["label"])

    def _write(self, size: int, pieces: Iterator[bytes | Array]) -> bool:
        # Past a container's limit, the kernel kills a process instead of returning an error.
        growth = self._memory.growth_for(size)
        if not growth or growth < machine.free_memory().size // 2:
            try:
                self._memory.write(size, pieces)
                return True
            except OSError:
                pass
        self._memory.clear()  # the old snapshot would soon be older than the last checkpoint
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"The learner's state has grown to {format_size(size)}, and there is no "
                "memory for a copy. If the learner dies, the run goes back to its last checkpoint."
            )
        return False


def _bytes_of(tensor: torch.Tensor) -> Array:
    """Views a contiguous tensor as bytes. The view is made in torch, as NumPy has no bfloat16."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
