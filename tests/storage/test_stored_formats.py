"""Runs and buffers that earlier releases stored still open, and behave as they did.

Each folder of `stored/` was made by one release. `support/stored_runs.py` says how to add one.
"""

import json
import pickle
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from ringrl import SAC, load_policy
from ringrl.agents.registry import find_algorithm
from ringrl.core.config import RunConfig
from ringrl.core.networks import weights_of
from ringrl.core.settings import list_settings
from ringrl.core.spaces import Space
from ringrl.core.specs import specs_of
from ringrl.envs.atari import AtariSettings
from ringrl.storage.config_file import read_config
from ringrl.storage.policy_file import StoredPolicy, read_policy, save_policy
from ringrl.supervisor.plan.init_from import with_inherited_network

from rigs import TORQUES, VECTORS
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
    """A new flag or setting fails this until config_file.py says what older runs had."""
    flags, env = read_config(stored / "config.toml"), read_policy(stored / "policy.safetensors").env
    left_out = {flag.name: flag.default for flag in fields(RunConfig) if flag.name not in flags}
    assert left_out == dict.fromkeys(left_out) | {"resume": False}
    algorithm = find_algorithm(flags["algo"], flags["set"], env)
    assert list_settings(algorithm).keys() == flags["set"].keys()


@each_of(RUNS)
@pytest.mark.parametrize("is_alone", [False, True])
def test_stored_weights_start_a_new_run_with_the_flags_that_did_before(stored, is_alone, tmp_path):
    flags, policy = read_config(stored / "config.toml"), read_policy(stored / "policy.safetensors")
    source = shutil.copy(stored / "policy.safetensors", tmp_path) if is_alone else stored
    sizes = ("hidden", "channels", "features", "support", "quantiles")
    chosen = {k: v for k, v in flags["set"].items() if is_alone and k in sizes}
    chosen |= {"atoms": flags["set"]["atoms"]} if flags["algo"] == "rainbow" else {}
    given = with_inherited_network({"init_from": source, "algo": flags["algo"], "set": chosen})
    network = find_algorithm(flags["algo"], given["set"], policy.env).make_policy(policy.env, 0)
    assert specs_of(weights_of(network.network)) == specs_of(policy.weights)


@pytest.mark.parametrize("is_damped", [False, True])
def test_a_policy_on_its_own_shows_whether_its_spikes_were_damped(is_damped, tmp_path):
    weights = weights_of(
        SAC(normalize_observations=True, damp_spikes=is_damped).make_policy(TORQUES, 0).network
    )
    save_policy(tmp_path / "p.safetensors", StoredPolicy(weights, TORQUES, 0))
    given = with_inherited_network({"init_from": tmp_path / "p.safetensors"})
    network = find_algorithm("sac", given["set"], TORQUES).make_policy(TORQUES, 0).network
    assert specs_of(weights_of(network)) == specs_of(weights)


@pytest.mark.parametrize("shape", [(40, 40), (10, 10, 4), (8,)])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_policy_on_its_own_shows_which_default_network_it_had(shape, is_older, tmp_path):
    env = replace(VECTORS, observation=Space(shape, "uint8"))
    older = {"subtract_background": False, "global_pool": False, "layer_norm": len(shape) == 3}

    def weights(settings):
        return weights_of(find_algorithm("dqn", settings, env).make_policy(env, 0).network)

    stored = weights(older if is_older else {})
    save_policy(tmp_path / "p.safetensors", StoredPolicy(stored, env, 0))
    given = with_inherited_network({"init_from": tmp_path / "p.safetensors"})
    assert specs_of(weights(given["set"])) == specs_of(stored)


def test_a_stored_atari_run_keeps_its_greedy_evaluation(tmp_path):
    released = ("size", "grayscale", "frame_skip", "frame_stack", "noop_max")
    text = (RUNS[0] / "config.toml").read_text()
    (tmp_path / "c.toml").write_text(text + "".join(f'"atari.{name}" = 1\n' for name in released))
    settings = read_config(tmp_path / "c.toml")["set"]
    assert list_settings(AtariSettings(), "atari.").keys() <= settings.keys()
    assert settings["atari.eval_epsilon"] == 0
    assert not settings["atari.terminal_on_life_loss"]
