"""The CUDA tests and the CUDA benchmark. They need torch, numpy and numba, and no installing:

    python3 -m tools.gpu

`--rehearse` runs the same checks on the CPU, over simulated streams, as CI does with `--no-peers`.
"""

import argparse
import contextlib
import importlib.util
import subprocess
import sys
import unittest
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from ringrl.accel.capture import EAGER_CALLS
from ringrl.agents.dqn import DQN
from ringrl.agents.muzero.agent import MuZero
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.qrdqn import QRDQN
from ringrl.agents.rainbow import Rainbow
from ringrl.agents.sac import SAC
from ringrl.bench.rings import RecordedRing
from ringrl.core.networks import weights_of
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec
from ringrl.learner.feed import STAGING_BUFFERS, make_feed
from ringrl.learner.gpu.streams import CudaStreams
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from tools.gpu.bare_learner import BareLearner, made_up_play
from tools.gpu.benchmark import GpuBench

from late_streams import HAS_COMPILER, LateStreams

FRAMES = EnvSpec(observation=Space((84, 84), "uint8"), action=Space.discrete(6), frame_stack=4)
VECTORS = EnvSpec(observation=Space((8,), "float32"), action=Space.discrete(4))
TORQUES = replace(VECTORS, action=Space((2,), "float32", "Box", (-1,), (1,)))
# A large epsilon, or Adam would turn a rounding error in a tiny gradient into a whole step.
SMALL = {"hidden": (32,), "channels": 8, "adam_eps": 1e-3, "prioritized": False, "lr": 3e-4}
is_rehearsal = False


def make_streams(lanes=1):
    return LateStreams(True, lanes) if is_rehearsal else CudaStreams(torch.device("cuda"))


def learner(algorithm, env, streams, **options):
    return contextlib.closing(BareLearner(algorithm, env, streams, **options))


@contextlib.contextmanager
def refusing_to_wait():
    """Makes any operation that stalls the stream an error."""
    if not is_rehearsal:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if not is_rehearsal:
            torch.cuda.set_sync_debug_mode("default")


def without_noise(algorithm, trainer):
    """A GPU draws other random numbers than a CPU does."""
    if isinstance(algorithm, SAC):
        policy = trainer.acting_network
        policy.draw_noise = lambda mean: torch.full_like(mean, 0.3)


def restless_play(words, replay):
    """Episodes of any length, in which anything from no word of a frame to all of them change."""
    env = EnvSpec(observation=Space((words,), "int64"), action=Space.discrete(2), frame_stack=4)
    rng, play = np.random.default_rng(words), made_up_play(env, replay)
    frames = play.records["observation"]
    shares = rng.choice([0, 0.002, 0.02, 0.3, 0.6, 1], len(frames), p=[0.2] * 4 + [0.16, 0.04])
    for row, share in enumerate(shares):
        fresh = rng.integers(-(2**63), 2**63, words)
        frames[row] = np.where(rng.random(words) < share, fresh, frames[row - 1])
    for end in rng.choice(np.arange(2, 96, 2), 12):
        play.flags[end - 1 : end + 1] = rng.choice([TERMINATED, TRUNCATED]), FIRST
    return play


