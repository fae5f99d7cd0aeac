"""Tests that hold training on a GPU to eager training on a CPU."""

import contextlib
import importlib.util
import subprocess
import sys
import unittest
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

from ringrl.accel.capture import EAGER_CALLS
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.registry import find_algorithm
from ringrl.bench.rings import RecordedRing, Recording
from ringrl.core.networks import weights_of
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.learner.feed import STAGING_BUFFERS, make_feed
from ringrl.learner.gpu.streams import CudaStreams, Streams
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from tools.gpu.bare_learner import BareLearner, synthetic_recording

from late_streams import HAS_COMPILER, LateStreams

FRAMES = EnvSpec(observation=Space((84, 84), "uint8"), action=Space.discrete(6), frame_stack=4)
VECTORS = EnvSpec(observation=Space((8,), "float32"), action=Space.discrete(4))
TORQUES = replace(VECTORS, action=Space((2,), "float32", "Box", (-1,), (1,)))
# With a small epsilon, Adam would turn a rounding error in a tiny gradient into a whole step.
SMALL = {"hidden": (32,), "channels": 8, "adam_eps": 1e-3, "prioritized": False, "lr": 3e-4}
PLAIN_CNN: dict[str, Any] = {"layer_norm": False, "global_pool": False}
PLAIN_CNN |= {"subtract_background": False, "shift": 0}
is_rehearsal = False
"""A rehearsal runs the same tests on a CPU, over simulated streams."""


def make_streams(lanes: int = 1) -> Streams:
    streams: Streams = (
        LateStreams(True, lanes) if is_rehearsal else CudaStreams(torch.device("cuda"))
    )
    return streams


def learner(
    algo: str, settings: dict[str, Any], env: EnvSpec, streams: Streams | None, **options: Any
) -> contextlib.closing[BareLearner]:
    algorithm = find_algorithm(algo, settings, env)
    return contextlib.closing(BareLearner(algorithm, env, streams, **options))


@contextlib.contextmanager
def forbidding_syncs() -> Iterator[None]:
    """Makes any operation that stalls the stream an error."""
    if not is_rehearsal:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if not is_rehearsal:
            torch.cuda.set_sync_debug_mode("default")


def fix_sac_noise(policy: Any) -> None:
    """Makes SAC's noise constant, because a GPU and a CPU draw different random numbers."""
    policy.draw_noise = lambda mean: torch.full_like(mean, 0.3)


def varied_recording(words: int, replay: ReplaySpec) -> Recording:
    """Makes episodes of any length, whose frames change by anything from no word to every word."""
    env = EnvSpec(observation=Space((words,), "int64"), action=Space.discrete(2), frame_stack=4)
    rng, play = np.random.default_rng(words), synthetic_recording(env, replay)
    frames = play.records["observation"]
    changed = rng.choice([0, 0.002, 0.02, 0.3, 0.6, 1], len(frames), p=[0.2] * 4 + [0.16, 0.04])
    for row, fraction in enumerate(changed):
        fresh = rng.integers(-(2**63), 2**63, words)
        frames[row] = np.where(rng.random(words) < fraction, fresh, frames[row - 1])
    for end in rng.choice(np.arange(2, 96, 2), 12):
        play.flags[end - 1 : end + 1] = rng.choice([TERMINATED, TRUNCATED]), FIRST
    return play


