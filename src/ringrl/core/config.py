"""The flags of a run. `RunConfig` defines the command line, the config files and their help."""

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

from ringrl.core.errors import RefusedError
from ringrl.core.names import SETTINGS, meant_name
from ringrl.core.quantities import (
    parse_count,
    parse_duration,
    parse_number,
    parse_size,
    parse_switch,
)

Flags = dict[str, Any]
"""The flags that the user gave, parsed, under the names of RunConfig's fields."""

FREE = math.inf
"""The `samples_per_insert` at which neither the actors nor the learner wait for the other."""

BY_SPACE = "auto"
"""The `algo` that means "the default for the action space". It is resolved after the probe."""

OWN_LOOP = "own-loop"
"""The `algo` of a run whose learner is a user's own loop."""

NO_ENV = "none"
"""The `env` of a run that has only a data set."""

RANDOM, HUMAN = "random", "human"
"""The opponents that are neither a user's function nor a stored policy."""

CORES = "cores"
"""An internal flag that gives the number of cores a run may use when seeds train in parallel."""

STOP_CRITERIA = frozenset({"steps", "updates", "time", "stop_return"})
WHOLE_RUN = STOP_CRITERIA - {"stop_return"}
"""The stop criteria that trigger a final evaluation when a run reaches them."""


def _parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a non-empty string")
    return value


def _parse_texts(value: object) -> list[str]:
    return list(map(_parse_text, value if isinstance(value, list | tuple) else [value]))


def _parse_variables(value: object) -> list[str]:
    names = _parse_texts(value)
    if not all(re.fullmatch(r"[^=\s\0,]+", name) for name in names):
        raise ValueError("the name of one environment variable, without its value")
    return names


def _parse_matching(pattern: str, allowed: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(allowed)
        return str(value)

    return parse


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})", address)
    if found is None or int(found[3]) > 65535:
        raise ValueError("HOST:PORT, such as 10.0.0.5:7300, node1:7300 or [::1]:7300")
    return found[1] or found[2], int(found[3])


def parse_address(value: object) -> str:
    split_address(address := str(value).strip().removeprefix("tcp://"))
    return address


def _parse_ratio(value: object) -> float:
    if value == "free":
        return FREE
    try:
        if (ratio := parse_number(value)) > 0:
            return ratio
    except ValueError:
        pass
    raise ValueError("a number above 0, or 'free'")


def parse_keywords(value: object) -> dict[str, Any]:
    try:
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError:
                # Accept Python literals too: single quotes, True and None.
                value = ast.literal_eval(value.strip())
        if isinstance(value, dict):
            return dict(json.loads(json.dumps(value)))
    except (ValueError, SyntaxError, TypeError):
        pass
    raise ValueError("""a JSON object, such as '{"size": 8, "slippery": true}'""")


def storable(value: object) -> Any:
    """Converts a setting to a value that TOML can hold and `--set` can read back."""
    if type(value) in (list, tuple):
        return list(map(storable, cast(Iterable[object], value)))
    return value if type(value) in (bool, int, float) else str(value)


def _parse_settings(value: object) -> dict[str, Any]:
    """Flattens KEY=VALUE pairs or nested tables into a dict with dotted keys."""
    if isinstance(value, list) and all(isinstance(pair, str) and "=" in pair for pair in value):
        value = dict(pair.split("=", 1) for pair in value)
    if not isinstance(value, dict):
        raise ValueError("KEY=VALUE, such as lr=1e-4")
    settings: dict[str, Any] = {}
    for written, setting in value.items():
        key = written.strip().replace("-", "_")
        if isinstance(setting, dict):
            settings |= {f"{key}.{inner}": item for inner, item in _parse_settings(setting).items()}
        else:
            settings[key] = storable(setting)
    return settings


def _flag(parse: Callable[[object], object], metavar: str, help: str, **default: Any) -> Any:
    return field(metadata={"parse": parse, "metavar": metavar, "help": help}, **default)


