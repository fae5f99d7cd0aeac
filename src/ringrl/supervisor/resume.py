"""`--resume`: continuing from what an earlier start of the run left in its folder."""

import contextlib
import math
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ringrl.core.config import BY_SPACE, STOP_CRITERIA, Flags, merge_flags
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.specs import RunSpec, first_difference
from ringrl.core.user_code.moved_code import with_files_found
from ringrl.protocol.adjustments import Adjustments
from ringrl.storage.calls_file import CALLS, read_calls
from ringrl.storage.checkpoint_folder import CheckpointFolder, ModelNote
from ringrl.storage.config_file import read_chosen_config
from ringrl.storage.damage import DamagedError, keep_copy, set_aside
from ringrl.storage.history import FILES
from ringrl.storage.policy_file import FINAL_POLICY, read_policy
from ringrl.storage.run_folder import CONFIG, STATUS, SUMMARY, RunFolder
from ringrl.storage.status_file import read_status_file

_FIRST_START_ONLY = ("init_from", "prefill")
_TASK_FLAGS = (
    *("env", "env_kwargs", "wrapper", "max_episode_steps"),
    *("eval_env", "eval_env_kwargs", "eval_max_steps"),
)


@dataclass(frozen=True)
class Past:
    """The state from which a resumed run continues. It is empty for a new run."""

    checkpoint: ModelNote | None = None
    status: dict[str, Any] = field(default_factory=dict)
    adjustments: Adjustments = field(default_factory=Adjustments)
    """The calls that callbacks have made. The settings that they changed are among the flags."""
    has_damaged_model: bool = False
    """Whether a checkpoint newer than `checkpoint` was skipped as damaged."""

    def first_epoch(self, envs_per_actor: int) -> int:
        """Returns the first epoch whose environment seeds no earlier process has used."""
        return max(math.ceil(self.status.get("seeds_used", 0) / envs_per_actor), 1)

    def require_same_model(self, run: RunSpec) -> None:
        if self.checkpoint and (difference := first_difference(self.checkpoint.fixed, run.fixed())):
            raise RefusedError(
                f"Cannot resume: the checkpoint was trained with {difference}. Leave out the flag "
                "that changes this, or start a new run in another --run-dir."
            )


def is_serial(flags: Flags) -> bool:
    was_serial = bool(flags.get("resume")) and RunFolder.to_resume(flags).config().serial
    return bool(flags.get("serial", was_serial))


def read_past(folder: RunFolder) -> Past:
    checkpoints = CheckpointFolder(folder.path)
    # The learner warns of damaged models later, once it is certain that the run will start.
    newest = next(checkpoints.whole_models(on_damaged=lambda *_: None), None)
    if newest is None and checkpoints.models():
        raise RefusedError(
            f"Every model in {checkpoints.path} is damaged. Restore one from a backup, or start a "
            "new run from this one's policy with --init-from."
        )
    try:
        status = folder.last_status()
    except DamagedError as error:
        status = {}
        lost = "The run's clock and its list of restarts begin again, and seeds may repeat."
        warnings.warn(f"{error.what} {lost}", RingrlWarning, stacklevel=1)
    if newest is None:
        return Past(None, status)
    return Past(newest[1], status, has_damaged_model=newest[0] != checkpoints.models()[0])


def set_aside_what_would_be_lost(folder: RunFolder, past: Past) -> list[str]:
    """Keeps, under new names, the files that a resume would overwrite without having read them.
    Returns the warnings for the user."""
    notes = []
    for name in (SUMMARY, STATUS, FINAL_POLICY):
        read = read_policy if name == FINAL_POLICY else read_status_file
        try:
            if (folder.path / name).exists():
                read(folder.path / name)
        except RefusedError:
            notes.append(
                f"{name} cannot be read, and is kept as {set_aside(folder.path / name).name}."
            )
    if past.checkpoint is None or past.has_damaged_model:
        for name in (FINAL_POLICY, FILES["episodes"]):
            if (path := folder.path / name).exists():
                kept = keep_copy(path, f"{path.stem}-old{path.suffix}").name
                notes.append(f"The run goes back to before {name}, so the file is kept as {kept}.")
    return notes


def resumed_flags(folder: RunFolder, given: Flags, past: Past) -> Flags:
    stored = read_chosen_config(folder.path / CONFIG)
    # Callbacks' settings are in the status and in the calls file, and a run may lack either file.
    stored["set"] |= past.status.get("changed_settings", {})
    stored["set"] |= read_calls(folder.path / CALLS)[0].settings
    del stored["quiet"]
    kept = {key: value for key, value in stored.items() if key == "set" or key not in given}
    stored |= with_files_found(kept, Path(str(folder.path)))
    if given.get("algo") == BY_SPACE:
        given = given | {"algo": stored["algo"]}
    if given.keys() & STOP_CRITERIA:
        # The criterion at which the run stopped before must not cut a new one short.
        stored.pop(past.status.get("reached") or "", None)
    is_new_task = any(given[key] != stored.get(key) for key in given.keys() & _TASK_FLAGS)
    if is_new_task and "stop_return" not in given and _stops_at_reward_threshold(folder, stored):
        goal = stored.pop("stop_return")
        text = f"The environment has changed, so a return of {goal:g} no longer stops the run."
        warnings.warn(f"{text} Pass --stop-return to set a goal.", RingrlWarning, stacklevel=1)
    if past.checkpoint:
        given = {key: value for key, value in given.items() if key not in _FIRST_START_ONLY}
        stored = {key: value for key, value in stored.items() if key not in _FIRST_START_ONLY}
        if given.get("algo", stored["algo"]) != stored["algo"] and ":" not in given["algo"]:
            raise RefusedError(
                f"Cannot resume: the checkpoint is of --algo {stored['algo']}, not "
                f"{given['algo']}. Start a new run in another --run-dir."
            )
    return merge_flags(stored, given)


def _stops_at_reward_threshold(folder: RunFolder, stored: Flags) -> bool:
    """Whether the run's `--stop-return` is the reward threshold of its Gymnasium id."""
    if "stop_return" in stored:
        with contextlib.suppress(RefusedError):
            solved_return = read_policy(folder.path / FINAL_POLICY).env.solved_return
            return bool(solved_return == stored["stop_return"])
    return False
