"""Upgrades of stored files. A reader applies them once, so other code sees only today's format.

A run's config, policies and models share one format version, and `CHANGES` lists what each version
changed. To add a flag or a setting, or to rename a tensor, add an entry for the next version.
That raises `FORMAT_VERSION`, and older files are upgraded as they are read.

Replay files, status and metrics are at version 2, which only added optional content. The pickled
buffer has its own version. The CSV tables and `calls.json` are still at version 1. All readers
refuse a newer version.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ringrl.core.config import Flags
from ringrl.core.specs import EnvSpec, chosen_algo
from ringrl.core.user_code import pickled_arguments, privacy

Settings = dict[str, Any]
Note = dict[str, Any]
"""The JSON that a policy file or a model file holds beside its tensors."""
Tensor = TypeVar("Tensor")

VALUE_AGENTS = ("dqn", "qrdqn", "rainbow")
ALL_AGENTS = (*VALUE_AGENTS, "sac", "muzero")


@dataclass(frozen=True, kw_only=True)
class Change:
    """How one format version differs from the version before it.

    Each added flag or setting is listed with the value that earlier runs effectively had. A stored
    run never takes today's default, so defaults are free to change.
    """

    added_flags: Flags = field(default_factory=dict)
    added_settings: Mapping[tuple[str, ...], Settings] = field(default_factory=dict)
    """The settings that each group of agents gained. Users' subclasses of them gain these too."""
    added_atari_settings: Settings = field(default_factory=dict)
    renamed_tensors: Sequence[tuple[str, str]] = ()
    """Patterns and replacements for `re.sub`, applied to the keys of a trainer's state dict.

    A policy's weights are matched as `acting_network.NAME`, so one rule serves both files. The
    tensors of a user's own `Algorithm` are never renamed.
    """
    copied_tensors: Sequence[tuple[str, str]] = ()
    """Like `renamed_tensors`, but the old key stays too. A new tensor then starts as a copy."""


CHANGES = {
    # Several releases wrote version 1, so a file may already have some of these. It keeps those.
    2: Change(
        added_flags={
            "remote_actors": 0,
            "wrapper": [],
            "accelerate": True,
            "track": [],
            "quiet": False,
            "script_state": {},
            "agents": 1,
            "send_env": [],
            "show_kwarg": [],
            "versions": {},
        },
        added_settings={
            ALL_AGENTS: {
                "weight_decay": 0.0,
                "normalize_observations": False,
                "normalize_rewards": False,
                "clip_observations": True,
                "small_cnn": False,
                "subtract_background": False,
                "global_pool": False,
                "shift": 0,
                "recurrent": "none",
                "recurrent_size": 64,
                "sequence_length": 16,
                "burn_in": 8,
                "her": "none",
                "her_goals": 4,
                "her_horizon": 50,
                "demonstration_share": 0.5,
                "recency": 1,
                "recent_share": 1.0,
                "bf16_products": False,
                "cut_returns": False,
                "regret_tolerance": 0.1,
                "unseen_penalty": 0.0,
                "mean_head": False,
            },
            VALUE_AGENTS: {
                "epsilon": "auto",
                "tau": 1.0,
                "conservative": 0.0,
                "advantage_learning": 0.0,
                "longest_hold": 1,
            },
            ("dqn",): {"graph": "auto", "noisy": False},
            ("sac",): {
                "target_every": 1,
                "batch_norm": False,
                "policy_batch_norm": True,
                "unit_weights": False,
                "atoms": 0,
                "policy_share": 1.0,
                "choice_entropy": 0.2,
                "cloning": 0.0,
                "damp_spikes": False,
                "noise_repeat": 0.0,
            },
            ("muzero",): {
                "tau": 1.0,
                "latent_map": True,
                "greedy_values": False,
                "epsilon": 0.0,
                "entropy": 0.0,
                "noise_repeat": 0.0,
            },
        },
        added_atari_settings={"atari.eval_epsilon": 0.0, "atari.terminal_on_life_loss": False},
    ),
    3: Change(
        added_flags={"action_repeat": 1, "real_time": False, "restart_actor": False},
        added_settings={
            ALL_AGENTS: {
                "preset": "tuned",
                "long_run": False,
                "critic_only": [],
                "board_layers": 0,
                "curiosity": 0.0,
                "damp_runaways": False,
            },
            VALUE_AGENTS: {"optimizer": "adam", "compress_rewards": False},
            ("dqn", "qrdqn"): {
                "atoms": 0,
                "v_min": -300.0,
                "v_max": 300.0,
                "compress_values": True,
            },
            ("sac",): {"pessimistic": True},
            ("muzero",): {"action_layers": False, "advantage_learning": 0.0},
        },
        # With the geometric mean as the mean gain, large rewards count as rare, as they always did.
        copied_tensors=[(r"(?<=reward_scale\.)mean_log$", "log_mean_gain")],
    ),
}
FORMAT_VERSION = max(CHANGES)


