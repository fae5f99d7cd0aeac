"""What feeds a GPU, on streams that run as late as they may. `on_gpu.py` has the real ones."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from ringrl.errors import RingrlError
from ringrl.learner.feed import make_feed
from ringrl.learner.publisher import make_publisher
from ringrl.learner.sampler import LEAST_PRIORITY
from ringrl.networks import weights_of
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes
from ringrl.specs import specs_of

from counting import check_batch, starts_in
from late_streams import LateStreams
from rigs import Ring, Writer, read_everything
from runs import TESTS


def priority_of(starts):
    return torch.tensor([float(hash(start) % 50 + 2) for start in starts])


@pytest.mark.parametrize("gives_priorities", [False, True])
def test_each_update_gets_its_own_batch_and_its_priorities_reach_their_slots(gives_priorities):
    ring, streams, seen = Ring(priority_exponent=1.0), LateStreams(), []
    Writer(ring).step(100).commit()
    feed = make_feed(ring.ledger, ring.env, ring.replay, 8, np.random.default_rng(0), streams)
    priorities = torch.zeros(8)  # one buffer, as a graph's result is

    def update():
        check_batch(batch)
        seen.append(starts_in(batch))
        priorities.copy_(priority_of(seen[-1]))

    for given in range(1, 21):
        batch = feed.next_batch()
        streams.launch(update)
        if gives_priorities:
            feed.take_priorities(priorities)
        assert 1 + (given > 1) <= given - len(seen) <= 3  # it neither waits nor runs far ahead
    feed.settle()
    streams.mark().synchronize()
    assert len(set(map(tuple, seen))) == 20

    everything, slots = read_everything(ring.ledger, ring.env, ring.replay)
    starts, sampled = starts_in(everything), {start for each in seen for start in each}
    is_changed = [gives_priorities and start in sampled for start in starts]
    expected = np.where(is_changed, priority_of(starts) + LEAST_PRIORITY, 1)
    np.testing.assert_allclose(ring.ledger.tree.leaves[slots], expected, rtol=1e-6)


def test_the_overlapped_feed_draws_what_the_direct_one_does():
    ring = Ring()
    Writer(ring).step(100).commit()
    direct, overlapped = (
        make_feed(ring.ledger, ring.env, ring.replay, 7, np.random.default_rng(0), streams)
        for streams in (None, LateStreams(catching_up=True))
    )
    for _ in range(5):
        torch.testing.assert_close(vars(overlapped.next_batch()), vars(direct.next_batch()))
    with pytest.raises(ValueError, match="shape"):
        overlapped.take_priorities(torch.zeros(1))


def test_published_weights_are_those_of_their_moment_and_never_diverged():
    network, streams = torch.nn.Linear(3, 2).requires_grad_(False), LateStreams()
    specs = specs_of(weights_of(network))
    fd = reserve("test-weights", weights_memory_bytes(specs))
    publisher, reader = (
        make_publisher(WeightsWriter(fd, specs), network, streams),
        WeightsReader(fd, specs),
    )
    os.close(fd)
    with streams.main.lock:  # the GPU is busy
        streams.launch(lambda: network.weight.fill_(1))
        assert publisher.publish_soon(torch.tensor(0.5), env_steps=10, updates=1)
        streams.launch(lambda: network.weight.fill_(torch.nan))
        assert not publisher.publish_soon(0.5, env_steps=20, updates=2)
        streams.mark().synchronize()
    with pytest.raises(RingrlError, match="weight holds NaN"):
        publisher.publish(0.5, env_steps=20, updates=2)
    assert (reader.read_newer()["weight"] == 1).all()
    assert reader.env_steps == 10
    with pytest.raises(RingrlError, match="loss of update 3 is inf"):
        publisher.publish(torch.tensor(torch.inf), env_steps=30, updates=3)
    publisher.close()


def test_the_gpu_command_rehearses_with_only_torch_numpy_and_numba(tmp_path):
    others = "ale_py cloudpickle gymnasium msgpack pytest safetensors tomli_w zmq"
    for name in others.split():
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on a bare GPU machine')")
    command = [sys.executable, TESTS / "on_gpu.py", "--rehearse"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "for the bare graph" in done.stdout
