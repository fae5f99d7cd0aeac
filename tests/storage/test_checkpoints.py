"""Checkpoints, `--resume` and `--init-from`. See docs/checkpoints.md."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from ringrl.agents.dqn import DQN
from ringrl.core.errors import RingrlError
from ringrl.core.networks import trained_names
from ringrl.storage.checkpoint_folder import CheckpointFolder, ModelNote
from ringrl.storage.model_file import read_state, split_state, write_model

from counting import check_batch, starts_in
from rigs import COUNTING as COUNTING_SPEC
from rigs import Ring, Writer
from runs import COUNTING, CUT_CHECKER, FAULTY, files_in, needs_command

COUNT = f"train {COUNTING} {CUT_CHECKER} --replay-capacity 100k --set priority_exponent=0.5"


def through_a_file(state, folder):
    tree, tensors = split_state(state)
    note = ModelNote(env_steps=0, updates=0, episodes=0, recent_returns=[], fixed={}, state=tree)
    checkpoints = CheckpointFolder(folder)
    checkpoints.add_model(checkpoints.next_number(), lambda path: write_model(path, note, tensors))
    return read_state(*next(checkpoints.whole_models(pytest.fail)))


def test_an_optimizer_tied_weights_and_plain_values_come_back(tmp_path):
    network = torch.nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.ones(1, 3, 2, 2)).sum().backward()
    optimizer.step()
    tensors = {
        "a.b": network.bias.data,
        "a": {"b": network.bias.data},
        "h": torch.ones(2).bfloat16(),
    }
    state = {"optimizer": optimizer.state_dict(), "tensors": tensors | {"array": np.arange(3)}}
    plain = {"rng": np.random.default_rng(1).bit_generator.state, 3: (None, "é", [1.5, True])}
    assert through_a_file(plain, tmp_path) == plain
    back = through_a_file(state, tmp_path)
    assert back["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    torch.testing.assert_close(back["optimizer"]["state"], state["optimizer"]["state"])
    torch.testing.assert_close(back["tensors"], state["tensors"])


@pytest.mark.parametrize(
    ("value", "words"), [(object(), "is a object"), (torch.tensor([0, torch.nan]), "holds NaN")]
)
def test_what_cannot_be_saved_is_named(value, words):
    with pytest.raises(RingrlError, match=f"trainer.part.0 {words}"):
        split_state({"trainer": {"part": [value]}})


def test_infinity_is_divergence_only_where_training_put_it():
    network = torch.nn.Linear(1, 1)
    network.register_buffer("mask", torch.tensor([0, -torch.inf]))
    split_state(network.state_dict(), trained_names(network))
    optimizer = {"state": {0: {"exp_avg_sq": torch.tensor(torch.inf)}}}
    with pytest.raises(RingrlError, match=r"optimizer\.state\.0\.exp_avg_sq holds"):
        split_state({"optimizer": optimizer})
    network.bias.data[0] = torch.inf
    with pytest.raises(RingrlError, match="bias holds"):
        split_state(network.state_dict(), trained_names(network))


@pytest.mark.parametrize("kind", ["model", "replay"])
def test_a_kill_in_the_middle_of_a_save_leaves_the_one_before(tmp_path, kind):
    through_a_file({"value": 1}, tmp_path)
    program = (
        "import os, pathlib; from ringrl.storage.checkpoint_folder import CheckpointFolder\n"
        "def write(path): path.write_text('ha'); os.kill(os.getpid(), 9)\n"
        f"CheckpointFolder(pathlib.Path()).add_{kind}(2, write)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -9
    folder = CheckpointFolder(tmp_path)
    assert [read_state(*model) for model in folder.whole_models(pytest.fail)] == [{"value": 1}]
    assert folder.replays() == []


def test_a_restored_trainer_goes_on_bit_for_bit(tmp_path):
    dqn = DQN(hidden=(8,), target_every=4, n_step=4, prioritized=True)
    ring = Ring(history=1)
    Writer(ring).step(50).commit()
    batch = ring.everything()
    one, other = (
        dqn.make_trainer(COUNTING_SPEC, torch.device("cpu"), torch.float32) for _ in range(2)
    )
    for _ in range(6):
        one.update(batch)
    other.load_state_dict(through_a_file(one.state_dict(), tmp_path))
    for _ in range(6):
        assert torch.equal(one.update(batch).priorities, other.update(batch).priorities)


def test_a_moved_run_resumes_with_the_same_replay_and_other_actors(ringrl):
    first = ringrl(f"{COUNT} --actors 3 --time 1h --checkpoint-every 0.3 --set update_s=0.004")
    first.wait_for_updates(100)
    first.process.send_signal(signal.SIGINT)
    before, lines = first.exits(130).summary, first.metrics
    starts = set(starts_in(first.saved_replay()))
    assert len(list((first.run_dir / "checkpoints").iterdir())) <= 4
    first.run_dir.rename(ringrl.folder / "moved")

    steps = before["env_steps"] + 1000
    flags = "--actors 1 --envs-per-actor 3 --replay-capacity 200k --device cpu --set lookahead=2"
    second = ringrl(f"train --resume --steps {steps} {flags}", run_dir="moved").exits()
    after, batch = second.summary, second.saved_replay()
    check_batch(batch, cuts=True)
    assert starts < set(starts_in(batch))
    assert len(set(starts_in(batch))) == after["env_steps"] >= steps  # so no seed came twice
    assert after["updates"] - before["updates"] == pytest.approx(1000 * 4 / 32, abs=2)
    assert second.policy["updates"] == after["updates"]
    assert after["episodes"] > before["episodes"]
    assert second.metrics[: len(lines)] == lines
    for key in ("elapsed_s", "env_steps", "updates"):
        values = [line[key] for line in second.metrics]
        assert values == sorted(values)


def test_damage_falls_back_to_the_checkpoint_before(ringrl):
    config = ringrl(f"{COUNT} --actors 1 --steps 1000").exits().run_dir / "config.toml"
    # As if it came from a machine on which `--device auto` had found a GPU.
    config.write_text(re.sub('device = ".*"', 'device = "cuda:7"', config.read_text()))
    run = ringrl("train --resume --steps 2000").exits()
    folder = CheckpointFolder(run.run_dir)
    for path in (folder.models()[0], folder.replays()[0]):
        data = bytearray(path.read_bytes())
        data[-20] ^= 1
        path.write_bytes(data)
    (folder.path / ".partial").write_bytes(b"left by a kill in the middle of a save")
    out = ringrl("train --resume --steps 1500").exits().out
    assert out.count("is damaged") == 2
    assert "Resumed at step 1,000 with 1,000 transitions" in out
    assert [note.env_steps for _, note in folder.whole_models(pytest.fail)] == [1504, 1000]
    assert not (folder.path / ".partial").exists()

    for path in folder.models():
        os.truncate(path, 100)
    before = files_in(run.run_dir)
    assert "Every model" in ringrl("train --resume").exits(2).error
    assert files_in(run.run_dir) == before


def test_what_a_checkpoint_cannot_take_is_refused_and_changes_nothing(ringrl):
    run = ringrl("train --steps 1100 --set hidden=16 --no-accelerate").exits()
    before = files_in(run.run_dir)
    for flags, words in {
        "": "Pass --resume",
        "--resume --env Acrobot-v1": "observations float32 [4], but this run has float32 [6]",
        "--resume --set hidden=32": "float32 [16, 4], but this run has float32 [32, 4]",
    }.items():
        assert words in ringrl(f"train {flags}").exits(2).error
    assert files_in(run.run_dir) == before
    assert "no run to resume" in ringrl("train --resume", run_dir="typo").exits(2).error

    new = ringrl("train --init-from run --steps 100 --seed 5 --no-accelerate", run_dir="new")
    np.testing.assert_equal(new.exits().policy, run.policy)
    assert new.summary["replay"]["transitions"] == new.summary["env_steps"] < 200
    shutil.copy(run.run_dir / "policy.safetensors", run.run_dir.parent)
    line = "train --init-from policy.safetensors --steps 100 --no-accelerate"
    np.testing.assert_equal(ringrl(line, run_dir="alone").exits().policy, run.policy)
    assert "--set flags" in ringrl("train --init-from run --set hidden=9", "other").exits(2).error


def test_a_resume_with_shorter_episodes_is_not_solved_by_them(ringrl):
    ringrl(
        "train --env MountainCar-v0 --serial --steps 8 --stop-return=-110 --no-accelerate"
    ).exits()
    run = ringrl("train --resume --max-episode-steps 5 --steps 400").exits()
    assert (run.summary["reached"], run.summary["mean_return"]) == ("steps", -5)
    assert "-110 no longer stops the run" in run.out


@pytest.mark.extended
def test_a_serial_run_keeps_its_return_across_an_interrupt(ringrl):
    before = (
        ringrl(f"train --env {FAULTY}:InterruptedCartPole --serial --time 1h").exits(130).summary
    )
    assert before["mean_return"] > 60  # random play gets 22
    resumed = ringrl(f"train --resume --steps {before['env_steps'] + 5000}").exits()
    assert f"with {before['replay']['transitions']:,} transitions" in resumed.out
    assert resumed.summary["episodes"] >= before["episodes"] + 8
    assert resumed.summary["mean_return"] > 0.8 * before["mean_return"]


@needs_command("unshare", "--mount", "true")
def test_a_full_disk_loses_no_checkpoint_and_does_not_stop_learning(ringrl):
    (ringrl.folder / "disk").mkdir()
    mount = "mount -t tmpfs -o size=16m tmpfs disk && touch mounted && exec sleep 1000"
    holder = ringrl.start(["unshare", "--mount", "sh", "-c", mount])
    holder.wait_until((ringrl.folder / "mounted").exists)
    inside = (
        f"assert not ctypes.CDLL(None).setns(os.open('/proc/{holder.pid}/ns/mnt', 0), 0)\n"
        f"os.chdir({str(ringrl.folder)!r})"
    )
    disk = Path(f"/proc/{holder.pid}/root") / ringrl.folder.relative_to("/") / "disk"

    run = ringrl(
        f"{COUNT} --replay-capacity 2k --time 1h --checkpoint-every 0.3 --set update_s=0.01",
        "disk/run",
        first=inside,
    )
    checkpoints = CheckpointFolder(disk / "run")
    run.wait_until(lambda: len(checkpoints.replays()) == 2)
    with (disk / "filler").open("wb", buffering=0) as filler:
        while "checkpoints/model-" not in run.out:
            with contextlib.suppress(OSError):
                filler.write(bytes(1 << 24))
            time.sleep(0.01)
    run.process.terminate()
    assert re.fullmatch(
        r"Cannot write .*/disk/run/checkpoints/model-.*No space left.*\n", run.exits(1).error
    )
    assert "Traceback" not in run.out
    assert "--resume continues" not in run.out
    assert len(list(checkpoints.whole_models(pytest.fail))) == len(checkpoints.replays()) == 2
    (disk / "filler").unlink()
    resumed = ringrl("train --resume --steps 1", "disk/run", first=inside).exits()
    assert "Resumed at step" in resumed.out
    assert "damaged" not in resumed.out
