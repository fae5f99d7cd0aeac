"""A ring with its writers and its ledger in one process, for single-process tests."""

import os
import weakref

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from ringrl import DQN, SAC, MuZero
from ringrl.actors.playing import Player
from ringrl.actors.rows import RowMaker
from ringrl.core.config import RunConfig
from ringrl.core.spaces import Space
from ringrl.core.specs import SEAT, EnvSpec, RingShape
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.sources import EnvSource
from ringrl.learner.ledger import Ledger
from ringrl.learner.sampler import Sample, Sampler
from ringrl.learner.staging import Staging
from ringrl.shm.layout import LEASES_PER_STREAM, RingLayout
from ringrl.shm.memory import reserve
from ringrl.shm.writer import RingWriter

from counting import Checker, Counting, RandomPolicy

COUNTING = GymEnvironments(Counting, 1, None).spec
CPU = torch.device("cpu")
VECTORS = EnvSpec(observation=Space((4,), "float32"), action=Space.discrete(3))
TORQUES = EnvSpec(observation=VECTORS.observation, action=Space((2,), "float32", "Box", (0,), (5,)))
FRAMES = EnvSpec(observation=Space((84, 84), "uint8"), action=Space.discrete(6), frame_stack=4)
SMALL_RING = RingShape(blocks=24, block_bytes=8192, rows_per_block=40)


_NO_EXTRAS = {"mean_head": False, "normalize_observations": False, "curiosity": 0.0}
_BARE = {
    DQN: {"lr": 1e-3, "n_step": 5, "target_every": 100, "advantage_learning": 0.0},
    MuZero: {"lr": 1e-3, "n_step": 5, "target_every": 100, "epsilon": 0.0, "entropy": 0.0}
    | {"search": "puct", "greedy_values": False, "consistency_weight": 2.0, "prioritized": True},
}


def bare(kind, **settings):
    """An agent with no normalisation, mean head or schedule, so a test can turn one part on.

    All its settings have values, which are the same in every environment."""
    if issubclass(kind, SAC):
        return kind(**_NO_EXTRAS | settings).with_preset(TORQUES)
    own = _BARE[DQN if issubclass(kind, DQN) else MuZero]
    plain = _NO_EXTRAS | own | {"normalize_rewards": False, "layer_norm": False}
    return kind(**plain | settings).with_preset(VECTORS)


def read_everything(ledger, env, replay):
    """One batch with the window of every slot that can be drawn, and those slots."""
    slots = np.flatnonzero(ledger.tree.leaves)
    sample = Sample(env, replay, len(slots))
    sample.slots[:] = slots
    Sampler(ledger, sample, np.random.default_rng(0)).read()
    staging = Staging(sample, torch.device("cpu"))
    staging.upload()
    return staging.batch, slots


def random_batch(algorithm, env, count, seed=0, device=CPU):
    """Makes a batch whose images are noise for an odd seed, and mostly black for an even one."""
    rng, replay = np.random.default_rng(seed), algorithm.replay_spec(env)
    sample = Sample(env, replay, count)
    windows = sample.windows
    for name in windows.dtype.names:
        windows[name] = rng.uniform(
            0 if windows[name].dtype.kind in "iu" else -1, 1, windows[name].shape
        )
    if env.observation.has_image:
        shape = windows["observation"].shape
        windows["observation"] = rng.integers(256, size=shape) * (
            rng.random(shape) < 0.01 + seed % 2
        )
    if not env.is_continuous:
        windows["action"] = rng.integers(env.action_count, size=windows.shape)
    if env.has_action_masks:
        windows["action_mask"][..., seed % env.action_count] = False
    if env.takes_turns:
        windows[SEAT] = rng.random(windows.shape) < 0.5
    sample.steps[:] = rng.integers(replay.lookahead, size=count) + 1
    sample.terminated[:] = rng.random(count) < 0.3
    sample.weights[:] = rng.random(count) if replay.priority_exponent else 1
    staging = Staging(sample, device)
    staging.upload()
    return staging.batch


