"""What feeds a GPU, on streams that run as late as they may. `tools/gpu` has the real ones."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from ringrl.core.errors import RingrlError
from ringrl.core.networks import weights_of
from ringrl.core.specs import specs_of
from ringrl.learner.counters import Counters
from ringrl.learner.feed import STAGING_BUFFERS, make_feed
from ringrl.learner.flow import FlowControl
from ringrl.learner.gpu import gpu_decoder
from ringrl.learner.gpu.cuda_driver import Driver
from ringrl.learner.publisher import make_publisher
from ringrl.learner.sampler import LEAST_PRIORITY
from ringrl.learner.service import ActorService
from ringrl.protocol.messages import Commit
from ringrl.protocol.sockets import ActorSocket, LearnerSocket
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes

from counting import check_batch, starts_in
from late_streams import HAS_COMPILER, LateStreams
from rigs import Ring, Writer, make_config, read_everything
from runs import TESTS

NEEDS_COMPILER = pytest.mark.skipif(not HAS_COMPILER, reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def _decoding_any_batch_on_the_gpu(monkeypatch):
    monkeypatch.setattr(gpu_decoder, "LEAST_BATCH_BYTES", 0)


def feed_of(ring, batch_size, streams, say=print):
    rng = np.random.default_rng(0)
    return make_feed(ring.ledger, ring.env, ring.replay, batch_size, rng, streams, say)


def priority_of(starts):
    return torch.tensor([float(hash(start) % 50 + 2) for start in starts])


@pytest.mark.parametrize("lanes", [0, 1])
@pytest.mark.parametrize("gives_priorities", [False, True])
def test_each_update_gets_its_own_batch_and_priorities_reach_their_slots(gives_priorities, lanes):
    ring, streams, seen = Ring(priority_exponent=1.0), LateStreams(lanes=lanes), []
    Writer(ring).step(100).commit()
    feed = feed_of(ring, 8, streams)
    priorities = torch.zeros(8)  # one buffer, like a CUDA graph's result

    def update():
        check_batch(batch)
        seen.append(starts_in(batch))
        priorities.copy_(priority_of(seen[-1]))

    for given in range(1, 21):
        batch = feed.next_batch()
        streams.launch(update)
        if gives_priorities:
            feed.take_priorities(priorities)
        assert given - len(seen) == min(given, STAGING_BUFFERS)  # no wait, and no long lead
    feed.settle()
    streams.record_event().synchronize()
    assert len(set(map(tuple, seen))) == 20

    everything, slots = read_everything(ring.ledger, ring.env, ring.replay)
    starts, sampled = starts_in(everything), {start for each in seen for start in each}
    is_changed = [gives_priorities and start in sampled for start in starts]
    expected = np.where(is_changed, priority_of(starts) + LEAST_PRIORITY, 1)
    np.testing.assert_allclose(ring.ledger.tree.leaves[slots], expected, rtol=1e-6)


@pytest.mark.parametrize("lanes", [0, pytest.param(32, marks=NEEDS_COMPILER)])
def test_the_overlapped_feed_draws_what_the_direct_one_does(lanes, monkeypatch):
    monkeypatch.setattr(gpu_decoder, "_WARPS", 2)
    monkeypatch.setattr(gpu_decoder, "_MOST_BLOCKS", 2)
    ring, said = Ring(), []
    Writer(ring).step(100).commit()
    direct = feed_of(ring, 7, None)
    overlapped = feed_of(ring, 7, LateStreams(catching_up=True, lanes=lanes), said.append)
    assert ["the CPU decodes" in text for text in said] == ([] if lanes else [True])
    for _ in range(5):
        torch.testing.assert_close(vars(overlapped.next_batch()), vars(direct.next_batch()))
    with pytest.raises(ValueError, match="shape"):
        overlapped.take_priorities(torch.zeros(1))


@NEEDS_COMPILER
def test_no_block_is_leased_while_the_gpu_reads_the_ring():
    ring, streams, config = Ring(), LateStreams(), make_config(samples_per_insert=float("inf"))
    Writer(ring).step(100).commit()
    feed, ledger, endpoint = feed_of(ring, 8, streams), ring.ledger, f"inproc://{id(ring)}"
    with closing(LearnerSocket(endpoint)) as learner, closing(ActorSocket(endpoint)) as actor:
        counters, flow = Counters(ledger.counters), FlowControl(config, 0)
        service = ActorService(config, 1, learner, ledger, counters, flow, feed.finish_reading)
        batch = feed.next_batch()
        actor.send(Commit(2, 0, b"", []))
        service.serve()
        assert next(actor.receive()).leases
    os.pwrite(ring.fd, bytes(ledger.blocks.nbytes), ledger.layout.block_offset(0))
    streams.record_event().synchronize()
    check_batch(batch)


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
        streams.record_event().synchronize()
    with pytest.raises(RingrlError, match="weight holds NaN"):
        publisher.publish(0.5, env_steps=20, updates=2)
    assert (reader.read_newer()["weight"] == 1).all()
    assert reader.env_steps == 10
    with pytest.raises(RingrlError, match="loss of update 3 is inf"):
        publisher.publish(torch.tensor(torch.inf), env_steps=30, updates=3)
    publisher.close()


def test_without_the_bindings_the_cpu_decodes_and_the_notice_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    ring, streams, said = Ring(), LateStreams(catching_up=True), []
    streams.driver = lambda: Driver(0)
    Writer(ring).step(100).commit()
    check_batch(feed_of(ring, 7, streams, said.append).next_batch())
    assert "pip install 'cuda-bindings" in said[0]


DRIVING = """
import numpy, torch
from ringrl.learner.gpu.cuda_driver import Driver, DriverError
from ringrl.learner.gpu.gpu_decoder import load_kernel
torch.cuda.get_device_capability = lambda index: (9, 0)
driver, memory = Driver(1), numpy.zeros(8)
load_kernel(driver)(7, 3, -1, 2**40)
assert driver.pin(memory) == memory.ctypes.data + 1
driver.unpin(memory)
try:
    driver.pin(memory[:1])
