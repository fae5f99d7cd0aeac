"""Logs a run through the W&B or MLflow client, whose environment variables apply as usual."""

import contextlib
import fcntl
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ringrl.core.config import FREE
from ringrl.core.system.files import drafting
from ringrl.storage.tensorboard import Scalars

_PROJECT = "ringrl"
_LONGEST_MLFLOW_NAME = 250


class Client(Protocol):
    run_id: str
    description: str

    def log(self, points: Sequence[Scalars]) -> None: ...

    def finish(self, summary: dict[str, Any]) -> None: ...


class WandbClient:
    def __init__(
        self, wandb: Any, folder: Path, config: dict[str, Any], run_id: str | None
    ) -> None:
        name, group = _names(folder)
        os.environ.setdefault("WANDB_PROJECT", _PROJECT)
        for variable in ("WANDB_RUN_ID", "WANDB_NAME"):
            if group and os.environ.get(variable):  # every seed inherits the same value
                os.environ[variable] += f"-{folder.name}"
        os.environ.setdefault("WANDB_NAME", name)
        os.environ.setdefault("WANDB_DIR", str(folder))
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            group=os.environ.get("WANDB_RUN_GROUP", group),
            config=_settings(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        # wandb's own step cannot decrease, but an evaluation arrives after later steps' metrics.
        self._run.define_metric("*", step_metric="env_steps")
        self.run_id: str = self._run.id
        where = Path(self._run.dir).parent if self._run.offline else self._run.url
        self.description = f"Weights & Biases: {where}"

    def log(self, points: Sequence[Scalars]) -> None:
        for point in points:
            self._run.log({"env_steps": point.env_steps} | point.values)

    def finish(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(_dotted(summary))
        self._run.finish(exit_code=int(summary.get("status") == "failed"))


class MlflowClient:
    def __init__(
        self, mlflow: Any, folder: Path, config: dict[str, Any], run_id: str | None
    ) -> None:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # if the user names a folder
        self._entities, uri = mlflow.entities, mlflow.get_tracking_uri()
        is_local = "://" not in uri or uri.startswith(("file:", "sqlite:"))
        database = Path(found[1]) if (found := re.fullmatch(r"sqlite:///([^?%]+)", uri)) else None
        with _one_at_a_time((database or folder).parent) if is_local else contextlib.nullcontext():
            if database and not database.exists():
                # Creating the tables takes seconds, and a kill halfway would corrupt the database.
                with drafting(database) as draft:
                    mlflow.MlflowClient(f"sqlite:///{draft}").search_experiments()
            self._client = mlflow.MlflowClient()
            run = None
            with contextlib.suppress(mlflow.MlflowException):  # the run may be in another store
                run = run_id and self._client.get_run(run_id)
            if not run or run.info.lifecycle_stage != "active":
                run = self._first_run(folder)
        self.run_id: str = run.info.run_id
        self.description = f"MLflow: run {self.run_id} in {without_credentials(uri)}"
        self._client.update_run(self.run_id, status="RUNNING")

        # MLflow's parameters are immutable, so a setting that a resume changes becomes a tag.
        old = run.data.params
        given = {_mlflow_name(key): str(value)[:6000] for key, value in _settings(config).items()}
        params = [self._entities.Param(k, value) for k, value in given.items() if k not in old]
        self._log_batches("params", params)
        self._log_tags({f"resumed.{k}": v for k, v in given.items() if old.get(k, v) != v})

    def log(self, points: Sequence[Scalars]) -> None:
        metrics = [
            self._entities.Metric(_mlflow_name(tag), value, int(time_s * 1000), env_steps)
            for env_steps, time_s, values in points
            for tag, value in values.items()
        ]
        self._log_batches("metrics", metrics)

    def finish(self, summary: dict[str, Any]) -> None:
        values = _dotted(summary)
        numbers = {f"summary/{k}": v for k, v in values.items() if isinstance(v, int | float)}
        self.log([Scalars(values.get("env_steps", 0), time.time(), numbers)])
        self._log_tags({f"summary.{k}": v for k, v in values.items() if isinstance(v, str)})
        status = {"finished": "FINISHED", "interrupted": "KILLED"}.get(values["status"], "FAILED")
        self._client.set_terminated(self.run_id, status)

    def _first_run(self, folder: Path) -> Any:
        """Takes the run that MLFLOW_RUN_ID names, as `mlflow run` expects. Seeds, and any later
        training of the same program, become its children so that their curves stay apart."""
        name, group = _names(folder)
        if not (given_id := os.environ.get("MLFLOW_RUN_ID")):
            return self._client.create_run(self._experiment(), run_name=name)
        given = self._client.get_run(given_id)
        if not group and "versions.ringrl" not in given.data.params:
            return given
        tags = {"mlflow.parentRunId": given_id}
        return self._client.create_run(given.info.experiment_id, tags=tags, run_name=name)

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        name = name or _PROJECT
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return str(self._client.create_experiment(name))
            except Exception:  # another seed may have been quicker
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        return str(found.experiment_id)

    def _log_tags(self, tags: dict[str, str]) -> None:
        entities = [self._entities.RunTag(_mlflow_name(k), v[:5000]) for k, v in tags.items()]
        self._log_batches("tags", entities)

    def _log_batches(self, kind: str, entities: list[Any]) -> None:
        if entities:
            self._client.log_batch(self.run_id, **{kind: entities})  # MLflow splits large batches


CLIENTS: dict[str, Callable[[Any, Path, dict[str, Any], str | None], Client]] = {
    "wandb": WandbClient,
    "mlflow": MlflowClient,
}


def without_credentials(text: str) -> str:
    """Drops the user, the password and the query from each URL in the text."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://\S*@", "://", text))


def _names(folder: Path) -> tuple[str, str | None]:
    """Returns the run's name, and its group's name if the run is one of several seeds."""
    if re.fullmatch(r"seed-\d+", folder.name):
        return f"{folder.parent.name}/{folder.name}", folder.parent.name
    return folder.name, None


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Puts an algorithm's settings under their plain names, such as `lr`."""
    settings: dict[str, Any] = config.get("set", {})
    flags = {key: value for key, value in config.items() if key != "set"}
    if flags.get("samples_per_insert") == FREE:
        flags["samples_per_insert"] = "free"
    return _dotted(flags | {f"set.{k}" if k in flags else k: v for k, v in settings.items()})


def _dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


def _mlflow_name(name: str) -> str:
    """Replaces the characters that MLflow refuses, or that its file store would read as a path.
    A changed name ends in a checksum of the original, so that two names do not collide."""
    group, slash, rest = name.partition("/")
    parts = [re.sub(r"[^\w.\- :]|^\.", "_", part) for part in (group, rest) if part]
    if (allowed := slash.join(parts)) == name and len(name.encode()) <= _LONGEST_MLFLOW_NAME:
        return name
    suffix = f"-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
    return allowed.encode()[: _LONGEST_MLFLOW_NAME - len(suffix)].decode(errors="ignore") + suffix


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Locks a local store, because seeds that initialise it together would corrupt it."""
    folder.mkdir(parents=True, exist_ok=True)
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)
