"""What each released format version wrote still opens. A new version adds a folder to `stored/`.

Each run there was made by the release itself, with its export and its greedy actions beside it.
"""

import json
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest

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

RUNS = sorted((TESTS / "stored").glob("*/*"))


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_opens_whole(ringrl, stored):
    shutil.copytree(stored, ringrl.folder / "run")
    summary = json.loads((stored / "summary.json").read_text())
    expected = np.load(stored / "export.npz")
    assert ringrl.status()["env_steps"] == summary["env_steps"]
    ringrl("report run").exits()
    for name, flag in {"replay.npz": "", "recording.npz": "--recording"}.items():
        ringrl(f"export run --out {name} {flag}").exits()
        np.testing.assert_equal(dict(np.load(ringrl.folder / name)), dict(expected))

    policy = load_policy(ringrl.folder / "run", policy="final")
    masks = expected.get("action_masks", [None] * len(expected["rewards"]))
    greedy = json.loads((stored / "greedy_actions.json").read_text())
    actions = list(map(policy, expected["observations"], masks))
    # They were stored on another processor, whose rounding is relative to the actions' range.
    np.testing.assert_allclose(actions, greedy, rtol=0, atol=1e-6 * np.abs(greedy).max())

    # Compiling takes most of a short resume, and does not depend on what was stored.
    flag = "" if stored.name == "dqn-images" else "--no-accelerate"
    resumed = ringrl(f"train --resume --steps {summary['env_steps'] + 40} {flag}").exits()
    assert f"with {len(expected['rewards'])} transitions" in resumed.out
    assert "Warning" not in resumed.out
    assert resumed.summary["updates"] > summary["updates"]


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_no_default_decides_anything_about_a_stored_run(stored):
    """A new flag or setting fails this until config_file.py says what older runs had."""
    flags, env = read_config(stored / "config.toml"), read_policy(stored / "policy.safetensors").env
    left_out = {flag.name: flag.default for flag in fields(RunConfig) if flag.name not in flags}
    assert left_out == dict.fromkeys(left_out) | {"resume": False}
    algorithm = find_algorithm(flags["algo"], flags["set"], env)
    assert list_settings(algorithm).keys() == flags["set"].keys()


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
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