class OnGpu(unittest.TestCase):
    def setUp(self):
        torch.backends.cudnn.allow_tf32 = False

    def check_equals_eager_cpu(self, algorithm, env, dtype=torch.float32, tolerance=2e-3):
        eager = replace(algorithm, graph="false")
        with (
            learner(eager, env, None) as plain,
            learner(algorithm, env, make_streams(), dtype=dtype) as quick,
        ):
            for each in (plain, quick):
                without_noise(algorithm, each.trainer)
            first = {k: v.copy() for k, v in weights_of(plain.trainer.acting_network).items()}
            for _ in range(12):
                (batch, expected), (mirror, found) = plain.update(), quick.update()
                self.assertTrue(torch.equal(batch.frames, mirror.frames.cpu()))
                loss = expected.metrics["loss"].item()
                self.assertAlmostEqual(found.metrics["loss"].item(), loss, delta=tolerance * loss)
            self.assertIsNotNone(quick.captured.replay)
            quick.publisher.publish(0, 0, 0)
            published, trained = quick.reader.read_newer(), weights_of(plain.trainer.acting_network)
            error = sum(((published[name] - trained[name]) ** 2).sum() for name in trained)
            change = sum(((first[name] - trained[name]) ** 2).sum() for name in trained)
            self.assertLess((error / change) ** 0.5, 10 * tolerance)

    def test_dqn(self):
        self.check_equals_eager_cpu(DQN(target_every=5, max_grad_norm=0.5, **SMALL), FRAMES)

    def test_dqn_in_bf16(self):
        # Rounding can change an argmax or a cut, and with it a whole target.
        dqn = DQN(double=False, cut_returns=False, **SMALL)
        self.check_equals_eager_cpu(dqn, FRAMES, torch.bfloat16, 0.04)

    def test_dqn_with_its_default_network_for_images(self):
        def in_turn(low, high, shape, **options):  # a GPU draws other random numbers
            return (torch.arange(shape[0], **options) % (high - low) + low).view(shape)

        dqn = replace(DQN.defaults_for(FRAMES), target_every=5, shift=4, **SMALL)
        with mock.patch("torch.randint", in_turn):
            self.check_equals_eager_cpu(dqn, FRAMES)

    def test_recurrent_agents(self):
        short = {"sequence_length": 4, "burn_in": 2, **SMALL}
        self.check_equals_eager_cpu(DQN(recurrent="lstm", target_every=5, **short), VECTORS)
        self.check_equals_eager_cpu(SAC(recurrent="gru", batch_norm=False, **short), TORQUES)

    def test_qrdqn(self):
        self.check_equals_eager_cpu(QRDQN(target_every=5, **SMALL), VECTORS)

    def test_rainbow(self):
        self.check_equals_eager_cpu(Rainbow(noisy=False, target_every=5, **SMALL), VECTORS)

    def test_sac(self):
        self.check_equals_eager_cpu(SAC(**SMALL), TORQUES)

    def test_muzero(self):
        def first_action(_, shape, **options):  # for the steps imagined past an episode's end
            return torch.zeros(shape, dtype=torch.int64, **options)

        with mock.patch("torch.randint", first_action):
            muzero = MuZero(target_every=5, reanalyse=0.1, simulations=4, **SMALL)
            self.check_equals_eager_cpu(muzero, VECTORS)

    @mock.patch("ringrl.learner.gpu.gpu_decoder.LEAST_BATCH_BYTES", 0)
    def test_the_gpu_decodes_what_the_cpu_does(self):
        if is_rehearsal and not HAS_COMPILER:
            self.skipTest("needs a C++ compiler")
        if not is_rehearsal and not importlib.util.find_spec("cuda"):
            self.skipTest("needs cuda-bindings")
        replay, size = DQN(n_step=3).replay_spec(FRAMES), 45 if is_rehearsal else 1001
        for words in (1, 257, 1300):
            with contextlib.ExitStack() as stack:
                ring = RecordedRing(restless_play(words, replay), replay, 2000)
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

    def test_each_replay_draws_new_noise(self):
        for algorithm, env in [(Rainbow(lr=1e-30), VECTORS), (SAC(lr=1e-30), TORQUES)]:
            with learner(algorithm, env, make_streams()) as quick:
                batch, _ = quick.update()
                losses = [quick.trainer.update(batch).metrics["loss"].item() for _ in range(8)]
                self.assertEqual(len(set(losses[EAGER_CALLS + 1 :])), 7 - EAGER_CALLS)

    def test_priorities_and_weights_come_back_without_a_stall(self):
        algorithm = DQN(target_every=7, publish_every=4, **SMALL | {"prioritized": True})
        with learner(algorithm, FRAMES, make_streams()) as quick:
            for _ in range(EAGER_CALLS + 1):
                quick.update()
            with refusing_to_wait():
                for _ in range(30):
                    quick.update()
            quick.feed.settle()
            quick.publisher.close()
            self.assertGreater(len(set(quick.ring.ledger.tree.leaves.tolist())), 300)
            self.assertIsNotNone(quick.reader.read_newer())

    def test_acting_makes_no_cuda_context(self):
        command = [sys.executable, "-m", "tools.gpu", "--act"]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)


def act_without_cuda():
    def refuse():
        raise AssertionError("acting has started CUDA")

    torch.cuda._lazy_init = refuse
    for algorithm, env in [(DQN(), FRAMES), (Rainbow(), VECTORS), (SAC(), TORQUES)]:
        algorithm.make_policy(env, 0).act(example_inputs(env, 8))
    assert not torch.cuda.is_initialized()


def main():
    global is_rehearsal
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="nor whole runs")
    parser.add_argument("--act", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.act:
        return act_without_cuda()
    is_rehearsal = arguments.rehearse
    if not is_rehearsal and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. --rehearse needs none.")
    torch.set_num_threads(1)
    if is_rehearsal and not arguments.peers:  # a GPU has no use for the CPU's compiler
        mock.patch("ringrl.accel.capture.Captured._compile", lambda _, call, __: call).start()
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(OnGpu)
    passed = unittest.TextTestRunner(verbosity=2).run(tests).wasSuccessful()
    bench = GpuBench(make_streams, is_rehearsal)
    is_quick = bench.measure_learners(with_compile=arguments.peers)
    if arguments.peers:
        bench.measure_runs()
    return 0 if passed and (is_quick or is_rehearsal) else 1


if __name__ == "__main__":
    sys.exit(main())
