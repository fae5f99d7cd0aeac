"""Implements `ringrl export`, whose data sets and policies can be used without ringrl."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ringrl.cli.gymnasium_spec import gymnasium_spec, private_kwargs
from ringrl.core.errors import RefusedError
from ringrl.core.system.files import writing
from ringrl.reporting.console import Console
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.damage import DamagedError
from ringrl.storage.datasets.minari_sets import dataset_id_of
from ringrl.storage.datasets.writing import export_replay, is_dataset_name, nearest_existing
from ringrl.storage.policy_file import is_policy_file
from ringrl.storage.replay_file import RECORDING, open_replay
from ringrl.storage.run_folder import RunFolder

_POLICY_SUFFIXES = (".pt2", ".onnx")


def export(
    source: Path,
    out: Path,
    which: str | None,
    recording: bool,
    console: Console,
    show_kwargs: Sequence[str] = (),
    code: Mapping[str, str | None] | None = None,
) -> None:
    """`source` is a run's folder or a policy's file. `code` replaces the run's algo or encoder."""
    if out.suffix not in _POLICY_SUFFIXES and not is_dataset_name(out):
        raise RefusedError(
            f"--out {out} names no format. For the policy, pass FILE.onnx or FILE.pt2. For the "
            "transitions, pass FILE.npz, or a Minari data set's folder such as my-data-v0."
        )
    if out.exists():
        raise RefusedError(f"{out} exists. Remove it, or pass another --out.")
    if not (place := nearest_existing(out)).is_dir() or not os.access(place, os.W_OK):
        raise RefusedError(f"Cannot write {out}: {place} is not a writable folder.")
    if out.suffix not in _POLICY_SUFFIXES:
        _export_transitions(_folder_with_transitions(source), out, recording, console, show_kwargs)
    elif recording:
        raise RefusedError(f"--recording exports transitions, but {out} would be a policy.")
    else:
        from ringrl.actors.stored_run import StoredRun
        from ringrl.api.trained_policy import TrainedPolicy

        run = StoredRun(source, which, code)
        policy = TrainedPolicy(run, accelerate=False)
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
        policy.export(out)
        console.say(f"Wrote the {run.which} policy to {out}")


def _folder_with_transitions(source: Path) -> RunFolder:
    if is_policy_file(source):
        raise RefusedError(
            f"A policy's file holds no transitions. Name the run's folder in place of {source}, or "
            "export the policy to FILE.onnx or FILE.pt2."
        )
    folder = RunFolder(source)
    folder.require_started()
    return folder


def _export_transitions(
    folder: RunFolder, out: Path, recording: bool, console: Console, show_kwargs: Sequence[str]
) -> None:
    is_minari, damage = out.suffix != ".npz", None
    spec, private = None, []
    if is_minari:
        config = folder.config()
        config = replace(config, show_kwarg=[*config.show_kwarg, *show_kwargs])
        spec, private = gymnasium_spec(config), private_kwargs(config)
    for path in _sources(folder, recording):
        if damage:
            console.warn(f"{damage} Falling back to the one before.")
        try:
            with open_replay(path, is_recording=recording) as reader:
                count = export_replay(reader, out, console.waiting, spec)
        except DamagedError as error:
            damage = error
            continue
        console.say(f"Wrote {count:,} transitions to {out}")
        if is_minari and (minari_id := dataset_id_of(out)):
            console.say(f"Open it with minari.load_dataset({minari_id!r})")
        if private:
            console.warn(
                "Minari's recover_environment() will not work: the text in --env-kwargs is left "
                f"out. Pass --show-kwarg for each of {', '.join(private)} that is no secret."
            )
        elif is_minari and spec is None:
            console.warn(
                "Minari's recover_environment() will not work: the run's environment was given "
                "as Python objects, or cannot be imported here."
            )
        return
    if damage:
        raise damage
    if recording:
        raise RefusedError(f"{folder.path} has no recording. Only a run with --record makes one.")
    raise RefusedError(f"{folder.path} has no saved replay yet. One comes with each checkpoint.")


def _sources(folder: RunFolder, recording: bool) -> Iterator[Path]:
    paths = [folder.path / RECORDING] if recording else CheckpointFolder(folder.path).replays()
    return filter(Path.exists, paths)
