"""Resuming on a changed environment, where the old results must not count as new ones."""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ringrl.core.config import RunConfig, flag_name
from ringrl.core.errors import RefusedError
from ringrl.core.settings import split_settings
from ringrl.core.user_code import variables
from ringrl.core.user_code.moved_code import with_files_found
from ringrl.storage.policy_file import BEST_POLICY
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.resume import Past

_CHECKSUM = re.compile(r"#[0-9a-f]{5,8}$")
_TRAINING_FLAGS = ("env", "env_kwargs", "wrapper", "max_episode_steps", "script_state")
_EVALUATION_FLAGS = (*_TRAINING_FLAGS, "eval_max_steps")


def set_aside_old_results(
    folder: RunFolder, past: Past, config: RunConfig
) -> tuple[Past, str | None]:
    """Discards the recent returns and renames the best policy, if their environment has changed.
    Returns the past that still holds, and a warning. Call it before the new config is stored."""
    if not config.resume:
        return past, None
    from ringrl.envs.sources import EnvFlags  # only a resumed run pays for importing Gymnasium

    with warnings.catch_warnings(action="ignore"):  # The resume has named each moved file.
        stored = with_files_found(asdict(folder.config()), Path(str(folder.path)))
    old, new, notes = EnvFlags.of(RunConfig(**stored)), EnvFlags.of(config), []
    old, new = (
        replace(old, script_state=_comparable(old.script_state, new.script_state)),
        replace(new, script_state=_comparable(new.script_state, old.script_state)),
    )
    changed = _changed(old, new, _TRAINING_FLAGS)
    if changed and past.checkpoint and past.checkpoint.recent_returns:
        past = replace(past, checkpoint=replace(past.checkpoint, recent_returns=[]))
        notes.append(f"The environment has changed ({changed}), so the mean return starts afresh.")
    changed = _changed(old.for_evaluation(), new.for_evaluation(), _EVALUATION_FLAGS)
    if changed and (best := folder.path / BEST_POLICY).exists():
        names = (best.with_stem(f"{best.stem}-old-{n}") for n in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        try:
            best.rename(aside)
        except OSError as error:
            raise RefusedError(f"Cannot rename {best}: {error.strerror}.") from None
        notes.append(
            f"The best policy was chosen on another environment ({changed}). It is kept as "
            f"{aside.name}, and the next evaluation picks a new one."
        )
    return past, " ".join(notes) or None


def _comparable(state: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """Returns the part of a script's state that can be compared with `other`. An environment
    variable counts only if both starts read it. Older runs did not record such reads."""
    from ringrl.envs.registrations import without_text

    read, read_by_other = (variables.names_in(each, only_read=True) for each in (state, other))
    left_out = set(variables.names_in(state)).difference(set(read) & set(read_by_other))
    return {
        key: without_text(stored)
        for key, stored in state.items()
        if key not in {variables.PREFIX + name for name in left_out}
    }


def _changed(old: Any, new: Any, flags: Sequence[str]) -> str:
    """Names the flags that differ between two EnvFlags."""
    names = [
        "what the script set up" if key == "script_state" else flag_name(key)
        for key in flags
        if _differs(getattr(old, key), getattr(new, key))
    ]
    (_, old_atari), (_, new_atari) = split_settings(old.set), split_settings(new.set)
    names += [key for key, value in new_atari.items() if old_atari.get(key, value) != value]
    return ", ".join(names)


def _differs(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return any(_differs(old[key], new[key]) for key in old)
    if isinstance(old, str) and isinstance(new, str) and not _CHECKSUM.search(old):
        new = _CHECKSUM.sub("", new)  # the stored name has no checksum to compare
    return bool(old != new)
