"""Decodes a remote actor's packets into rows, and validates them before they enter the ring."""

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from ringrl.core.spaces import Array, Space, part_name, pick
from ringrl.core.specs import SEAT, EnvSpec, ReplaySpec
from ringrl.envs.results import LARGEST_REWARD, LONGEST_INFO_NAME, MOST_INFO_NUMBERS
from ringrl.protocol.actor_report import ActorReport, StepTimes
from ringrl.protocol.episodes import Episode
from ringrl.protocol.remote_messages import Delivery
from ringrl.protocol.wire import MalformedError, decode_record
from ringrl.shm.codec import CONTEXT, ENDED, FIRST, OFF_STRIDE
from ringrl.shm.layout import WORD_BYTES, as_words, record_dtype
from ringrl.shm.packets import FAULTS, find_fault, most_rows, unpack

_MOST_INFO_NUMBERS = MOST_INFO_NUMBERS + 1  # An actor adds the share of overridden steps.
MOST_RECORD_BYTES = 64 + _MOST_INFO_NUMBERS * (4 * LONGEST_INFO_NAME + 16)
"""The largest size of one episode's record."""


class Unpacked(NamedTuple):
    words: Array
    streams: Array
    flags: Array

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.flags & FIRST == 0))


class Unpacker:
    """Unpacks one actor's packets in order. It cannot be used after a MalformedError."""

    def __init__(
        self,
        env: EnvSpec,
        replay: ReplaySpec,
        streams: int,
        agents: int = 1,
        *,
        may_drop: bool = False,
    ) -> None:
        """A robot `may_drop` rows, so its episodes need not match those that arrive."""
        self._may_drop = may_drop
        self._record = record_dtype(env, replay)
        self._previous = as_words(np.zeros(streams, self._record))
        self._is_open = np.zeros(streams, bool)
        self._most_rows = most_rows(self._record.itemsize, streams)
        self._columns = list(_columns(env, replay))
        self._agents = agents
        self._impossible_flags = OFF_STRIDE * (replay.stride == 1) | CONTEXT * (not may_drop)
        self._repeat, self._transitions = env.action_repeat, 0
        self.steps = 0
        """The actor's steps, as of its last packet."""

    def unpack(self, delivery: Delivery, data: bytes) -> Unpacked:
        if len(data) % WORD_BYTES:
            raise MalformedError("a packet's length is not a whole number of words")
        packet, words = np.frombuffer(data, np.int64), self._previous.shape[1]
        fault, rows = find_fault(packet, words, self._most_rows, self._is_open)
        if fault:
            raise MalformedError(FAULTS[fault])
        records = np.empty(rows, self._record)
        unpacked = Unpacked(as_words(records), np.empty(rows, np.int64), np.empty(rows, np.int64))
        unpack(packet, self._previous, *unpacked)
        if (unpacked.flags & self._impossible_flags).any():
            raise MalformedError("a row has flags that no environment gives")
        for path, space in self._columns if rows else ():
            if not _is_within(pick(records, path), space):
                raise MalformedError(
                    f"{part_name(path[1:], path[0])} has a value outside its space"
                )
        if "action_mask" in (self._record.names or ()) and not records["action_mask"].any(1).all():
            raise MalformedError("an action mask allows nothing")
        self._count_steps(unpacked.steps, delivery.steps)
        if any(len(record) > MOST_RECORD_BYTES for record in delivery.episodes):
            raise MalformedError("an episode's record is too long")
        episodes = [decode_record(record, Episode) for record in delivery.episodes]
        # An agent may end its stream while the environment's episode continues.
        ends = np.count_nonzero(unpacked.flags & ENDED)
        fits = len(episodes) == ends or (self._agents > 1 and len(episodes) < ends)
        is_counted = all(e.length <= e.actor_steps <= self.steps for e in episodes)
        is_possible = all(_is_possible(e, self._agents) for e in episodes)
        if not is_possible or not (self._may_drop or (fits and is_counted)):
            raise MalformedError("its episode records do not match its rows")
        return unpacked

    def _count_steps(self, transitions: int, claimed: int) -> None:
        """Takes the actor's own count, within what its rows and its unfinished actions allow."""
        self._transitions += transitions
        most = self._transitions * self._repeat + len(self._is_open) * (self._repeat - 1)
        self.steps = min(max(claimed, self.steps + transitions), most)


def checked_report(report: ActorReport) -> ActorReport:
    counts = report.overridden_steps, report.waiting_steps, report.dropped_steps
    if not all(0 <= number < 2**53 for number in (*counts, *astuple(report.times or StepTimes()))):
        raise MalformedError("its report has an impossible number")
    return report


def _columns(env: EnvSpec, replay: ReplaySpec) -> Iterator[tuple[tuple[str, ...], Space]]:
    """Yields each column with the bounds that a local actor's rows would satisfy."""
    for path, leaf in env.observation.leaves(("observation",)):
        yield path, leaf if leaf.is_categorical else Space(leaf.shape, leaf.dtype)
    yield ("action",), env.policy_action
    yield ("reward",), Space((), "float64", "Box", (-LARGEST_REWARD,), (LARGEST_REWARD,))
    if env.has_action_masks:
        yield ("action_mask",), Space((env.action_coding.options,), "bool")
    if env.takes_turns:
        yield (SEAT,), Space((), "bool")
    for name, spec in replay.extras.items():
        yield (name,), Space(spec.shape, spec.dtype)


def _is_within(values: Array, space: Space) -> bool:
    if values.dtype == bool:
        return bool(values.view(np.uint8).max(initial=0) <= 1)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return False
    if space.low == (-math.inf,):
        return True
    flat = values.reshape(len(values), -1)
    return bool(((flat >= space.low) & (flat <= space.high)).all())


def _is_possible(episode: Episode, agents: int) -> bool:
    return (
        episode.length >= 1
        and abs(episode.episode_return) <= 2 * LARGEST_REWARD * agents * episode.length
        and len(episode.info) <= _MOST_INFO_NUMBERS
        and all(len(name) <= LONGEST_INFO_NAME for name in episode.info)
        and all(map(math.isfinite, episode.info.values()))
    )
