"""A run's planned memory, part by part, and the budget that it must fit."""

from dataclasses import dataclass
from typing import Any

from ringrl.core.config import OWN_LOOP, RunConfig
from ringrl.core.quantities import format_size
from ringrl.core.system.machine import Budget
from ringrl.shm.snapshot import snapshot_memory_bytes

ADVISED_FRACTION = 0.95
"""The fraction of the budget that a suggested ring fills. Measurements vary a little, and the
suggestion should still fit on the next try."""
_HEAP_MARGIN = 1.1
_PAGE_TABLE_FRACTION = 8 / 4096
_JOINING_BYTES = 2 << 20  # a probe lacks zmq's threads and queues, and the ring's writer
_GATEWAY_BYTES, _PACKET_BYTES, _RAY_DRIVER_BYTES = 16 << 20, 1 << 20, 96 << 20
_OWN_LOOP_COPIES = 4  # the network, a target network and Adam's two moments
_SNAPSHOT_NOTE_BYTES = 128 << 10  # the random generators, and the tensors' names and shapes
SETTLING_BYTES = 16 << 20
"""An allowance for the whole run, which covers a checkpoint's buffers, the logs and the metrics."""


def with_margin(probed_bytes: int) -> int:
    """Returns the memory to plan for a process whose probe held `probed_bytes`."""
    return int(probed_bytes * _HEAP_MARGIN) + _JOINING_BYTES


def snapshot_bytes(config: RunConfig, state_bytes: int) -> int:
    """A serial run takes no snapshots. The probe sees only the network of a user's own loop, so the
    rest of that loop's state is estimated."""
    if config.serial:
        return 0
    copies = _OWN_LOOP_COPIES if config.algo == OWN_LOOP else 1
    return snapshot_memory_bytes(copies * state_bytes + _SNAPSHOT_NOTE_BYTES)


def remote_bytes(config: RunConfig, row_bytes: int, weights_bytes: int) -> int:
    """Returns the gateway's worst case, in which every slot has packets waiting and weights on
    their way to it. Ray's driver is included if the run uses Ray."""
    if not config.listen:
        return 0
    packet = max(_PACKET_BYTES, 2 * config.streams_per_actor * row_bytes)
    slot = (
        _PACKET_BYTES + 2 * packet + weights_bytes // 2 + 4 * config.streams_per_actor * row_bytes
    )
    driver = _RAY_DRIVER_BYTES if config.ray_address else 0
    return _GATEWAY_BYTES + weights_bytes + config.remote_actors * slot + driver


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    budget: Budget
    replay_bytes: int
    learner_bytes: int
    actor_bytes: int
    actors: int
    evaluators: int
    remote_bytes: int = 0
    tracker_bytes: int = 0
    demonstration_bytes: int = 0
    snapshot_bytes: int = 0
    rest_bytes: int
    """The memory of the supervisor, the libraries that all processes share, and the weight
    slots."""

    @property
    def rings_bytes(self) -> int:
        return self.replay_bytes + self.demonstration_bytes

    @property
    def parts(self) -> dict[str, int]:
        return {
            "replay": self.replay_bytes,
            "demos": self.demonstration_bytes,
            # The learner maps the whole ring.
            "learner": self.learner_bytes + int(self.replay_bytes * _PAGE_TABLE_FRACTION),
            "snapshots": self.snapshot_bytes,
            "actors": self.actors * self.actor_bytes,
            "evaluator": self.evaluators * self.actor_bytes,
            "gateway": self.remote_bytes,
            "trackers": self.tracker_bytes,
            "rest": self.rest_bytes,
        }

    @property
    def planned_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.planned_bytes <= self.budget.size

    def room_for_replay(self, fraction: float) -> int:
        """Returns the size of the largest ring with which the run fills `fraction` of the
        budget."""
        others = self.planned_bytes - self.replay_bytes * (1 + _PAGE_TABLE_FRACTION)
        return int((self.budget.size * fraction - others) / (1 + _PAGE_TABLE_FRACTION))

    def shortfall(self) -> str:
        parts = ", ".join(
            f"{name} {format_size(size)}" for name, size in self.parts.items() if size
        )
        return (
            f"This run needs {format_size(self.planned_bytes)} ({parts}), "
            f"but {self.budget.source} {format_size(self.budget.size)}."
        )

    def line(self, transitions: int) -> str:
        return (
            f"{format_size(self.planned_bytes)}, with a replay buffer of about {transitions:,} "
            f"transitions; {self.budget.source} {format_size(self.budget.size)}"
        )

    def table(self, transitions: int) -> str:
        remarks = {
            "replay": f"about {transitions:,} transitions",
            "snapshots": "two copies of the learner's state",
            "actors": f"{self.actors} x {format_size(self.actor_bytes)}",
            "rest": "supervisor, shared libraries, weights",
            "total": f"{self.budget.source} {format_size(self.budget.size)}",
        }
        rows = {name: size for name, size in self.parts.items() if size}
        return "\n".join(
            f"  {name:<10}{format_size(size):>10}   {remarks.get(name, '')}".rstrip()
            for name, size in (rows | {"total": self.planned_bytes}).items()
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "planned_bytes": self.planned_bytes,
            "available_bytes": self.budget.size,
            "replay_bytes": self.replay_bytes,
            "parts": self.parts,
        }