_parse_count_or_zero = partial(parse_count, least=0)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A run's flags, with every default filled in.

    A field without a default here gets one from the machine, the spaces or the algorithm.
    """

    env: str = _flag(
        _parse_text,
        "ENV",
        "a Gymnasium id, module:id, package.module:Factory or path/file.py:Factory",
        default="CartPole-v1",
    )
    env_kwargs: dict[str, Any] = _flag(
        parse_keywords, "JSON", "the environment's keyword arguments", default_factory=dict
    )
    max_episode_steps: int | None = _flag(
        parse_count, "N", "truncate episodes after N steps", default=None
    )
    wrapper: list[str] = _flag(
        _parse_texts,
        "WRAPPER",
        "wrap the environment in module:Name or path/file.py:Name; repeatable, innermost first",
        default_factory=list,
    )
    frame_stack: int | None = _flag(
        parse_count, "N", "stack the last N observations (default: 4 for Atari)", default=None
    )
    action_repeat: int = _flag(
        parse_count, "N", "apply each action N times, and sum the rewards", default=1
    )
    algo: str = _flag(
        _parse_text,
        "NAME",
        "dqn, qrdqn, rainbow, sac, ppo, muzero or path/file.py:Algorithm; auto picks dqn, or sac "
        "for continuous actions",
        default=BY_SPACE,
    )
    encoder: str | None = _flag(
        _parse_text,
        "FACTORY",
        "your own encoder, an nn.Module: path/file.py:Name or module:Name",
        default=None,
    )
    set: dict[str, Any] = _flag(
        _parse_settings,
        "KEY=VALUE",
        "an algorithm or Atari setting, such as lr=1e-4 or atari.size=96; repeatable",
        default_factory=dict,
    )

    actors: int = _flag(
        _parse_count_or_zero, "N", "actor processes (default: based on the core count)"
    )
    envs_per_actor: int = _flag(
        parse_count, "N", "environments per actor (default: up to 8, or 1 if they are slow)"
    )
    max_actors: int = _flag(
        _parse_count_or_zero, "N", "slots for local actors, including any that `ringrl actor` adds"
    )
    listen: str | None = _flag(
        parse_address, "HOST:PORT", "accept remote actors at this address", default=None
    )
    remote_actors: int = _flag(
        _parse_count_or_zero,
        "N",
        "slots for remote actors, which Ray fills if it is used; --listen alone gives 8",
        default=0,
    )
    ray_address: str | None = _flag(
        _parse_text, "ADDRESS", "the Ray cluster that runs --remote-actors", default=None
    )
    send_env: list[str] = _flag(
        _parse_variables,
        "NAME",
        "send this environment variable to actors that join or are remote; repeatable",
        default_factory=list,
    )
    serial: bool = _flag(
        parse_switch, "", "run in one process, reproducibly from the seed", default=False
    )
    real_time: bool = _flag(
        parse_switch,
        "",
        "the environment keeps its own clock, as a robot does: make it once, and never wait",
        default=False,
    )
    actor_buffer: int | None = _flag(
        parse_size,
        "SIZE",
        "with --real-time, the memory for steps that wait for the learner (default: up to 256MiB)",
        default=None,
    )
    restart_actor: bool = _flag(
        parse_switch,
        "",
        "with --real-time, make the environment again if its actor fails",
        default=False,
    )

    steps: int | None = _flag(parse_count, "N", "stop after this many steps", default=None)
    updates: int | None = _flag(parse_count, "N", "stop after this many updates", default=None)
    time: float | None = _flag(parse_duration, "DURATION", "stop after this long", default=None)
    stop_return: float | None = _flag(
        parse_number,
        "R",
        "stop at this mean evaluation return, or mean training return if evaluation is off",
        default=None,
    )
    eval_env: str | None = _flag(
        _parse_text, "ENV", "the evaluation environment (default: --env)", default=None
    )
    eval_env_kwargs: dict[str, Any] | None = _flag(
        parse_keywords,
        "JSON",
        "the evaluation environment's arguments (default: --env-kwargs, if it is --env)",
        default=None,
    )
    eval_opponent: str | None = _flag(
        _parse_text,
        "OPPONENT",
        "whom evaluation plays in a two-player game, from both seats: random (the default), a "
        "run's folder, or module:function",
        default=None,
    )
    eval_every: int = _flag(
        _parse_count_or_zero, "N", "steps between greedy evaluations; 0 turns them off", default=0
    )
    eval_episodes: int = _flag(
        parse_count, "N", "episodes per evaluation; a turn-based game plays 100", default=20
    )
    eval_max_steps: int = _flag(
        parse_count, "N", "truncate evaluation episodes after N steps", default=27_000
    )

    seed: int = _flag(_parse_count_or_zero, "N", "the random seed", default=0)
    seeds: int | None = _flag(
        parse_count,
        "N",
        "train N runs with consecutive seeds from --seed, in folders seed-0, seed-1 and so on",
        default=None,
    )
    device: str = _flag(
        _parse_matching(r"auto|cpu|cuda(:(0|[1-9]\d*))?", "auto, cpu, cuda or cuda:N"),
        "DEVICE",
        "the learner's device: auto, cpu, cuda or cuda:N",
        default="auto",
    )
    precision: str = _flag(
        _parse_matching("auto|fp32|bf16", "auto, fp32 or bf16"),
        "TYPE",
        "auto, fp32 or bf16; auto is bf16 for images on a device that supports it",
        default="auto",
    )
    accelerate: bool = _flag(
        parse_switch,
        "",
        "compile the update and the policy; off is plain eager PyTorch",
        default=True,
    )
    threads: int = _flag(
        parse_count, "N", "the learner's threads (default: based on the core count)"
    )
    tune_threads: bool = _flag(
        parse_switch,
        "",
        "use fewer threads when that is faster (default: on, unless --threads is given)",
    )

    replay_capacity: int | None = _flag(
        parse_count, "N", "the replay buffer's size in transitions", default=None
    )
    replay_memory: int | None = _flag(
        parse_size, "SIZE", "the replay buffer's size in bytes", default=None
    )
    memory_limit: int | None = _flag(
        parse_size, "SIZE", "the whole run's memory budget (default: the free memory)", default=None
    )

    batch_size: int = _flag(parse_count, "N", "samples per update")
    samples_per_insert: float = _flag(
        _parse_ratio,
        "RATIO",
        "the replay ratio, in samples drawn per step collected; 'free' turns throttling off",
    )
    learning_starts: int = _flag(_parse_count_or_zero, "N", "steps before the first update")

    step_timeout: float = _flag(
        parse_duration,
        "DURATION",
        "restart an actor that spends this long in one step or reset",
        default=300.0,
    )
    checkpoint_every: float = _flag(
        parse_duration, "DURATION", "time between checkpoints", default=300.0
    )
    track: list[str] = _flag(
        _parse_texts, "TRACKER", "log live to wandb or mlflow; repeatable", default_factory=list
    )
    show_kwarg: list[str] = _flag(
        _parse_texts,
        "NAME",
        "show this key of --env-kwargs in reports, trackers and exports; repeatable",
        default_factory=list,
    )
    quiet: bool = _flag(parse_switch, "", "print only warnings and errors", default=False)
    run_dir: str | None = _flag(
        _parse_text, "DIR", "the run's folder (default: a new folder in runs/)", default=None
    )
    resume: bool = _flag(
        parse_switch,
        "",
        "continue the run in --run-dir; flags override the stored ones",
        default=False,
    )
    init_from: str | None = _flag(
        _parse_text,
        "DIR",
        "start from this run's weights, with an empty replay buffer",
        default=None,
    )
    prefill: str | None = _flag(
        _parse_text,
        "DATA",
        "fill the replay buffer first from an .npz, a D4RL .hdf5 or a Minari data set",
        default=None,
    )
    demonstrations: str | None = _flag(
        _parse_text,
        "DATA",
        "a data set that is never evicted and fills part of every batch",
        default=None,
    )
    dataset: str | None = _flag(
        _parse_text,
        "DATA",
        "train offline on a data set, with no actors; --env is used only for evaluation",
        default=None,
    )
    record: bool = _flag(
        parse_switch, "", "keep every transition on disk, for `export --recording`", default=False
    )
    script_state: dict[str, str] = _flag(parse_keywords, "", "", default_factory=dict)
    """Checksums of the calling script's state, such as registered ids.

    It has no help text, so it is not a command-line flag.
    """
    agents: int = _flag(parse_count, "", "", default=1)
    """The number of agents in each environment, as found by the probe."""
    versions: dict[str, str] = _flag(parse_keywords, "", "", default_factory=dict)
    """The versions of the packages that trained the run.

    A version that changed on resuming reads "1.0, then 1.1".
    """

    @property
    def streams_per_actor(self) -> int:
        return self.envs_per_actor * self.agents

    @property
    def streams(self) -> int:
        """The most streams that can write to the ring at once. A stream is one agent's steps."""
        return (self.max_actors + self.remote_actors) * self.streams_per_actor


