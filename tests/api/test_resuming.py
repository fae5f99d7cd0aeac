"""Tests that resuming loses nothing, and that evaluating or saving does not change a serial run."""

import json
import os
import random
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ringrl
from ringrl.protocol.adjustments import Adjustments, Call
from ringrl.storage.calls_file import read_calls, write_calls
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.csv_table import TableWriter, read_rows
from ringrl.storage.damage import set_aside
from ringrl.storage.metrics_file import append_line
from ringrl.storage.policy_file import read_policy

from runs import files_in
from tunable import Telling, Tunable


def train(**flags):
    fixed = {"env": Telling, "algo": Tunable, "actors": 1, "envs_per_actor": 2, "run_dir": "run"}
    return ringrl.train(**fixed | flags)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats()
NUMPY = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
PLAIN = st.recursive(
    KEYS | NUMPY | st.sampled_from([np.float32(0.1), np.str_("a"), Path("a/b"), range(3), {1}]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@given(PLAIN)
def test_plain_arguments_come_back_from_the_file_as_they_were(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "calls.json"
    calls = [Call.of(2, 'se"t', (value,), {"key": value}), Call.of(3, "code", (print,), {})]
    write_calls(path, Adjustments(4, {}, calls, 1))
    back, unstored = read_calls(path)
    assert (back, unstored) == (Adjustments(4, {}, calls[:1], 1), ["code"])
    assert repr(back.calls[0].values()) == repr(((value,), {"key": value}))
    assert calls[1].values() == ((print,), {})


def test_calls_settings_and_the_best_score_outlive_a_kill_of_the_supervisor(nothing_left):
    def change_and_kill(event):
        if event.kind == "evaluation" and not Path("changed").exists():
            Path("changed").touch()
            event.run.set(dial=7)
            event.run.call("add_levels", np.int64(2), times=3)
        elif event.kind == "episode" and event.values["level"]:
            processes = ringrl.open_run("run").summary["processes"]
            os.kill(processes[0]["pid"], signal.SIGKILL)
            raise KeyError

    with pytest.raises(KeyError):
        train(time="2m", eval_every=200, eval_episodes=2, callback=change_and_kill)
    best = read_policy(Path("run/best_policy.safetensors"))

    def go_on(event):
        if event.kind == "episode" and event.values["level"] == 6 and not levels:
            event.run.call("add_levels", 10)
        if event.kind == "episode":
            levels.append(event.values["level"])
        return 16 not in levels

    levels = []
    summary = train(resume=True, eval_every=0, callback=go_on).summary
    assert (levels[0], summary["episode_info"]["tuned"]) == (6, 7)
    assert (summary["best_eval_return"], summary["best_eval_steps"]) == (best[3], best.env_steps)
    assert len(read_calls(Path("run/calls.json"))[0].calls) == 2


def test_what_a_resume_cannot_restore_is_refused_or_kept(nothing_left):
    class Level(int):
        """A value that only pickle could restore."""

    def call(event):
        if event.kind == "episode":
            event.run.call("add_levels", Level(0))

    run = train(steps=200, serial=True, eval_every=100, eval_episodes=1, callback=call)
    before = files_in(run.dir)
    with pytest.raises(ringrl.RefusedError, match="called 'add_levels' with code or objects"):
        train(resume=True, steps=300)
    assert files_in(run.dir) == before

    names = ["policy.safetensors", "best_policy.safetensors", "summary.json"]
    for name in names:
        (run.dir / name).write_text(f"what was left of {name}")
    episodes = (run.dir / "episodes.csv").read_bytes()
    for model in CheckpointFolder(run.dir).models():
        model.unlink()
    (run.dir / "checkpoints/.gitignore").write_text("mine")
    train(resume=True, steps=50, callback=call)
    kept = files_in(run.dir).values()
    for content in [*(f"what was left of {name}".encode() for name in names), episodes, b"mine"]:
        assert content in kept


def test_a_backup_never_replaces_an_earlier_backup(tmp_path):
    for content in "abc":
        (tmp_path / "policy.bin").write_text(content)
        set_aside(tmp_path / "policy.bin")
    assert sorted(files_in(tmp_path).values()) == [b"a", b"b", b"c"]


EDITS = {
    "a column of notes": lambda lines: [f"{lines[0]},note", *(f"{x},ok" for x in lines[1:])],
    "one note": lambda lines: [f"{lines[0]},note", f'{lines[1]},"good, mostly"', *lines[2:]],
    "a first column": lambda lines: [f"note,{lines[0]}", *(f"ok,{x}" for x in lines[1:])],
    "a comment": lambda lines: [*lines[:2], "# warm-up ends here", *lines[2:]],
    "quoted cells": lambda lines: [*('"' + x.replace(",", '","') + '"' for x in lines), "#"],
}


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_table_keeps_its_rows_and_a_copy_has_the_notes(tmp_path, edit, is_live):
    table = TableWriter(path := tmp_path / "episodes.csv", (said := []).append)
    table.extend(0.5, [(step, {"return": 1.5, "length": 2}) for step in (1, 2, 3)])
    table.flush()
    path.write_text(edited := "\n".join(EDITS[edit](path.read_text().splitlines())) + "\n")
    if not is_live:
        (table := TableWriter(path, said.append)).resume()
    table.add(4, 0.6, {"return": 1.5, "length": 2, "won": 1})
    table.flush()
    assert [row["env_steps"] for row in read_rows(path, pytest.fail)] == [1, 2, 3, 4]
    (copy,) = tmp_path.glob("*.old")
    assert (copy.read_text(), copy.name in said[-1]) == (edited, True)


def test_metrics_that_cannot_be_read_are_neither_cut_off_nor_thinned_away(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("my notes, with no newline")
    for second in range(100):
        append_line(path, json.dumps({"elapsed_s": second, "env_steps": 0}), most_bytes=1000)
    (copy,) = tmp_path.glob("*.old")
    assert copy.read_text().startswith("my notes, with no newline\n")


class GlobalNoise(gymnasium.Env):
    """Draws from every global generator, as careless simulators do."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([random.random(), np.random.random(), torch.rand(()).item()]), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), random.random() < 0.1, False, {}


def test_neither_evaluating_nor_saving_changes_what_a_serial_run_learns(nothing_left):
    def learnt(name, **flags):
        flags |= {"env": GlobalNoise, "serial": True, "threads": 1, "accelerate": False}
        flags |= {"set": {"hidden": 8, "random_steps": 0}, "learning_starts": 20, "batch_size": 8}
        run = ringrl.train(**flags, steps=300, samples_per_insert=4, run_dir=name)
        policy = read_policy(run.dir / "policy.safetensors")
        return policy.weights, policy.updates, run.summary["seeds_used"]

    watched = learnt("watched", eval_every=30, eval_episodes=1, checkpoint_every=0.05)
    np.testing.assert_equal(watched, learnt("plain"))
