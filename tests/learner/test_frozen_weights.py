"""Frozen weights are sent and saved once, and nothing is lost if they change after all."""

import os
import re
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import ringrl as api
from ringrl.core.networks import (
    WeightsLoader,
    fingerprint,
    frozen_parameters,
    weights_of,
)
from ringrl.core.specs import specs_of
from ringrl.learner.counters import Label
from ringrl.learner.frozen_weights import FrozenWeights
from ringrl.learner.publisher import make_publisher
from ringrl.learner.snapshots import Snapshots
from ringrl.shm.memory import reserve
from ringrl.shm.snapshot import snapshot_memory_bytes
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.model_file import flat_state, read_state

from late_streams import LateStreams
from runs import TESTS

FROZEN_BYTES = 4 * 512 * 512


def encoder():
    """Its frozen layer is random, so a process has the learner's only if it was sent it."""
    frozen = torch.nn.Linear(512, 512, bias=False).requires_grad_(False)
    return torch.nn.Sequential(torch.nn.Linear(4, 512), frozen, torch.nn.Linear(512, 4))


@pytest.fixture
def memory():
    """Returns a network's specs, and a function that reserves shared memory for its weights."""
    network, fds = encoder(), []
    specs = {
        name: replace(spec, is_frozen=name in frozen_parameters(network))
        for name, spec in specs_of(weights_of(network)).items()
    }

    def new_memory():
        fds.append(reserve("test-weights", weights_memory_bytes(specs)))
        return fds[-1], specs

    yield new_memory
    for fd in fds:
        os.close(fd)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_a_fingerprint_sees_one_value_change_signs_flip_and_values_move(dtype):
    tensor = (torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) * 20).to(dtype)
    nudged = tensor.clone()
    nudged[5, 6] += 1
    prints = [fingerprint(x).tolist() for x in (tensor, nudged, -tensor, tensor.T, tensor.roll(1))]
    assert len(set(map(tuple, prints))) == len(prints)
    assert fingerprint(tensor.T.contiguous().T).tolist() == prints[0]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_frozen_weights_are_published_only_when_they_are_new(memory, on_gpu):
    place, network, actor = memory(), encoder(), encoder()
    reader, loader = WeightsReader(*place), WeightsLoader(actor)

    def new_publisher():
        streams = LateStreams(catching_up=True) if on_gpu else None
        return make_publisher(WeightsWriter(*place), network, streams)

    def is_frozen_sent(publisher):
        network[0].bias.data += 1
        publisher.publish(0.0, 0, 0)
        loader.load(arrays := reader.read_newer())
        np.testing.assert_equal(weights_of(actor), weights_of(network))
        np.testing.assert_equal(WeightsReader(*place).read_newer(), weights_of(network))
        return "1.weight" in arrays

    first = new_publisher()
    assert [is_frozen_sent(first) for _ in range(3)] == [True, False, False]
    for _ in range(3):
        network[1].weight.data[7, 9] += 1e-3
        assert [is_frozen_sent(first) for _ in range(2)] == [True, False]
    restarted = new_publisher()
    assert not is_frozen_sent(restarted)
    first.close(), restarted.close()


def test_a_writer_that_dies_among_the_frozen_weights_leaves_the_newest_version_whole(memory):
    place, weights = memory(), weights_of(encoder())

    class Dying:
        shape = (512, 512)

        def __array__(self, *_, **__):
            writer._spare_frozen_slot().memory[64:5000] = 1
            raise KeyboardInterrupt

    for _ in range(3):
        weights["1.weight"] += 1
        WeightsWriter(*place).publish(weights, 0)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                (writer := WeightsWriter(*place)).publish(weights | {"1.weight": Dying()}, 0)
            np.testing.assert_equal(WeightsReader(*place).read_newer(), weights)