except DriverError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "packages",
    [
        ("cuda-bindings==12.8.*", "nvidia-cuda-nvrtc-cu12"),
        ("cuda-bindings>=13", "nvidia-cuda-nvrtc"),
    ],
)
@NEEDS_COMPILER
def test_the_real_bindings_compile_the_kernel_and_drive_a_stub_of_libcuda(packages, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path]
    subprocess.run([*pip, *packages], check=True)
    stub = ["-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", TESTS / "support/stub_libcuda.cc"]
    subprocess.run(["c++", *stub], check=True)
    libraries = next(tmp_path.rglob("libnvrtc.so*")).parent
    env = os.environ | {
        "PYTHONPATH": f"{tmp_path}:{TESTS.parent}/src",
        "LD_LIBRARY_PATH": f"{tmp_path}:{libraries}",
        "CUDA_CACHE_DISABLE": "1",  # or NVRTC would ask the driver for its cache
    }
    said = subprocess.check_output([sys.executable, "-c", DRIVING], env=env, text=True)
    assert said.splitlines() == [
        "device 1",
        "module ELF",
        "function decode_windows",
        "launch 3x32x32 on stream 7 with -1 1099511627776",
        "pin 64 bytes with flags 10",
        "unpin",
        "cuMemHostRegister: CUDA_ERROR_NOT_SUPPORTED",
    ]


def on_a_bare_machine(folder, *arguments):
    others = "ale_py cloudpickle gymnasium msgpack pytest safetensors tomli_w zmq"
    for name in others.split():
        (folder / f"{name}.py").write_text("raise ImportError('not on a bare GPU machine')")
    env = os.environ | {"PYTHONPATH": f"{folder}:{TESTS.parent}"}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.extended
def test_the_gpu_command_rehearses_with_only_torch_numpy_and_numba(tmp_path):
    done = on_a_bare_machine(tmp_path, "-m", "tools.gpu", "--rehearse", "--no-peers")
    assert "of its bare graph's rate" in done.stdout


@pytest.mark.slow
def test_the_gpu_command_rehearses_its_whole_runs_too():
    command = [sys.executable, "-m", "tools.gpu", "--rehearse"]
    done = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