def _changes_since(version: int) -> list[Change]:
    return [change for number, change in sorted(CHANGES.items()) if number > version]


# Flags and settings

_SHARED_SETTINGS = {"importance_exponent", "publish_every", "layer_norm"}
_VALUE_SETTINGS = _SHARED_SETTINGS | {"dueling", "epsilon_final"}
_SIGNATURES = {
    "rainbow": _VALUE_SETTINGS | {"v_min", "v_max", "compress_values"},
    "qrdqn": _VALUE_SETTINGS | {"quantiles", "kappa"},
    "dqn": _VALUE_SETTINGS,
    "sac": _SHARED_SETTINGS | {"learn_temperature", "entropy_per_action"},
    "muzero": _SHARED_SETTINGS | {"simulations", "dirichlet_share", "consistency_weight"},
}
"""Settings that identify each agent, with the most specific agent first."""


def upgrade_config(flags: Flags, version: int, *, is_from_run: bool) -> Flags:
    """Upgrades a config file's flags. A file that a user wrote may leave flags out, so only a
    run's own file gains the added ones."""
    if version == 1:
        flags = _without_script_values(flags)
    if not is_from_run:
        return flags
    for change in _changes_since(version):
        flags = copy.deepcopy(change.added_flags) | flags
    if "set" in flags:
        flags = flags | {"set": _upgrade_settings(flags.get("algo", ""), flags["set"], version)}
    return flags


def _upgrade_settings(algo: str, settings: Settings, version: int) -> Settings:
    agent = _built_in_agent(algo, settings)
    for change in _changes_since(version):
        for agents, added in change.added_settings.items():
            if agent in agents:
                settings = added | settings
        if "atari.size" in settings:
            settings = change.added_atari_settings | settings
    return settings


def _built_in_agent(algo: str, settings: Settings) -> str | None:
    """Returns the agent that `algo` is or extends, or None for a user's own algorithm.

    A subclass's run names only the user's class, so its settings have to identify the agent.
    """
    if algo in ALL_AGENTS:
        return algo
    return next((agent for agent, names in _SIGNATURES.items() if names <= settings.keys()), None)


def _without_script_values(flags: Flags) -> Flags:
    """Version 1 stored the values that a script had set, and whole fingerprints of arguments.

    Both become the short checksums that the same script gives today, so a resume sees no change.
    """

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(shortened, value))
        is_reference = pickled_arguments.is_reference(value)
        return pickled_arguments.shortened(value) if is_reference else value

    flags = {key: shortened(value) for key, value in flags.items()}
    for name, stored in (state := flags.get("script_state", {})).items():
        if name.startswith("the id "):  # a registration, which is needed to make the environment
            state[name] = pickled_arguments.shortened(str(stored))
        else:
            state[name] = privacy.checksum(name, stored)
    return flags


# Policies and models

_ACTING, _WEIGHTS = "acting_network.", "weights "
_UPDATE_COUNT = "_extra_state"
"""The key under which a built-in trainer's state dict holds its number of updates."""
_SAC_KEYS = {"log_temperature", "critic_optimizer.step_0", "policy_optimizer.step_0"}


def upgrade_policy(
    note: Note, weights: dict[str, Tensor], run_flags: Callable[[], Flags], assumed_algo: str
) -> tuple[Note, dict[str, Tensor]]:
    """Upgrades a policy file.

    The first release stored neither the algorithm nor its settings. They come from `run_flags`,
    the config beside the file. Without one, they are that release's defaults for `assumed_algo`.
    """
    version = note["format_version"]
    if version == 1:
        note = {"updates": None} | note
        # Two releases wrote version 1, and this is the only place that tells them apart.
        if "settings" not in note:
            env = EnvSpec.from_json(note["env"])
            flags = run_flags() or _first_release_flags(chosen_algo(assumed_algo, env), env)
            note |= {"algo": flags["algo"], "settings": flags["set"]}
    if note["settings"] is None:
        return note, weights
    if _built_in_agent(note["algo"], note["settings"]):
        weights = {new: x for name, x in weights.items() for new in _weight_names(name, version)}
    return note | {"settings": _upgrade_settings(note["algo"], note["settings"], version)}, weights


