"""Noticing that memory is running out before the kernel does, and finding the process at fault."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ringrl.core.quantities import format_size
from ringrl.core.system.machine import CONTAINER, Budget, parse_numbers
from ringrl.core.system.process_tree import all_pids, proc_text
from ringrl.supervisor.processes.footprint import Family, Footprint

NOISE_BYTES = 48 << 20
"""Growth below this is normal for a heap, and no process is blamed for it."""
_WARNING_GROWTH_BYTES = 256 << 20
_RESERVE_FRACTION, _MOST_RESERVE_BYTES = 0.1, 1 << 30
_REACTION_S = 3.0
_RATE_SAMPLES = 8


@dataclass(frozen=True)
class Growing:
    """A warning that one of the run's processes is growing, though memory is not yet short."""

    text: str


@dataclass(frozen=True)
class Culprit:
    family: Family
    reason: str


@dataclass(frozen=True)
class Outsider:
    text: str


@dataclass
class _History:
    """The heap sizes of a process family since it warmed up."""

    first: tuple[float, int]
    recent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_RATE_SAMPLES))
    named_at_bytes: int = 0
    growth_when_short: int | None = None

    @property
    def growth(self) -> int:
        return self.recent[-1][1] - self.first[1]

    def rate(self, *, recent: bool) -> float:
        (then_s, then), (now_s, now) = self.recent[0] if recent else self.first, self.recent[-1]
        return max(now - then, 0) / (now_s - then_s) if now_s > then_s else 0.0

    def describe(self) -> str:
        rate, unit = self.rate(recent=False), "s"
        if rate < 1 << 20:
            rate, unit = rate * 3600, "h"
        return (
            f"has grown by {format_size(self.growth)} to {format_size(self.recent[-1][1])}, "
            f"at {format_size(rate)}/{unit}"
        )


class MemoryWatch:
    def __init__(self, budget_bytes: int, limit_bytes: int | None, free: Callable[[], Budget]):
        self._reserve_bytes = min(budget_bytes * _RESERVE_FRACTION, _MOST_RESERVE_BYTES)
        self._limit_bytes = limit_bytes
        self._free = free
        self._histories: dict[int, _History] = {}
        self._most_room: int | None = None
        """The most memory that the run could ever have had. Outsiders took any that is now
        missing."""
        self._outsiders_at_first = _sizes_of_all()
        self._has_named_outsider = False

    def check(
        self, now_s: float, footprints: list[Footprint], total_bytes: int
    ) -> Growing | Culprit | Outsider | None:
        watched = self._follow(now_s, footprints)
        free = self._free()
        room = free.size + total_bytes
        self._most_room = max(self._most_room or room, room)
        taken_outside = self._most_room - room
        under_limit = (self._limit_bytes or room) - total_bytes
        rate = sum(history.rate(recent=True) for _, history in watched)
        reserve = self._reserve_bytes + rate * _REACTION_S
        left = min(free.size, under_limit)
        if left > reserve:
            if left > 1.5 * reserve:
                self._has_named_outsider = False
                for _, history in watched:
                    history.growth_when_short = None
            return _growth_warning(watched)

        # If outsiders took more than the run did, only processes that keep growing are blamed.
        growth = sum(max(history.growth, 0) for _, history in watched)
        is_ours = growth > taken_outside or (self._limit_bytes and under_limit <= reserve)
        blame = []
        for _, history in watched:
            if history.growth_when_short is None:
                history.growth_when_short = history.growth
            blame.append(max(history.growth - (0 if is_ours else history.growth_when_short), 0))
        if sum(blame) > NOISE_BYTES:
            family, history = watched[blame.index(max(blame))]
            return Culprit(family, f"{history.describe()}, with {format_size(max(left, 0))} left")
        if free.size <= reserve and taken_outside > NOISE_BYTES and not self._has_named_outsider:
            self._has_named_outsider = True
            ours = {pid for footprint in footprints for pid in footprint.family.pids}
            return Outsider(
                f"Memory is short: {free.source} only {format_size(free.size)}. Outside the run, "
                f"{self._name_outsider(ours, free, taken_outside)}."
            )
        return None

    def _follow(self, now_s: float, footprints: list[Footprint]) -> list[tuple[Family, _History]]:
        watched = []
        for footprint in footprints:
            if footprint.family.is_warm:
                sample = (now_s, footprint.heap_bytes)
                history = self._histories.get(footprint.family.pid) or _History(sample)
                history.recent.append(sample)
                watched.append((footprint.family, history))
        self._histories = {family.pid: history for family, history in watched}
        return watched

    def _name_outsider(self, ours: set[int], free: Budget, taken: int) -> str:
        growths = {
            pid: size - self._outsiders_at_first.get(pid, 0)
            for pid, size in _sizes_of_all().items()
            if pid not in ours
        }
        suspects = [pid for pid, growth in growths.items() if growth > NOISE_BYTES / 2]
        if not suspects:
            return f"{format_size(taken)} went to files in memory or to a hidden process"
        # Under a container's limit, the container's processes matter more than bigger ones outside.
        own_group = proc_text("self", "cgroup") if free.source == CONTAINER else None
        pid = max(suspects, key=lambda pid: (proc_text(pid, "cgroup") == own_group, growths[pid]))
        command = " ".join(proc_text(pid, "cmdline").replace("\0", " ").split())[:120]
        return f"process {pid} ({command}) has grown by {format_size(growths[pid])}"


def _growth_warning(watched: list[tuple[Family, _History]]) -> Growing | None:
    for family, history in watched:
        if history.growth >= max(_WARNING_GROWTH_BYTES, 2 * history.named_at_bytes):
            history.named_at_bytes = history.growth
            return Growing(
                f"The {family.name} process {history.describe()}. It will be replaced before "
                "memory runs out."
            )
    return None


def _sizes_of_all() -> dict[int, int]:
    statuses = {pid: parse_numbers(proc_text(pid, "status")) for pid in all_pids()}
    return {pid: s.get("VmRSS", 0) - s.get("RssFile", 0) for pid, s in statuses.items()}
