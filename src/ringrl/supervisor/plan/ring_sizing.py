"""Choosing the ring's blocks, from what the probe saw and from a capacity or a size in bytes."""

import bisect
import math
from dataclasses import dataclass, replace

from ringrl.core.quantities import format_size
from ringrl.core.specs import ReplaySpec, RingShape
from ringrl.shm.layout import LEASES_PER_STREAM, WORD_BYTES, RingLayout
from ringrl.shm.memory import PAGE_BYTES, round_up
from ringrl.supervisor.jobs import RowCosts
from ringrl.supervisor.plan.sizes import TooLargeError

FRAME_MARGIN = 2.0
"""Room for larger rows, since a trained policy's frames change more than those of random play."""
_EPISODE_MARGIN = 1.05
_LEAST_BLOCKS = 32  # one eviction should drop only a small part of the replay
_USUAL_ROWS, _MOST_ROWS = 2048, 32768
_MOST_CACHED_BLOCKS = 512
_MOST_DATA_BYTES = 4 << 20
_SPARE_ROWS = 1.25  # room in the table for frames that compress better than the probe's


def ring_bytes(shape: RingShape) -> int:
    return RingLayout(shape).total_bytes


@dataclass(frozen=True)
class RingSizer:
    costs: RowCosts
    replay: ReplaySpec
    streams: int

    @property
    def least_capacity(self) -> int:
        """The smallest capacity that the ring can keep to, since open blocks cannot be evicted."""
        return self.streams * self._least_rows

    @property
    def least_bytes(self) -> int:
        return ring_bytes(self._shape(0, None))

    def choose(self, capacity: int | None, size: int | None) -> RingShape:
        """Returns the shape for --replay-capacity, --replay-memory or both."""
        streams = (
            f"the open blocks of {self.streams} environments, with {self.replay.window} steps in a "
            "sample"
        )
        way_out = "or lower --actors or --envs-per-actor"
        if capacity is not None and capacity < self.least_capacity:
            raise TooLargeError(
                f"--replay-capacity {capacity} is too small for {streams}. "
                f"Pass --replay-capacity {self.least_capacity} or more, {way_out}."
            )
        if size is None:
            assert capacity is not None
            return self.for_capacity(capacity)
        if size < self.least_bytes:
            raise TooLargeError(
                f"--replay-memory {format_size(size)} is too small for {streams}. "
                f"Pass --replay-memory {self.least_bytes // 1024}KiB or more, {way_out}."
            )
        return self.for_bytes(size, capacity)

    def for_capacity(self, capacity: int, margin: float = FRAME_MARGIN) -> RingShape:
        shape = self._shape(capacity, capacity)
        costs = self.costs
        # Frames that hardly change in random play still get some room.
        planned = margin * max(costs.typical_bytes, costs.raw_bytes / 64)
        per_block = self._transitions_per_block(shape, planned) / _EPISODE_MARGIN
        return replace(shape, blocks=shape.blocks + math.ceil(capacity / per_block))

    def for_bytes(self, size: int, capacity: int | None) -> RingShape:
        """Returns the shape with the most blocks in `size`, which is at least `least_bytes`."""
        transitions = size // math.ceil(self.costs.typical_bytes + 2 * WORD_BYTES)
        transitions = min(transitions, capacity or transitions)
        while transitions and ring_bytes(self._shape(transitions, capacity)) > size:
            transitions //= 2
        shape = self._shape(transitions, capacity)
        counts = range(size // shape.block_bytes + 1)
        too_many = bisect.bisect(
            counts, size, lo=1, key=lambda n: ring_bytes(replace(shape, blocks=n))
        )
        return replace(shape, blocks=too_many - 1)

    def expected_transitions(self, shape: RingShape) -> int:
        """The transitions in a full ring, if frames keep compressing as they did in the probe."""
        # Spare blocks are empty, and open ones half full.
        blocks = shape.blocks - self.streams * (LEASES_PER_STREAM - 0.5)
        fitting = int(blocks * self._transitions_per_block(shape, self.costs.typical_bytes))
        return min(fitting, shape.capacity or fitting)

    @property
    def _least_rows(self) -> int:
        # A block repeats up to one window of its predecessor, and needs room for new rows too.
        return 2 * self.replay.window + 2

    def _shape(self, transitions: int, capacity: int | None) -> RingShape:
        """Returns a block size that suits about `transitions`, with the fewest blocks that work."""
        raw, typical = self.costs.raw_bytes, max(self.costs.typical_bytes, WORD_BYTES)
        least_rows = self._least_rows
        # A huge ring has larger blocks, so that their raw first rows all fit in the CPU's cache.
        usual_rows = max(_USUAL_ROWS, transitions // max(32 * self.streams, _MOST_CACHED_BLOCKS))
        most_rows = min(transitions // max(2 * self.streams, _LEAST_BLOCKS), usual_rows, _MOST_ROWS)
        most_rows = max(most_rows, least_rows)
        spare_rows = _SPARE_ROWS if typical < raw else 1
        data = min(
            raw + most_rows / spare_rows * typical, max(_MOST_DATA_BYTES, 4 * least_rows * raw)
        )
        data = max(data, least_rows * raw)
        rows = min(math.ceil(data / typical * spare_rows), most_rows)
        return RingShape(
            blocks=LEASES_PER_STREAM * self.streams + 2,
            block_bytes=round_up(rows * WORD_BYTES + math.ceil(data), PAGE_BYTES),
            rows_per_block=rows,
            capacity=capacity,
        )

    def _transitions_per_block(self, shape: RingShape, row_bytes: float) -> float:
        raw = self.costs.raw_bytes
        data = shape.block_bytes - shape.rows_per_block * WORD_BYTES
        rows = min(1 + (data - raw) // min(max(row_bytes, 1), raw), shape.rows_per_block)
        return (rows - (self.replay.window - 1)) / self.costs.rows_per_step