def _first_release_flags(algo: str, env: EnvSpec) -> Flags:
    """Returns the first release's defaults for the settings that shape an agent's network."""
    has_image = env.observation.has_image

    def hidden(for_vectors: tuple[int, ...], for_images: tuple[int, ...]) -> Settings:
        return {"hidden": for_images if has_image else for_vectors}

    dqn = hidden((128, 128), (256,)) | {"channels": 16, "layer_norm": False, "dueling": True}
    sac = hidden((128, 128), (256, 256)) | {"channels": 16, "layer_norm": True, "features": 64}
    muzero = hidden((64, 64), (128,)) | {"channels": 64, "layer_norm": False}
    defaults = {
        "dqn": dqn,
        "qrdqn": dqn | {"layer_norm": not has_image, "quantiles": 32},
        "rainbow": dqn | {"atoms": 51},
        "sac": sac,
        "muzero": muzero | {"blocks": 1, "support": 30},
    }
    return {"algo": algo, "set": defaults.get(algo, {})}


def upgrade_model(note: Note, version: int) -> Note:
    """Upgrades a model file's note. The note maps state keys to the names of the file's tensors,
    so renaming a key leaves the tensors as they are."""
    if version == FORMAT_VERSION:
        return note
    note = copy.deepcopy(note)
    entries = _trainer_entries(note["state"])
    if version == 1:
        note["trained_steps"] = note["env_steps"]
        keys = {key for key, _ in entries}
        if keys >= _SAC_KEYS and _UPDATE_COUNT not in keys:
            entries.append([_UPDATE_COUNT, note["updates"]])
    if any(key == _UPDATE_COUNT and isinstance(value, int) for key, value in entries):
        entries[:] = [[new, value] for key, value in entries for new in _keys(key, version)]
        for key in [key for key in note["fixed"] if key.startswith(_WEIGHTS)]:
            names, spec = _weight_names(key.removeprefix(_WEIGHTS), version), note["fixed"].pop(key)
            note["fixed"] |= {_WEIGHTS + name: spec for name in names}
    return note


def _trainer_entries(state: Any) -> list[list[Any]]:
    """Returns the [key, value] pairs of the trainer's state dict, as `model_file.py` stores them.
    A user's own training loop has none."""
    for part in state.get("dict", ()):
        match part:
            case ["trainer", {"dict": list(entries)}]:
                return entries
    return []


def _keys(key: str, version: int) -> list[str]:
    """Returns today's keys for the tensor that an older file stored under `key`."""
    keys = [key]
    for change in _changes_since(version):
        for pattern, replacement in change.renamed_tensors:
            keys = [re.sub(pattern, replacement, each) for each in keys]
        for pattern, replacement in change.copied_tensors:
            keys += [re.sub(pattern, replacement, k) for k in keys if re.search(pattern, k)]
    return keys


def _weight_names(name: str, version: int) -> list[str]:
    return [key.removeprefix(_ACTING) for key in _keys(_ACTING + name, version)]


# Results


def upgrade_status(status: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that `status.json` and `summary.json` have gained within version 1."""
    added: dict[str, Any] = {"mean_length": None, "changed_settings": {}, "remote_actors": []}
    return status | {key: value for key, value in added.items() if key not in status}


def evaluations_from_metrics(metrics: Iterable[Mapping[str, float]]) -> Iterator[dict[str, float]]:
    """Rebuilds the rows of `evaluations.csv` for a run of the first release, which had no such
    file. Each of its lines of metrics holds the latest evaluation."""
    number, last_steps = 0, None
    for line in metrics:
        if "eval_steps" in line and "eval_return" in line and line["eval_steps"] != last_steps:
            number, last_steps = number + 1, line["eval_steps"]
            yield {
                "number": number,
                "env_steps": int(last_steps),
                "elapsed_s": line["elapsed_s"],
                "return": line["eval_return"],
            }
