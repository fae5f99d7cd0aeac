"""From the ring to a trainer's batch, and its priorities back.

The batch is the same object, over the same memory, every time. So an update can be recorded.
"""

import numpy as np
import torch
from torch import Tensor

from ringrl.batch import Batch
from ringrl.learner.ledger import Ledger
from ringrl.learner.sampler import Sample, Sampler
from ringrl.learner.staging import Staging
from ringrl.learner.streams import Event, Streams
from ringrl.specs import EnvSpec, ReplaySpec


def make_feed(
    ledger: Ledger,
    env: EnvSpec,
    replay: ReplaySpec,
    batch_size: int,
    rng: np.random.Generator,
    streams: Streams | None,
) -> "DirectFeed | OverlappedFeed":
    if streams is None:
        return DirectFeed(Sampler(ledger, Sample(env, replay, batch_size), rng))

    def pinned(size: int) -> np.ndarray:
        return streams.pinned((size,), torch.uint8).numpy()

    samples = (Sample(env, replay, batch_size, pinned) for _ in range(2))
    return OverlappedFeed([Sampler(ledger, sample, rng) for sample in samples], streams)


class DirectFeed:
    """On a CPU, windows are decoded straight into the batch."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._staging = Staging(sampler.sample, torch.device("cpu"))

    def next_batch(self) -> Batch:
        self._sampler.draw()
        self._staging.upload()
        return self._staging.batch

    def take_priorities(self, priorities: Tensor) -> None:
        if priorities.dtype != torch.float32:
            priorities = priorities.float()
        self._sampler.update_priorities(priorities.numpy(force=True))

    def settle(self) -> None:
        """Nothing is ever under way."""


class _Tray:
    """What one batch needs on its way to the GPU and back."""

    def __init__(self, sampler: Sampler, streams: Streams) -> None:
        self.sampler = sampler
        self.pinned = torch.from_numpy(sampler.sample.memory)
        self.landing = torch.empty_like(self.pinned, device=streams.device)
        self.priorities = streams.pinned(sampler.sample.slots.shape, torch.float32)
        self.has_priorities = False
        self.done: Event | None = None

    def wait_until_free(self) -> None:
        if self.done is not None:
            self.done.synchronize()
        if self.has_priorities:
            self.has_priorities = False
            self.sampler.update_priorities(self.priorities.numpy())


class OverlappedFeed:
    """Two trays take turns, so one batch is drawn and copied while the GPU learns from the other.

    Invariants:
    1. A tray is filled again only once the main stream has finished with it. That is the only
       wait, and the GPU still has the other tray's update to work on.
    2. The batch is written on the main stream, and so between updates.
    3. Priorities reach the ring one batch late, for the slots that they were worked out for.
    """

    def __init__(self, samplers: list[Sampler], streams: Streams) -> None:
        self._streams = streams
        self._trays = [_Tray(sampler, streams) for sampler in samplers]
        self._staging = Staging(samplers[0].sample, streams.device, mirrored=True)

    def next_batch(self) -> Batch:
        streams = self._streams
        self._trays.reverse()
        tray = self._trays[-1]
        tray.wait_until_free()
        tray.sampler.draw()
        streams.follow(streams.copy_aside([(tray.landing, tray.pinned)], after=None))
        self._staging.upload(tray.landing, streams.copy)
        tray.done = streams.mark()
        return self._staging.batch

    def take_priorities(self, priorities: Tensor) -> None:
        tray = self._trays[-1]
        tray.sampler.require_one_each(priorities.shape)
        self._streams.copy(tray.priorities, priorities.detach())
        tray.done, tray.has_priorities = self._streams.mark(), True

    def settle(self) -> None:
        """Waits until every priority that was given is in the ring."""
        for tray in self._trays:
            tray.wait_until_free()