def test_another_machine_takes_no_version_without_its_frozen_weights(memory):
    here, there, weights = memory(), memory(), weights_of(encoder())
    writer, gateway, relay = WeightsWriter(*here), WeightsReader(*here), WeightsWriter(*there)
    for is_changed in (True, False, True, True, False):
        weights["1.weight"] += is_changed
        weights["0.bias"] += 1
        writer.publish(weights, 0)
        gateway.read_newer()
        assert len(gateway.as_bytes()) < FROZEN_BYTES / 20
        assert relay.publish_bytes(gateway.as_bytes()) != is_changed
        assert not is_changed or relay.publish_bytes(gateway.as_bytes() + gateway.frozen_bytes())
        np.testing.assert_equal(WeightsReader(*there).read_newer(), weights)


def test_a_snapshot_leaves_out_each_copy_for_as_long_as_it_is_unchanged(tmp_path):
    weight = torch.randn(300, 300).bfloat16()
    state = {"online": weight, "target": weight.clone(), "transposed": weight.T.contiguous()}
    frozen = FrozenWeights(tmp_path / "checkpoints/frozen.safetensors")
    frozen.of_network = [weight]
    fd = reserve("test-snapshots", snapshot_memory_bytes(1 << 20))
    for changed, saved in {None: 1, "target": 2, "online": 3}.items():
        if changed:
            state[changed].data[0, 1] += 1
        flat = frozen.leave_out(flat_state(state))
        assert len(flat.tensors) == saved
        Snapshots(fd, pytest.fail).take(lambda: flat, Label(0, 0))  # noqa: B023
        found, _ = Snapshots(fd, pytest.fail).read(FrozenWeights(frozen._path).find)
        torch.testing.assert_close(found, state, rtol=0, atol=0)
    os.close(fd)


def test_a_run_keeps_one_copy_through_a_kill_a_remote_actor_and_resumes(ringrl):
    run = ringrl(
        f"train --encoder {__file__}:encoder --actors 0 --listen 127.0.0.1:0 --remote-actors 1 "
        "--learning-starts 50 --time 1h --checkpoint-every 0.5 --eval-every 100 --eval-episodes 1 "
        "--eval-max-steps 5 --no-accelerate --threads 1"
    )
    address = run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]
    ringrl(f"actor --connect {address} --key run/actor.key")
    folder = CheckpointFolder(run.run_dir)
    run.wait_for_updates(30)
    written = (file := folder.path / "frozen.safetensors").stat()
    os.kill(ringrl.pid_of("learner"), signal.SIGKILL)
    run.wait_until(lambda: "Restarting" in run.out)
    run.wait_for_updates(run.metrics[-1]["updates"] + 30)
    run.process.terminate()
    steps = run.exits(143).summary["env_steps"]
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert max(path.stat().st_size for path in folder.models()) < FROZEN_BYTES / 4

    (weight,) = load_file(file).values()

    def check_copies():
        state = read_state(*next(folder.whole_models(pytest.fail)))["trainer"]
        copies = [state[f"{name}_network.encoder.own.1.weight"] for name in ("acting", "target")]
        for name in ("policy", "best_policy"):
            path = run.run_dir / f"{name}.safetensors"
            copies.append(api.load_policy(path, encoder=encoder).network.encoder.own[1].weight)
        for each in copies:
            np.testing.assert_array_equal(each, weight)

    check_copies()
    # With another seed the factory makes other weights, so only the run's own seed can mend this.
    file.write_bytes(file.read_bytes()[:-4] + b"torn")
    resume = f"train --resume --steps {steps + 10} --actors 1"
    assert "lacks frozen weights" in ringrl(f"{resume} --seed 1").exits(1).error
    ringrl(f"{resume} --seed 0").exits()
    assert (folder.path / "damaged-frozen.safetensors").exists()
    check_copies()


@pytest.mark.slow
def test_the_example_learns_on_a_pretrained_resnet(ringrl):
    """It downloads the model."""
    pytest.importorskip("transformers")
    script = str(TESTS.parent / "examples/pretrained_cameras.py")
    run = ringrl.start([sys.executable, script]).exits(patience_s=3600)
    assert float(run.out.split()[-1]) < 0.7
    (model, *_) = CheckpointFolder(next(ringrl.folder.glob("runs/*"))).models()
    assert model.stat().st_size < 15e6
