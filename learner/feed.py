"""Feeding batches from the ring to a trainer, and the trainer's priorities back to the ring.

Every batch is the same object over the same memory, so that an update can be captured.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ringrl.core.batch import Batch
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.learner.gpu import gpu_decoder
from ringrl.learner.gpu.cuda_driver import DriverError
from ringrl.learner.gpu.gpu_decoder import GpuDecoder, Locator, Spans
from ringrl.learner.gpu.streams import Event, Streams
from ringrl.learner.interventions import Interventions
from ringrl.learner.ledger import Ledger
from ringrl.learner.rollouts import Rollouts
from ringrl.learner.sampler import BulkSampler, MixedSampler, Sample, Sampler
from ringrl.learner.staging import Staging

STAGING_BUFFERS = 3
_MOST_AHEAD_BYTES = 1 << 20


def make_feed(
    ledger: Ledger,
    env: EnvSpec,
    replay: ReplaySpec,
    batch_size: int,
    rng: np.random.Generator,
    streams: Streams | None,
    say: Callable[[str], None] = print,
    most_ahead: int = 1,
    demonstrations: Ledger | None = None,
    rollouts: Rollouts | None = None,
) -> "DirectFeed | OverlappedFeed":
    """Up to `most_ahead` batches are drawn at once, if no priority can change between them."""
    sample, decoder = Sample(env, replay, batch_size), None
    plain: Callable[..., Sampler] = partial(Sampler, rollouts=rollouts)
    if demonstrations:
        plain = partial(MixedSampler, demonstrations=demonstrations)
    if streams is None:
        ahead = min(most_ahead, _MOST_AHEAD_BYTES // sample.memory.nbytes)
        if ahead > 1 and not replay.priority_exponent and not (demonstrations or rollouts):
            return DirectFeed(BulkSampler(ledger, sample, rng, ahead))
        return DirectFeed(plain(ledger, sample, rng))
    if sample.memory.nbytes >= gpu_decoder.LEAST_BATCH_BYTES and not demonstrations:
        try:
            decoder = GpuDecoder(ledger, sample, streams)
        except DriverError as error:
            say(f"The GPU cannot read the ring, so the CPU decodes batches, more slowly. {error}")

    def pinned(size: int) -> Array:
        return streams.pinned((size,), torch.uint8).numpy()

    reader, result = (partial(Locator, rollouts=rollouts), Spans) if decoder else (plain, Sample)
    samplers = [
        reader(ledger, result(env, replay, batch_size, pinned), rng) for _ in range(STAGING_BUFFERS)
    ]
    return OverlappedFeed(sample, samplers, streams, decoder)


class DirectFeed:
    """The feed of a CPU, which decodes windows straight into the batch."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._staging = Staging(sampler.sample, torch.device("cpu"))
        self.host_memory = sampler.sample.memory

    def next_batch(self) -> Batch:
        self._sampler.draw()
        self._staging.upload()
        return self._staging.batch

    def take_priorities(self, priorities: Tensor) -> None:
        if priorities.dtype != torch.float32:
            priorities = priorities.float()
        self._sampler.update_priorities(priorities.numpy(force=True))

    def set_importance_exponent(self, beta: float) -> None:
        self._sampler.importance_exponent = beta

    def mix_in(self, interventions: Interventions) -> None:
        self._sampler.mix_in(interventions)

    def settle(self) -> None:
        """Does nothing, since this feed has no asynchronous work."""

    def finish_reading(self) -> None:
        pass

    def close(self) -> None:
        pass


class _StagingBuffer:
    """The memory that one batch needs on its way to the GPU, and its priorities on theirs back."""

    def __init__(self, sampler: Sampler, batch_bytes: int, streams: Streams) -> None:
        self.sampler = sampler
        self.pinned = torch.from_numpy(sampler.sample.memory)
        self.landing = torch.empty(batch_bytes, dtype=torch.uint8, device=streams.device)
        self.priorities = streams.pinned(sampler.sample.slots.shape, torch.float32)
        self.has_priorities = False
        self.done = streams.record_event()

    def wait_until_free(self) -> None:
        self.done.synchronize()
        if self.has_priorities:
            self.has_priorities = False
            self.sampler.update_priorities(self.priorities.numpy())


class OverlappedFeed:
    """The feed of a GPU. Its buffers take turns, so a batch is drawn and copied while the GPU
    learns from earlier ones.

    Invariants:
    1. A buffer is filled again only once the main stream has finished with it. The GPU then still
       has the other buffers' updates to work on.
    2. The batch is written on the main stream, and so between updates.
    3. Priorities reach the ring when their buffer's turn comes again, at the slots for which they
       were computed.
    4. The GPU may read the ring until `finish_reading` has returned.
    """

    def __init__(
        self, sample: Sample, samplers: list[Sampler], streams: Streams, decoder: GpuDecoder | None
    ) -> None:
        self._streams, self._decoder = streams, decoder
        self._bring_in = decoder.decode if decoder else streams.copy_in
        self._staging = Staging(sample, streams.device, mirrored=True)
        self.host_memory = sample.memory
        self._buffers = deque(
            _StagingBuffer(sampler, sample.memory.nbytes, streams) for sampler in samplers
        )
        self._arrival: Event | None = None

    def next_batch(self) -> Batch:
        self._buffers[-1].done = self._streams.record_event()
        self._buffers.rotate(-1)
        buffer = self._buffers[-1]
        buffer.wait_until_free()
        buffer.sampler.draw()
        self._arrival = self._bring_in(buffer.landing, buffer.pinned)
        self._streams.follow(self._arrival)
        self._staging.upload(buffer.landing, self._streams.copy)
        return self._staging.batch

    def take_priorities(self, priorities: Tensor) -> None:
        buffer = self._buffers[-1]
        buffer.sampler.require_one_each(priorities.shape)
        self._streams.copy(buffer.priorities, priorities.detach())
        buffer.has_priorities = True

    def set_importance_exponent(self, beta: float) -> None:
        for buffer in self._buffers:
            buffer.sampler.importance_exponent = beta

    def mix_in(self, interventions: Interventions) -> None:
        for buffer in self._buffers:
            buffer.sampler.mix_in(interventions)

    def settle(self) -> None:
        """Waits until every priority that the trainer has given is in the ring."""
        self._buffers[-1].done = self._streams.record_event()
        for buffer in self._buffers:
            buffer.wait_until_free()

    def finish_reading(self) -> None:
        """Waits until the GPU has read the ring. Call it before any block is leased again."""
        if self._decoder and self._arrival is not None:
            self._arrival.synchronize()

    def close(self) -> None:
        """Unpins the ring. Call it before the ring is unmapped."""
        if self._decoder:
            self._decoder.close()
