"""The flags that the user left out, from the machine, the spaces and the algorithm."""

import importlib.metadata
import math
import os
import platform
import warnings
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from ringrl.core.config import FREE, NO_ENV, OWN_LOOP, STOP_CRITERIA, Flags, RunConfig, flag_name
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.schedules import over_steps
from ringrl.core.user_code import variables
from ringrl.core.user_code.loading import with_absolute_path
from ringrl.core.version import __version__
from ringrl.supervisor.jobs import ActorFacts

MOST_DEFAULT_ACTORS = 8
_MOST_DEFAULT_THREADS = 8
_DEFAULT_STREAMS = 64
_QUICK_UPDATE_S = 0.001
_MOST_THREADS_PER_CPU = 64
_MANY_EPISODES = 10_000
_OFFLINE_UPDATES, _OFFLINE_EVALUATIONS = 100_000, 10
_ONLY_ONLINE = (
    *("steps", "actors", "listen", "remote_actors", "ray_address", "record", "learning_starts"),
    *("prefill", "demonstrations", "replay_capacity", "replay_memory"),
)
_NEED_AN_ENVIRONMENT = ("eval_every", "eval_env_kwargs", "env_kwargs", "wrapper", "stop_return")


def before_probe(flags: Flags, cores: int, *, own_actors: bool) -> Flags:
    """All the defaults that do not depend on the environment."""
    values: dict[str, Any] = {}
    for flag in fields(RunConfig):
        if flag.default is not MISSING:
            values[flag.name] = flag.default
        elif flag.default_factory is not MISSING:
            values[flag.name] = flag.default_factory()
    values |= flags
    values["versions"] = _versions(values["versions"] if values["resume"] else {})
    variables.to_send(values["send_env"])  # refuses one that is not set
    if values["dataset"]:
        values |= _offline_values(values, flags)
    values["env"], values["algo"] = map(with_absolute_path, (values["env"], values["algo"]))
    values["wrapper"] = list(map(with_absolute_path, values["wrapper"]))
    if values["eval_env"] is not None:
        values["eval_env"] = with_absolute_path(values["eval_env"])
    if values["encoder"] is not None:
        values["encoder"] = with_absolute_path(values["encoder"])
        values["set"] = values["set"] | {"encoder": values["encoder"]}
    for key in ("init_from", "prefill", "demonstrations", "dataset"):
        if values[key] is not None:
            values[key] = str(Path(values[key]).expanduser().resolve())

    if values["ray_address"]:
        values["listen"] = values["listen"] or "0.0.0.0:0"
        values.setdefault("actors", 0)
    elif values["listen"] and "remote_actors" not in flags:
        values["remote_actors"] = MOST_DEFAULT_ACTORS
    most = values.get("max_actors", MOST_DEFAULT_ACTORS)
    values.setdefault("actors", 1 if values["serial"] else min(max(cores - 1, 1), most))
    expects_external_actors = not own_actors and "actors" not in flags
    values.setdefault(
        "max_actors", MOST_DEFAULT_ACTORS if expects_external_actors else values["actors"]
    )
    if not values["dataset"]:
        _check_counts(values, own_actors)
    if _has_validation(values) and flags.get("eval_every") == 0:
        raise RefusedError(
            "--eval-env and --eval-env-kwargs say what evaluation plays, but --eval-every is 0, "
            "which turns it off. Pass --eval-every with a number of steps."
        )
    width = (
        8 if values["listen"] else min(max(_DEFAULT_STREAMS // (values["max_actors"] or 1), 2), 8)
    )
    values.setdefault("envs_per_actor", width)
    return values


def _versions(earlier: dict[str, str]) -> dict[str, str]:
    versions = {"ringrl": __version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy")}
    for name, version in versions.items():
        history = str(earlier.get(name, version))
        is_same = history.rpartition(" ")[2] == version
        versions[name] = history if is_same else f"{history}, then {version}"
    return versions


def _warn_of_unsent_variables(values: Flags) -> None:
    names = variables.names_in(values["script_state"], only_read=True)
    if unsent := [name for name in names if name in os.environ and name not in values["send_env"]]:
        warnings.warn(
            f"The run's code reads {', '.join(unsent)}, which remote actors are not sent. Pass "
            "--send-env NAME for each that their own machines do not set.",
            RingrlWarning,
            stacklevel=1,
        )


def _offline_values(values: Flags, flags: Flags) -> Flags:
    for key in filter(flags.get, _ONLY_ONLINE):
        way_out = "Pass --updates instead." if key == "steps" else "Leave one out."
        raise RefusedError(
            f"{flag_name(key)} cannot go with --dataset, which has no actors and no other replay. "
            + way_out
        )
    env = flags.get("env") or values["eval_env"] or NO_ENV
    for key in filter(flags.get, _NEED_AN_ENVIRONMENT if env == NO_ENV else ()):
        raise RefusedError(f"{flag_name(key)} needs an environment to play. Pass --env too.")
    return {"env": env, "actors": 0, "max_actors": 0, "learning_starts": 0}


def _has_validation(values: Flags) -> bool:
    return values["eval_env"] is not None or values["eval_env_kwargs"] is not None


def _check_counts(values: Flags, own_actors: bool) -> None:
    actors, most, remote = values["actors"], values["max_actors"], values["remote_actors"]
    if values["serial"] and values["listen"]:
        raise RefusedError(
            "No actor can join a --serial run. Leave out --listen and --ray-address."
        )
    if values["ray_address"] and not remote:
        raise RefusedError("--ray-address needs --remote-actors, to say how many Ray should start.")
    if remote and not values["listen"]:
        raise RefusedError("--remote-actors needs --listen or --ray-address, for them to come by.")
    if not remote and not (actors if own_actors else most):
        flag = "--actors" if own_actors else "--max-actors"
        raise RefusedError(f"{flag} got 0, but takes 1 or more in a run with no remote actors.")
    if values.get("threads", 1) > _MOST_THREADS_PER_CPU * (cpus := os.cpu_count() or 1):
        raise RefusedError(
            f"--threads {values['threads']} is far more than this machine's {cpus} CPUs. Lower it, "
            "or leave it out."
        )
    if actors > most:
        raise RefusedError(
            f"--actors {actors} is more than --max-actors {most}. Raise --max-actors, or leave it "
            "out."
        )


def after_probe(
    flags: Flags, values: Flags, facts: ActorFacts, cores: int, *, own_actors: bool
) -> RunConfig:
    defaults = facts.defaults
    values = values | {"algo": facts.algo, "set": facts.settings, "device": facts.device.name}
    values |= {"envs_per_actor": facts.envs_per_actor, "script_state": facts.script_state}
    values["agents"] = facts.agents
    if values["listen"]:
        _warn_of_unsent_variables(values)
    values.setdefault("batch_size", defaults.batch_size)
    values.setdefault("samples_per_insert", defaults.samples_per_insert)
    values.setdefault("learning_starts", defaults.learning_starts)
    if defaults.few_envs and facts.step_s is not None:
        values |= _only_enough_envs(flags, values, facts.step_s, own_actors)
    if not flags.keys() & {"replay_capacity", "replay_memory"} and not values["dataset"]:
        values["replay_capacity"] = defaults.replay_capacity
    if values["demonstrations"] and values["batch_size"] < 2:
        raise RefusedError("--demonstrations share each batch, so pass --batch-size 2 or more.")

    if values["dataset"]:
        if not flags.keys() & STOP_CRITERIA:
            values["updates"] = _OFFLINE_UPDATES
        if values["env"] != NO_ENV:
            every = max((values["updates"] or _OFFLINE_UPDATES) // _OFFLINE_EVALUATIONS, 1)
            flags = {"eval_every": every} | flags
            values["eval_every"] = flags["eval_every"]
    elif not flags.keys() & STOP_CRITERIA:
        values["steps"] = defaults.steps
        values["stop_return"] = facts.env.solved_return
    if values["stop_return"] is not None and not flags.keys() & STOP_CRITERIA:
        values["eval_every"] = flags.get("eval_every", defaults.eval_every)
    elif _has_validation(values) and "eval_every" not in flags:
        # So that a short run is evaluated too.
        values["eval_every"] = min(defaults.eval_every, max((values["steps"] or 2**62) // 2, 1))
    if values["eval_every"] and values["eval_episodes"] > max(_MANY_EPISODES, values["eval_every"]):
        raise RefusedError(
            f"--eval-episodes {values['eval_episodes']} is more episodes than the run takes steps "
            f"between evaluations (--eval-every {values['eval_every']}). Lower it."
        )
    values["set"] = over_steps(values["set"], values["updates" if values["dataset"] else "steps"])

    if values["precision"] == "fp32" and values["set"].get("bf16_products"):
        values["set"] |= {"bf16_products": False}
    if values["precision"] == "auto":
        values["precision"] = "bf16" if defaults.heavy_update and facts.device.has_bf16 else "fp32"
    # The count affects rounding, and a user's own loop is not ours to time.
    may_tune = not values["serial"] and values["algo"] != OWN_LOOP
    is_tuned = may_tune and values.get("tune_threads", "threads" not in flags)
    # Throttled actors sleep most of the time, so the learner may as well have their cores.
    always_busy = values["samples_per_insert"] == FREE and not values["serial"]
    spare_cores = max(cores - values["actors"], 1) if always_busy else cores
    wants_threads = values["device"] == "cpu" and (defaults.heavy_update or is_tuned)
    values.setdefault("threads", min(spare_cores, _MOST_DEFAULT_THREADS) if wants_threads else 1)
    values["tune_threads"] = is_tuned and values["threads"] > 1
    return RunConfig(**values)


def _only_enough_envs(flags: Flags, values: Flags, step_s: float, own_actors: bool) -> Flags:
    """An environment for each step that an update needs, in as many actors as take them in time."""
    if values["samples_per_insert"] == FREE or values["listen"] or "envs_per_actor" in flags:
        return {}
    steps_per_update = values["batch_size"] / values["samples_per_insert"]
    fewer = {"envs_per_actor": min(math.ceil(steps_per_update), values["envs_per_actor"])}
    if own_actors and "actors" not in flags:
        enough = max(math.ceil(steps_per_update * step_s / _QUICK_UPDATE_S), 1)
        fewer["actors"] = min(enough, values["actors"])
        fewer["max_actors"] = flags.get("max_actors", fewer["actors"])
    return fewer
