"""Runs and buffers that earlier releases stored still open, and behave as they did.

Each folder of `stored/` was made by one release. `support/stored_runs.py` says how to add one.
"""

import json
import pickle
import re
import shutil
from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ringrl import load_policy
from ringrl.agents.registry import find_algorithm
from ringrl.core.config import RunConfig
from ringrl.core.networks import weights_of
from ringrl.core.settings import list_settings
from ringrl.core.specs import specs_of
from ringrl.envs.atari import AtariSettings
from ringrl.storage import migrations
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.config_file import read_config
from ringrl.storage.model_file import flat_state, read_state
from ringrl.storage.policy_file import read_policy
from ringrl.supervisor.plan.init_from import with_inherited_network

from runs import TESTS
from stored_buffers import (
    STORED_STEPS,
    fill_buffer,
    fill_sb3_buffer,
    new_buffer,
    new_sb3_buffer,
)
from stored_envs import Goals
from stored_runs import copy_run, policy_outputs, resume_flags, stored_rows

RUNS = sorted(path.parent for path in (TESTS / "stored").glob("*/*/config.toml"))


def each_of(runs):
    return pytest.mark.parametrize("stored", runs, ids=lambda run: f"{run.parent.name}-{run.name}")


def assert_close(outputs, path, tolerance):
    """They were stored on another processor, whose rounding is relative to the outputs' range."""
    expected = np.array(json.loads(path.read_text()))
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance * max(scale, 1))


@each_of(RUNS)
def test_a_stored_policy_gives_the_outputs_that_it_gave(stored):
    actions, values = policy_outputs(stored, stored_rows(stored))
    assert_close(actions, stored / "greedy_actions.json", 1e-6)
    if (stored / "values.json").exists():
        assert_close(values, stored / "values.json", 1e-5)


@each_of(RUNS)
def test_a_stored_run_opens_whole(ringrl, stored):
    run, rows = copy_run(stored, ringrl.folder), stored_rows(stored)
    summary = json.loads((stored / "summary.json").read_text())
    assert ringrl.status()["env_steps"] == summary["env_steps"]
    ringrl("report run").exits()
    if (stored / "export.npz").exists():
        for name, flag in {"replay.npz": "", "recording.npz": "--recording"}.items():
            ringrl(f"export run --out {name} {flag}").exits()
            np.testing.assert_equal(dict(np.load(ringrl.folder / name)), rows)

    # Compiling takes most of a short resume, and does not depend on what was stored.
    flag = "" if stored == TESTS / "stored/v1/dqn-images" else "--no-accelerate"
    resumed = ringrl(f"train {resume_flags(stored)} {flag}").exits()
    assert f"with {len(rows['rewards'])} transitions" in resumed.out
    assert "Warning" not in resumed.out.replace("Warning: No training episode ended", "")
    assert resumed.summary["updates"] > summary["updates"]
    # Training goes on as it did in the release, so the optimizers and the targets were loaded.
    if (stored / "resumed.json").exists():
        actions, values = policy_outputs(run, rows)
        outputs = values if (stored / "values.json").exists() else actions
        # A bias before batch norm has a gradient of pure rounding error, which Adam amplifies.
        settings = read_config(stored / "config.toml")["set"]
        assert_close(outputs, stored / "resumed.json", 5e-3 if settings.get("batch_norm") else 1e-5)


@each_of([TESTS / "stored/v1-817239e" / name for name in ("dqn-lstm", "sac-hindsight")])
def test_a_stored_policy_exports_to_a_file_that_gives_its_actions(stored, tmp_path):
    load_policy(stored, policy="final").export(tmp_path / "policy.pt2")
    exported, rows = torch.export.load(tmp_path / "policy.pt2").module(), stored_rows(stored)
    observations = rows["observations"]
    if observations.dtype.names:
        actions = exported(
            {key: torch.tensor(observations[key]) for key in Goals.observation_space}
        )
    else:
        actions, state = [], torch.zeros(1, 2 * 4 + 3 + 1)  # an LSTM of 4, and 3 actions
        for observation in observations:
            action, state = exported(torch.tensor(observation)[None], state)
            actions.append(action.item())
    assert_close(actions, stored / "greedy_actions.json", 1e-6)


@pytest.mark.parametrize(
    "path", sorted((TESTS / "stored").glob("*/*buffer.pickle")), ids=lambda path: path.name
)
def test_a_pickled_buffer_samples_as_a_new_one_with_the_same_steps_does(path):
    is_sb3 = path.name.startswith("sb3")
    new, fill = (new_sb3_buffer, fill_sb3_buffer) if is_sb3 else (new_buffer, fill_buffer)
    buffers = [pickle.loads(path.read_bytes()), fill(new(), range(STORED_STEPS))]
    for more in (0, 5, 30):
        batches = []
        for buffer in buffers:
            np.random.seed(more)
            batch = fill(buffer, range(STORED_STEPS, STORED_STEPS + more)).sample(200)
            batches.append(batch._asdict() if hasattr(batch, "_asdict") else vars(batch))
        assert batches[0]["observations"]["camera"].any()
        torch.testing.assert_close(*batches, rtol=0, atol=0)


