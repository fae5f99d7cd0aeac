"""A learner that samples a recorded ring, updates and publishes, with no actors or sockets.

It needs only torch, numpy and numba, so it runs on a bare GPU machine.
"""

import os

import numpy as np
import torch

from ringrl.accel.apply import accelerate
from ringrl.bench.rings import RecordedRing, Recording
from ringrl.core.algorithm import Algorithm, Update
from ringrl.core.batch import Batch
from ringrl.core.networks import weights_of
from ringrl.core.specs import EnvSpec, ReplaySpec, specs_of
from ringrl.learner.feed import make_feed
from ringrl.learner.gpu.streams import Streams
from ringrl.learner.publisher import make_publisher
from ringrl.shm.codec import FIRST, TERMINATED
from ringrl.shm.layout import record_dtype
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes

_ROWS, _EPISODE_ROWS = 1000, 100
_SPRITES, _SPRITE_SIZE = 4, 4


def synthetic_recording(env: EnvSpec, replay: ReplaySpec) -> Recording:
    """Makes random vectors, or frames in which a few squares move over a still background."""
    rng = np.random.default_rng(0)
    records = np.zeros(_ROWS, record_dtype(env, replay))
    frames, actions = records["observation"], records["action"]
    if env.observation.has_image:
        frames[:] = rng.integers(200, size=frames.shape[1:])
        walks = rng.integers(-2, 3, (_ROWS, _SPRITES, 2)).cumsum(0) % (
            frames.shape[1] - _SPRITE_SIZE
        )
        for frame, places in zip(frames, walks, strict=True):
            for y, x in places:
                frame[y : y + _SPRITE_SIZE, x : x + _SPRITE_SIZE] = 255
    else:
        frames[:] = rng.normal(size=frames.shape)
    low, high = (-1, 1) if env.is_continuous else (0, env.action_count)
    actions[:], records["reward"] = rng.uniform(low, high, actions.shape), rng.normal(size=_ROWS)
    flags = np.zeros(_ROWS, np.int64)
    flags[::_EPISODE_ROWS], flags[_EPISODE_ROWS - 1 :: _EPISODE_ROWS] = FIRST, TERMINATED
    return Recording(env, records, flags)


class BareLearner:
    def __init__(
        self,
        algorithm: Algorithm,
        env: EnvSpec,
        streams: Streams | None,
        *,
        batch_size: int = 32,
        dtype: torch.dtype = torch.float32,
        capacity: int = 2_000,
    ) -> None:
        replay, rng = algorithm.replay_spec(env), np.random.default_rng(0)
        self.ring = RecordedRing(synthetic_recording(env, replay), replay, capacity)
        self.feed = make_feed(self.ring.ledger, env, replay, batch_size, rng, streams)
        torch.manual_seed(0)
        device = streams.device if streams else torch.device("cpu")
        self.trainer = algorithm.make_trainer(env, device, dtype)
        self.captured = accelerate(self.trainer)
        specs = specs_of(weights_of(self.trainer.acting_network))
        self._fd = reserve("ringrl-bench", weights_memory_bytes(specs))
        writer, self.reader = WeightsWriter(self._fd, specs), WeightsReader(self._fd, specs)
        self.publisher = make_publisher(writer, self.trainer.acting_network, streams)
        self._publish_every = algorithm.publish_every
        self._updates = self._published_at = 0

    def update(self) -> tuple[Batch, Update]:
        batch = self.feed.next_batch()
        update = self.trainer.update(batch)
        if update.priorities is not None:
            self.feed.take_priorities(update.priorities)
        self._updates += 1
        is_due = self._updates >= self._published_at + self._publish_every
        if is_due and self.publisher.publish_soon(update.metrics["loss"], 0, self._updates):
            self._published_at = self._updates
        return batch, update

    def close(self) -> None:
        self.publisher.close()
        self.feed.close()
        self.ring.close()
        os.close(self._fd)
