"""`--init-from`: another run's weights, and the network that they fit."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ringrl.core.config import BY_SPACE, Flags
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.specs import RunSpec, chosen_algo, first_difference, specs_of
from ringrl.storage.config_file import read_config
from ringrl.storage.migrations import ADDED_SETTINGS, with_added_settings
from ringrl.storage.policy_file import FINAL_POLICY, StoredPolicy, read_policy
from ringrl.storage.run_folder import CONFIG

_NETWORK_SETTINGS = (
    *("hidden", "channels", "features", "small_cnn", "layer_norm", "batch_norm", "unit_weights"),
    *("dueling", "quantiles", "atoms", "blocks", "support", "recurrent", "recurrent_size"),
    *("normalize_observations", "normalize_rewards", "damp_spikes"),
    *("subtract_background", "global_pool", "latent_map", "mean_head", "clip_observations"),
    "policy_batch_norm",
)


def with_inherited_network(flags: Flags) -> Flags:
    """The weights must fit whatever the defaults have become since they were trained."""
    if flags.get("init_from") is None:
        return flags
    path = _policy_path(flags["init_from"])
    policy = read_policy(path)
    algo = chosen_algo(flags.get("algo", BY_SPACE), policy.env)
    is_same = policy.settings and policy.algo == algo
    settings = with_added_settings(algo, policy.settings or {}) if is_same else None
    settings = settings or _defaults_of_its_time(policy, algo)
    with contextlib.suppress(RefusedError):  # a policy file may be on its own
        if (source := read_config(path.parent / CONFIG)).get("algo") == algo:
            settings = source.get("set", {})
    network = {name: settings[name] for name in _NETWORK_SETTINGS if name in settings}
    return flags | {"set": network | flags.get("set", {})}


def _defaults_of_its_time(policy: StoredPolicy, algo: str) -> dict[str, Any]:
    """For a file with no settings: the defaults that have changed since, as far as it shows."""
    has_image = policy.env.observation.has_image
    parts = {part for name in policy.weights for part in name.split(".")}
    settings: dict[str, Any] = {}
    if not policy.has_checksum and algo in ADDED_SETTINGS:  # it is from before those were added
        settings = dict(ADDED_SETTINGS[algo])
        if algo != "muzero" and not has_image:
            settings |= {"hidden": (128, 128), "layer_norm": algo == "sac"}
    elif algo == "sac" and "variance" in parts:
        settings = {"damp_spikes": "deviation" in parts}
    if algo in ("dqn", "qrdqn", "rainbow"):
        dense = [x for name, x in policy.weights.items() if re.search(r"dense\.\d+\.weight$", name)]
        settings["layer_norm"] = any(weight.ndim == 1 for weight in dense)
        if not parts & {"background", "pooled"}:
            settings |= {"subtract_background": False, "global_pool": False}
    if algo == "muzero":
        settings |= {
            "latent_map": True,
            "channels": 64,
            "hidden": (128,) if has_image else (64, 64),
        }
        settings |= {"layer_norm": False, "global_pool": False, "subtract_background": False}
        settings["normalize_observations"] = "variance" in parts
        settings["normalize_rewards"] = "reward_scale" in parts
    if algo in ADDED_SETTINGS and "threshold" not in parts:
        added = ADDED_SETTINGS[algo]
        settings |= {
            name: added[name] for name in added.keys() & {"mean_head", "clip_observations"}
        }
    return settings


def initial_weights(run: RunSpec) -> dict[str, Array] | None:
    if run.config.init_from is None:
        return None
    path = _policy_path(run.config.init_from)
    # The weights are the same with and without masks, so those may differ.
    has_masks = read_policy(path).env.has_action_masks
    weights = read_policy(path, replace(run.env, has_action_masks=has_masks)).weights
    if difference := first_difference(specs_of(weights), run.weights):
        raise RefusedError(
            f"{path} was trained with weights {difference}. Give the --set flags of that run."
        )
    return weights


def _policy_path(init_from: str) -> Path:
    source = Path(init_from).expanduser()
    path = source if source.is_file() else source / FINAL_POLICY
    if not path.is_file():
        raise RefusedError(f"--init-from needs a run's folder or a policy, but there is no {path}.")
    return path