@each_of(RUNS)
def test_no_default_decides_anything_about_a_stored_run(stored):
    """A new flag or setting fails this until `migrations.CHANGES` says what older runs had."""
    flags, policy = read_config(stored / "config.toml"), read_policy(stored / "policy.safetensors")
    left_out = {flag.name: flag.default for flag in fields(RunConfig) if flag.name not in flags}
    assert left_out == dict.fromkeys(left_out) | {"resume": False}
    algorithm = find_algorithm(flags["algo"], flags["set"], policy.env)
    assert list_settings(algorithm).keys() == flags["set"].keys()
    assert json.dumps(policy.settings, sort_keys=True) == json.dumps(flags["set"], sort_keys=True)


@each_of([run for run in RUNS if run.name != "own-algorithm"])
def test_a_subclass_gains_the_settings_of_the_agent_that_it_extends(stored, tmp_path):
    text = (stored / "config.toml").read_text()
    (tmp_path / "c.toml").write_text(re.sub(r'\nalgo = ".*"', '\nalgo = "mine.py:Mine"', text))
    renamed, flags = read_config(tmp_path / "c.toml"), read_config(stored / "config.toml")
    assert renamed == flags | {"algo": "mine.py:Mine"}


@each_of(RUNS)
def test_a_trainer_holds_every_stored_tensor_and_the_update_count(stored):
    """Tensors are compared by value, so this holds whatever the keys are renamed to."""
    flags, env = read_config(stored / "config.toml"), read_policy(stored / "policy.safetensors").env
    algorithm = find_algorithm(flags["algo"], flags["set"], env)
    trainer = algorithm.make_trainer(env, torch.device("cpu"), torch.float32)
    path, note = next(CheckpointFolder(stored).whole_models(pytest.fail))
    trainer.load_state_dict(read_state(path, note)["trainer"])

    def values(tensors):
        return Counter(tensor.contiguous().numpy().tobytes() for tensor in tensors)

    saved = [tensor for name, tensor in load_file(path).items() if name.startswith("trainer.")]
    assert values(saved) <= values(flat_state(trainer.state_dict()).tensors.values())
    if stored.name != "own-algorithm":  # with a count of 0, the first update would reset targets
        assert trainer.updates == note.updates > 0


def test_a_new_version_adds_settings_and_renames_tensors_in_every_file(monkeypatch):
    def read(name):
        stored = TESTS / "stored/v1-817239e" / name
        path, note = next(CheckpointFolder(stored).whole_models(pytest.fail))
        policy, state = read_policy(stored / "policy.safetensors"), read_state(path, note)
        settings = read_config(stored / "config.toml")["set"], policy.settings
        return [each.get("new") for each in settings], policy.weights, state["trainer"], note.fixed

    _, old_weights, old_state, old_fixed = read("subclass-vectors")
    change = migrations.Change(
        added_settings={migrations.VALUE_AGENTS: {"new": 3}},
        renamed_tensors=[(r"^(\w+_network)\.(head\.)?bias$", r"\1.last.offset")],
    )
    monkeypatch.setitem(migrations.CHANGES, migrations.FORMAT_VERSION + 1, change)

    new, weights, state, fixed = read("subclass-vectors")
    assert new == [3, 3]
    assert weights.keys() ^ old_weights.keys() == {"head.bias", "last.offset"}
    assert fixed.keys() ^ old_fixed.keys() == {"weights head.bias", "weights last.offset"}
    for network in ("acting_network", "target_network"):
        assert state[f"{network}.last.offset"].equal(old_state[f"{network}.head.bias"])

    new, weights, state, fixed = read("own-algorithm")
    assert new == [None, None]
    assert "bias" in weights
    assert "acting_network.bias" in state
    assert "weights bias" in fixed


@each_of(RUNS)
@pytest.mark.parametrize("is_alone", [False, True])
def test_stored_weights_start_a_new_run_with_the_flags_that_did_before(stored, is_alone, tmp_path):
    flags, policy = read_config(stored / "config.toml"), read_policy(stored / "policy.safetensors")
    source = shutil.copy(stored / "policy.safetensors", tmp_path) if is_alone else stored
    sizes = ("hidden", "channels", "features", "support", "quantiles")
    sizes += ("atoms",) * (flags["algo"] == "rainbow")
    has_no_settings = is_alone and stored.parent.name == "v1"
    chosen = {k: v for k, v in flags["set"].items() if has_no_settings and k in sizes}
    given = with_inherited_network({"init_from": source, "algo": flags["algo"], "set": chosen})
    network = find_algorithm(flags["algo"], given["set"], policy.env).make_policy(policy.env, 0)
    assert specs_of(weights_of(network.network)) == specs_of(policy.weights)


def test_a_stored_atari_run_keeps_its_greedy_evaluation(tmp_path):
    released = ("size", "grayscale", "frame_skip", "frame_stack", "noop_max")
    text = (RUNS[0] / "config.toml").read_text()
    (tmp_path / "c.toml").write_text(text + "".join(f'"atari.{name}" = 1\n' for name in released))
    settings = read_config(tmp_path / "c.toml")["set"]
    assert list_settings(AtariSettings(), "atari.").keys() <= settings.keys()
    assert settings["atari.eval_epsilon"] == 0
    assert not settings["atari.terminal_on_life_loss"]