class OnGpu(unittest.TestCase):
    def setUp(self) -> None:
        torch.backends.cudnn.allow_tf32 = False

    def check_equals_eager_cpu(
        self,
        algo: str,
        env: EnvSpec,
        dtype: torch.dtype = torch.float32,
        tolerance: float = 2e-3,
        **settings: Any,
    ) -> None:
        settings = SMALL | settings
        with (
            learner(algo, settings | {"graph": "false"}, env, None) as plain,
            learner(algo, settings, env, make_streams(), dtype=dtype) as quick,
        ):
            for each in (plain, quick) if algo == "sac" else ():
                fix_sac_noise(each.trainer.acting_network)
            first = {k: v.copy() for k, v in weights_of(plain.trainer.acting_network).items()}
            for _ in range(12):
                (batch, expected), (mirror, found) = plain.update(), quick.update()
                self.assertTrue(torch.equal(batch.frames, mirror.frames.cpu()))
                loss = float(expected.metrics["loss"])
                self.assertAlmostEqual(float(found.metrics["loss"]), loss, delta=tolerance * loss)
            self.assertIsNotNone(quick.captured[0].replay)
            quick.publisher.publish(0, 0, 0)
            published, trained = quick.reader.read_newer(), weights_of(plain.trainer.acting_network)
            assert published is not None
            error = sum(((published[name] - trained[name]) ** 2).sum() for name in trained)
            change = sum(((first[name] - trained[name]) ** 2).sum() for name in trained)
            self.assertLess((error / change) ** 0.5, 10 * tolerance)

    def test_dqn(self) -> None:
        self.check_equals_eager_cpu("dqn", FRAMES, target_every=5, max_grad_norm=0.5, **PLAIN_CNN)

    def test_dqn_in_bf16(self) -> None:
        # Rounding can change an argmax or a cut, and with it a whole target.
        settings = PLAIN_CNN | {"double": False, "cut_returns": False}
        self.check_equals_eager_cpu("dqn", FRAMES, torch.bfloat16, 0.04, **settings)

    def test_dqn_with_its_default_network_for_images(self) -> None:
        def in_turn(low: int, high: int, shape: tuple[int, ...], **options: Any) -> torch.Tensor:
            return (torch.arange(shape[0], **options) % (high - low) + low).view(shape)

        with mock.patch("torch.randint", in_turn):  # a GPU would draw different shifts
            self.check_equals_eager_cpu("dqn", FRAMES, target_every=5, shift=4)

    def test_recurrent_agents(self) -> None:
        short: dict[str, Any] = {"sequence_length": 4, "burn_in": 2}
        self.check_equals_eager_cpu("dqn", VECTORS, recurrent="lstm", target_every=5, **short)
        self.check_equals_eager_cpu("sac", TORQUES, recurrent="gru", batch_norm=False, **short)

    def test_qrdqn(self) -> None:
        self.check_equals_eager_cpu("qrdqn", VECTORS, target_every=5)

    def test_rainbow(self) -> None:
        self.check_equals_eager_cpu("rainbow", VECTORS, noisy=False, target_every=5)

    def test_sac(self) -> None:
        self.check_equals_eager_cpu("sac", TORQUES)

    def test_sac_with_batch_norm(self) -> None:
        self.check_equals_eager_cpu("sac", TORQUES, batch_norm=True)

    def test_muzero(self) -> None:
        def first_action(_: int, shape: tuple[int, ...], **options: Any) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, **options)

        # MuZero draws random actions for the steps that it unrolls past an episode's end.
        with mock.patch("torch.randint", first_action):
            self.check_equals_eager_cpu(
                "muzero", VECTORS, target_every=5, reanalyse=0.1, simulations=4
            )

    @mock.patch("ringrl.learner.gpu.gpu_decoder.LEAST_BATCH_BYTES", 0)
    def test_the_gpu_decodes_what_the_cpu_does(self) -> None:
        if is_rehearsal and not HAS_COMPILER:
            self.skipTest("needs a C++ compiler")
        if not is_rehearsal and not importlib.util.find_spec("cuda"):
            self.skipTest("needs cuda-bindings")
        replay, size = ReplaySpec(history=4, lookahead=3), 45 if is_rehearsal else 1001
        for words in (1, 257, 1300):
            with contextlib.ExitStack() as stack:
                ring = RecordedRing(varied_recording(words, replay), replay, 2000)
                stack.callback(ring.close)
                options = ring.ledger, ring.env, replay, size
                plain, quick = (
                    make_feed(*options, np.random.default_rng(0), streams, say=self.fail)
                    for streams in (None, make_streams(lanes=4))
                )
                stack.callback(quick.close)
                for _ in range(STAGING_BUFFERS + 1):
                    found, expected = vars(quick.next_batch()), vars(plain.next_batch())
                    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)

    def test_each_replay_draws_new_noise(self) -> None:
        for algo, env in [("rainbow", VECTORS), ("sac", TORQUES)]:
            with learner(algo, {"lr": 1e-30}, env, make_streams()) as quick:
                batch, _ = quick.update()
                losses = [float(quick.trainer.update(batch).metrics["loss"]) for _ in range(8)]
                self.assertEqual(len(set(losses[EAGER_CALLS + 1 :])), 7 - EAGER_CALLS)

    def test_priorities_and_weights_come_back_without_a_stall(self) -> None:
        settings = SMALL | {"target_every": 7, "publish_every": 4, "prioritized": True}
        with learner("dqn", settings, FRAMES, make_streams()) as quick:
            for _ in range(EAGER_CALLS + 1):
                quick.update()
            with forbidding_syncs():
                for _ in range(30):
                    quick.update()
            quick.feed.settle()
            quick.publisher.close()
            self.assertGreater(len(set(quick.ring.ledger.tree.leaves.tolist())), 300)
            self.assertIsNotNone(quick.reader.read_newer())

    def test_acting_makes_no_cuda_context(self) -> None:
        command = [sys.executable, "-m", "tools.gpu", "--act"]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)


def act_without_cuda() -> None:
    def refuse() -> None:
        raise AssertionError("acting has started CUDA")

    torch.cuda._lazy_init = refuse
    for algo, env in [("dqn", FRAMES), ("rainbow", VECTORS), ("sac", TORQUES)]:
        find_algorithm(algo, {}, env).make_policy(env, 0).act(example_inputs(env, 8))
    assert not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
