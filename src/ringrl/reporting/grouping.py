"""Sorts runs by task and by agent. Runs that differ only in their seed form a group."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Sequence

from ringrl.core.config import FREE, Flags, RunConfig
from ringrl.reporting.run_data import RunData
from ringrl.reporting.sharing import Numbering, shared_flags, task_state

Settings = dict[str, str]

_TASK_FLAGS = {"env", "env_kwargs", "wrapper", "max_episode_steps"}
_TASK_FLAGS |= {"eval_env", "eval_env_kwargs", "eval_max_steps", "eval_opponent"}
_NOT_COMPARED = ("seed", "quiet", "track", "show_kwarg", "send_env", "checkpoint_every")
_FLAGS = {flag.name for flag in dataclasses.fields(RunConfig)}
_UNSET = "unset"


@dataclasses.dataclass(eq=False)
class Group:
    settings: Settings
    """The settings as they may be shown, with possible secrets hidden."""
    runs: list[RunData]
    task: str = ""
    agent: str = ""
    """The algorithm, with the settings that tell it from the task's other groups. The same label in
    two tasks means the same agent."""


def group_runs(runs: Sequence[RunData]) -> list[Group]:
    """Groups runs by their chosen settings. Defaults that depend on the machine are ignored."""
    found: dict[frozenset[tuple[str, str]], Group] = {}
    numbering = Numbering()
    for run in runs:
        flags: Flags = run.chosen_flags | {"versions": {}}
        flags["script_state"] = task_state(flags["script_state"])
        shown = flat_settings(shared_flags(flags, numbering))
        key = frozenset(flat_settings(flags).items())
        found.setdefault(key, Group(shown, [])).runs.append(run)
    groups = list(found.values())
    _label_tasks(groups)
    _label_agents(groups)
    return groups


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def flat_settings(flags: Flags) -> Settings:
    """Flattens flags to text, with names such as `steps`, `lr`, `env_kwargs.size`."""
    values = {"env": flags["env"], "algo": flags["algo"]}
    for name, value in flags.items():
        if name == "set":
            values |= {f"set.{key}" if key in flags else key: v for key, v in value.items()}
        elif isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name not in _NOT_COMPARED:
            values[name] = "free" if value == FREE else value
    return {key: _text(value) for key, value in values.items()}


def differing(settings: Sequence[Settings]) -> list[str]:
    """Returns the keys whose values differ, ignoring algorithms that lack the setting."""
    keys = []
    for key in _keys(settings):
        algos = {one["algo"] for one in settings if key in one}
        if len({one.get(key) for one in settings if is_flag(key) or one["algo"] in algos}) > 1:
            keys.append(key)
    return keys


def is_flag(key: str) -> bool:
    return key.partition(".")[0] in _FLAGS


def _label_tasks(groups: Sequence[Group]) -> None:
    names = _short_names(group.settings["env"] for group in groups)
    tasks = [
        {k: v for k, v in group.settings.items() if k.partition(".")[0] in _TASK_FLAGS}
        for group in groups
    ]
    for group, task in zip(groups, tasks, strict=True):
        rivals = [other for other in tasks if other["env"] == task["env"]]
        keys = [key for key in _keys(rivals) if len({other.get(key) for other in rivals}) > 1]
        details = (f"{key}={task[key]}" for key in keys if task.get(key, "[]") != "[]")
        group.task = ", ".join([names[task["env"]], *details])


def _label_agents(groups: Sequence[Group]) -> None:
    names = _short_names(group.settings["algo"] for group in groups)
    for algo, name in names.items():
        own = [group for group in groups if group.settings["algo"] == algo]
        tasks = list(by_task(own).values())
        keys = _keys(group.settings for group in own)
        values = {key: _values_across(tasks, key) for key in keys}
        # Keys that line up across tasks go first, and then only those that separate more groups.
        keys.sort(key=lambda key: len({*values[key].values()}) - _most_values(tasks, key))
        pairs = [pair for task in tasks for pair in itertools.combinations(task, 2)]
        for group in own:
            group.agent = name
        for key in keys:
            alike = [(a, b) for a, b in pairs if values[key][a] == values[key][b]]
            ambiguous = {a.agent for a, b in pairs if values[key][a] != values[key][b]}
            for group in own:
                if group.agent in ambiguous:
                    group.agent += f", {key}={values[key][group]}"
            pairs = alike


def _values_across(tasks: Sequence[Sequence[Group]], key: str) -> dict[Group, str]:
    """Returns each group's value. Defaults depend on the task, so where no task has more than one
    value that some other task lacks, those values count as one, which lists them."""
    values = {group: group.settings.get(key, _UNSET) for task in tasks for group in task}
    each = [{values[group] for group in task} for task in tasks]
    shared = set.intersection(*each)
    if any(len(own - shared) > 1 for own in each):
        return values
    merged = " or ".join(dict.fromkeys(value for value in values.values() if value not in shared))
    return {group: value if value in shared else merged for group, value in values.items()}


def _most_values(tasks: Sequence[Sequence[Group]], key: str) -> int:
    return max(len({group.settings.get(key) for group in task}) for task in tasks)


def _short_names(references: Iterable[str]) -> dict[str, str]:
    """Drops each reference's file or module, unless two would then read the same."""
    names = {reference: _short_name(reference) for reference in references}
    taken = list(names.values())
    return {whole: name if taken.count(name) == 1 else whole for whole, name in names.items()}


def _short_name(reference: str) -> str:
    """All of PettingZoo's factories share three names, so there the module names the task."""
    module, _, name = reference.rpartition(":")
    is_generic = module and name in ("env", "raw_env", "parallel_env")
    return re.split(r"[./]", module.removesuffix(".py"))[-1] if is_generic else name


def _keys(settings: Iterable[Settings]) -> list[str]:
    return list(dict.fromkeys(key for one in settings for key in one))


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