class Ring:
    def __init__(self, shape=SMALL_RING, env=COUNTING, replay=None, **checker):
        self.shape, self.env = shape, env
        self.replay = replay or Checker(**checker).replay_spec(env)
        layout = RingLayout(shape)
        self.fd = reserve("test-ring", layout.total_bytes)
        weakref.finalize(self, os.close, self.fd)
        # Poison, so that a read of anything unwritten shows.
        os.pwrite(self.fd, b"\xa5" * shape.blocks * shape.block_bytes, layout.block_offset(0))
        self.ledger = Ledger(self.fd, shape, self.replay.lookahead)

    def everything(self):
        return read_everything(self.ledger, self.env, self.replay)[0]

    def sampler(self, batch_size, seed=0):
        sample = Sample(self.env, self.replay, batch_size)
        sampler = Sampler(self.ledger, sample, np.random.default_rng(seed))
        staging = Staging(sample, torch.device("cpu"))
        draw = sampler.draw
        sampler.draw = lambda: (draw(), staging.upload())
        return sampler, sample, staging.batch


class Writer:
    """Writes rows as an actor does, but calls the ledger directly."""

    def __init__(self, ring, epoch=1, streams=2, environments=None, policy=None):
        self.ring, self.epoch = ring, epoch
        self.environments = environments or GymEnvironments(Counting, streams, None)
        self.streams = self.environments.count
        self.player = Player(self.environments, policy or RandomPolicy(epoch), ring.replay.history)
        self.writer = RingWriter(ring.fd, ring.shape, ring.env, ring.replay, self.streams)
        self.rows = RowMaker(self.writer, self.environments, ring.replay)
        self.commit()
        seeds = [100 * epoch + i for i in range(self.environments.envs)]
        self.rows.record_reset(self.player.reset_all(seeds))
        self.rows.flush()

    def step(self, times=1, longest_burst=1):
        while times:
            if not self.writer.steps_that_fit():
                self.commit()
            burst = min(times, longest_burst, self.writer.steps_that_fit())
            assert burst
            for _ in range(burst):
                decision, ended = self.player.step(0, evaluation=False)
                self.rows.record_step(decision)
                if ended.any() or self.environments.has_stream_episodes:
                    self.rows.record_reset(self.player.reset(ended))
            self.rows.flush()
            times -= burst
        return self

    def commit(self):
        ledger = self.ring.ledger
        ledger.commit(self.epoch, self.writer.progress())
        self.writer.hold(ledger.lease_up_to(self.epoch, LEASES_PER_STREAM * self.streams))


def make_config(**flags):
    required = {"actors": 1, "max_actors": 1, "envs_per_actor": 2, "threads": 1, "device": "cpu"}
    required |= {"batch_size": 32, "samples_per_insert": 8, "learning_starts": 100}
    required |= {"tune_threads": False}
    return RunConfig(**required | flags)


def make_environments(env, count=1, rendering=False, **flags):
    return EnvSource(make_config(env=env, **flags)).make(count, rendering=rendering)


ONE = np.ones(1, bool)
FLOATS = Box(-9, 9, (2,), np.float32)


class Scripted(gymnasium.Env):
    """Never ends, and returns what it is told to."""

    def __init__(self, space=FLOATS, observe=lambda t: [t, t], reward=0.0, actions=None):
        self.observation_space, self.action_space = (
            space,
            Discrete(4) if actions is None else actions,
        )
        self.observe, self.reward, self.taken = observe, reward, []

    def reset(self, *, seed=None, options=None):
        return self.observe(len(self.taken)), {}

    def step(self, action):
        self.taken.append(action)
        return self.observe(len(self.taken)), self.reward, False, False, {}


def stepped(env, action=0):
    environments = GymEnvironments(lambda: env, 1, None)
    environments.reset(ONE)
    environments.step(np.array([action]))
    return environments