def names_function(opponent: str) -> bool:
    """Whether an opponent is a user's function. A path may hold a colon too."""
    return ":" in opponent and not Path(opponent).exists()


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def flag_keys() -> list[str]:
    return [flag.name for flag in fields(RunConfig) if flag.metadata["help"]]


def unknown_option(
    kind: Literal["flag", "key", "setting"],
    name: str,
    flags: Collection[str],
    settings: Collection[str],
) -> RefusedError:
    """Builds the error for an unknown flag, keyword or setting, with the likely intended name."""
    unknown = f"Unknown {kind} {name!r}."
    if (found := meant_name(name, [*flags, *settings])) is None:
        listed = f" These are known: {', '.join(settings)}." if kind == "setting" else ""
        return RefusedError(unknown + listed)
    meant, caution = found
    if meant in (settings if kind == "setting" else flags):
        advice = f"The nearest is {flag_name(meant) if kind == 'flag' else meant!r}."
    elif kind == "setting":
        advice = f"That is a flag of its own: pass {flag_name(meant)}, or {meant}= in Python."
    elif kind == "flag":
        advice = f"That is a setting of the algorithm: pass --set {meant}=VALUE."
    else:
        advice = (
            f'That is a setting of the algorithm: pass set={{"{meant}": ...}}, or in a config file '
            f"write {meant} under [set]."
        )
    return RefusedError(f"{unknown} {advice} {caution}".rstrip())


def merge_flags(stored: Flags, given: Flags) -> Flags:
    merged = stored | given | {"set": stored.get("set", {}) | given.get("set", {})}
    if "max_actors" not in given and merged.get("max_actors", math.inf) < given.get("actors", 0):
        del merged["max_actors"]  # The stored limit must not override the new --actors.
    return merged


def parse_flags(written: Mapping[str, object]) -> Flags:
    """Checks and converts flags as they came from the command line or a config file."""
    parsers = {flag.name: flag.metadata["parse"] for flag in fields(RunConfig)}
    flags = {}
    for name, value in written.items():
        key = name.replace("-", "_")
        if key not in parsers:
            raise unknown_option("key", name, flag_keys(), SETTINGS)
        if key in flags:
            raise RefusedError(f"{key} is given twice, once with '-' and once with '_'.")
        try:
            flags[key] = parsers[key](value)
        except ValueError as allowed:
            raise RefusedError(f"{flag_name(key)} got {value!r}, but takes {allowed}.") from None
    return flags
