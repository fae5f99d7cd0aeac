"""Defaults for the flags that the user left out, from the machine, the spaces and the algorithm."""

import importlib.metadata
import os
import platform
import warnings
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from ringrl.core.config import FREE, HUMAN, OWN_LOOP, RANDOM, Flags, RunConfig, names_function
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.schedules import over_steps
from ringrl.core.user_code import variables
from ringrl.core.user_code.loading import with_absolute_path
from ringrl.core.version import __version__
from ringrl.supervisor.jobs import ActorFacts
from ringrl.supervisor.plan.data_plan import (
    MOST_DEFAULT_ACTORS,
    DataPlan,
    LiveDataPlan,
    has_validation,
)

_MOST_DEFAULT_THREADS = 8
_DEFAULT_STREAMS = 64
_MOST_THREADS_PER_CPU = 64
_MANY_EPISODES = 10_000
_LIVE = LiveDataPlan()


def before_probe(flags: Flags, cores: int, *, own_actors: bool, data: DataPlan = _LIVE) -> Flags:
    """Returns the flags with every default that does not depend on the environment."""
    values: dict[str, Any] = {}
    for flag in fields(RunConfig):
        if flag.default is not MISSING:
            values[flag.name] = flag.default
        elif flag.default_factory is not MISSING:
            values[flag.name] = flag.default_factory()
    values |= flags
    values["versions"] = _versions(values["versions"] if values["resume"] else {})
    variables.to_send(values["send_env"])  # this refuses a variable that is not set
    values |= data.before_probe(flags, values, cores, own_actors)
    values["env"], values["algo"] = map(with_absolute_path, (values["env"], values["algo"]))
    values["wrapper"] = list(map(with_absolute_path, values["wrapper"]))
    if values["eval_env"] is not None:
        values["eval_env"] = with_absolute_path(values["eval_env"])
    if (opponent := values["eval_opponent"]) not in (None, RANDOM, HUMAN):
        absolute = with_absolute_path if names_function(opponent) else _absolute
        values["eval_opponent"] = absolute(opponent)
    if values["encoder"] is not None:
        values["encoder"] = with_absolute_path(values["encoder"])
        values["set"] = values["set"] | {"encoder": values["encoder"]}
    for key in ("init_from", "prefill", "demonstrations", "dataset"):
        if values[key] is not None:
            values[key] = _absolute(values[key])

    if values.get("threads", 1) > _MOST_THREADS_PER_CPU * (cpus := os.cpu_count() or 1):
        raise RefusedError(
            f"--threads {values['threads']} is far more than this machine's {cpus} CPUs. Lower it, "
            "or leave it out."
        )
    if has_validation(values) and flags.get("eval_every") == 0:
        raise RefusedError(
            "--eval-env and --eval-env-kwargs say what evaluation plays, but --eval-every is 0, "
            "which turns it off. Pass --eval-every with a number of steps."
        )
    width = (
        8 if values["listen"] else min(max(_DEFAULT_STREAMS // (values["max_actors"] or 1), 2), 8)
    )
    values.setdefault("envs_per_actor", width)
    return values


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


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
            "--send-env NAME for each variable that their own machines do not set.",
            RingrlWarning,
            stacklevel=1,
        )


def after_probe(
    flags: Flags,
    values: Flags,
    facts: ActorFacts,
    cores: int,
    *,
    own_actors: bool,
    data: DataPlan = _LIVE,
) -> RunConfig:
    defaults = facts.defaults
    values = values | {"algo": facts.algo, "set": facts.settings, "device": facts.device.name}
    values |= {"envs_per_actor": facts.sizing.envs_per_actor, "script_state": facts.script_state}
    values |= {"agents": facts.agents, "eval_opponent": facts.opponent}
    if values["listen"]:
        _warn_of_unsent_variables(values)
    values.setdefault("batch_size", defaults.batch_size)
    values.setdefault("samples_per_insert", defaults.samples_per_insert)
    values.setdefault("learning_starts", defaults.learning_starts)
    if own_actors and "actors" not in flags and values["actors"]:
        most = facts.sizing.most_actors or values["actors"]
        if facts.sizing.leaves_learner_idle:
            values["actors"] = most = min(cores, flags.get("max_actors", MOST_DEFAULT_ACTORS))
        values["actors"] = min(most, values["actors"])
        values["max_actors"] = flags.get("max_actors", values["actors"])
    if values["demonstrations"] and values["batch_size"] < 2:
        raise RefusedError("--demonstrations fill part of each batch. Pass --batch-size 2 or more.")

    chosen = data.after_probe(flags, values, facts)
    values |= {key: value for key, value in chosen.items() if key not in flags}
    if facts.opponent and values["stop_return"] is not None and not values["eval_every"]:
        raise RefusedError(
            "In self-play, only a return against an opponent can meet --stop-return, but "
            "--eval-every is 0. Pass --eval-every with a number of steps."
        )
    if values["eval_every"] and values["eval_episodes"] > max(_MANY_EPISODES, values["eval_every"]):
        raise RefusedError(
            f"--eval-episodes {values['eval_episodes']} is more episodes than the run takes steps "
            f"between evaluations (--eval-every {values['eval_every']}). Lower it."
        )
    values["set"] = over_steps(values["set"], values[data.budget_flag])

    if values["precision"] == "fp32" and values["set"].get("bf16_products"):
        values["set"] |= {"bf16_products": False}
    if values["precision"] == "auto":
        values["precision"] = "bf16" if defaults.heavy_update and facts.device.has_bf16 else "fp32"
    # The thread count affects rounding, which a serial run must fix. A user's loop is not timed.
    may_tune = not values["serial"] and values["algo"] != OWN_LOOP
    is_tuned = may_tune and values.get("tune_threads", "threads" not in flags)
    # Throttled actors sleep most of the time, so the learner can use their cores.
    always_busy = values["samples_per_insert"] == FREE and not values["serial"]
    always_busy |= values["real_time"]  # A robot's actor must find a core when a step is due.
    spare_cores = max(cores - values["actors"], 1) if always_busy else cores
    wants_threads = values["device"] == "cpu" and (defaults.heavy_update or is_tuned)
    values.setdefault("threads", min(spare_cores, _MOST_DEFAULT_THREADS) if wants_threads else 1)
    values["tune_threads"] = is_tuned and values["threads"] > 1
    return RunConfig(**values)
