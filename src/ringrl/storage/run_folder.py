"""A run's folder. The supervisor holds it open and locked for exactly as long as it lives."""

import contextlib
import fcntl
import itertools
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from ringrl.core.config import Flags, RunConfig
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.system.files import WriteError, held_path, write_atomically, writing
from ringrl.storage import config_file, metrics_file
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.config_file import format_config, read_run_config
from ringrl.storage.damage import reading
from ringrl.storage.policy_file import BEST_POLICY, FINAL_POLICY
from ringrl.storage.status_file import read_status_file, strict_json, write_status_file

CONFIG = config_file.FILE_NAME
METRICS, STATUS, SUMMARY = "metrics.jsonl", "status.json", "summary.json"
_RESULTS = (
    *(CONFIG, METRICS, STATUS, SUMMARY, FINAL_POLICY, BEST_POLICY),
    *("checkpoints", "episodes.csv", "evaluations.csv", "recording.ring", "calls.json"),
)
_LOCK, _ADDRESS, _ROBOT_ADDRESS = ".lock", ".address", ".robot-address"
_LOCK_TIMEOUT_S = 0.5
_FRESH_STATUS_S = 60.0


def new_run_dir(env: str) -> Path:
    """Makes a folder that no other run has, even one that starts in the same second."""
    name = re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2])[:100]
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with _refusing_os_errors(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        """The folder's path. Inside `hold` it is a HeldPath, which survives a rename."""

    @classmethod
    def to_resume(cls, flags: Flags) -> Self:
        if "run_dir" not in flags:
            raise RefusedError("--resume needs --run-dir, to say which run.")
        folder = cls(flags["run_dir"])
        if not folder.has_started():
            raise RefusedError(
                f"{folder.path} holds no run to resume. Correct --run-dir, or leave --resume out."
            )
        return folder

    def require_started(self) -> None:
        if not self.has_started():
            raise RefusedError(f"{self.path} holds no run: it has no {CONFIG}.")

    def require_robot_free(self) -> None:
        """Call it before making the environment of this folder's real-time run."""
        if self.is_live():
            raise RefusedError(
                f"The run in {self.path} has --real-time and is still going, so this would make a "
                "second robot. End the run first, or pass a simulator as --env."
            )

    def require_unused(self) -> None:
        with _refusing_os_errors(self.path):
            for name in _RESULTS:
                if (self.path / name).exists():
                    raise RefusedError(
                        f"{self.path} already holds a run's {name}. Pass --resume to continue "
                        "that run, or another --run-dir."
                    )

    @contextlib.contextmanager
    def hold(self) -> Iterator[int]:
        """Holds the folder open, so that `path` follows it if it is renamed. Afterwards, `path` is
        the folder's last name."""
        with _refusing_os_errors(self.path):
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self.path = held_path(fd)
        try:
            yield fd
        finally:
            self.path = Path(str(self.path))
            os.close(fd)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the folder and locks it against other runs.

        It takes two locks. The lock on the folder itself survives the deletion of its contents.
        The lock on a file in the folder is the one that other machines see.
        """
        with contextlib.ExitStack() as stack:
            with _refusing_os_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                folder_fd = stack.enter_context(self.hold())
                with contextlib.suppress(OSError):
                    self._wait_for_lock(folder_fd)
                with writing(self.path / _LOCK):
                    file = stack.enter_context((self.path / _LOCK).open("a"))
            try:
                self._wait_for_lock(file.fileno())
            except OSError as error:
                warnings.warn(
                    f"{self.path} cannot be locked ({error.strerror}), so nothing keeps a second "
                    "run out of it. Resume this run only once it has ended.",
                    RingrlWarning,
                    stacklevel=1,
                )
            self._remove_address()  # a killed supervisor may have left one
            stack.callback(self._remove_address)
            yield

    def begin(self, config: RunConfig, defaulted: Sequence[str]) -> None:
        with _refusing_os_errors(self.path):
            write_atomically(self.path / CONFIG, format_config(config, defaulted).encode())
            if (self.path / SUMMARY).exists():
                with writing(self.path / STATUS):
                    (self.path / SUMMARY).replace(self.path / STATUS)

    def has_started(self) -> bool:
        with reading(self.path):
            return (self.path / CONFIG).exists()

    def is_deleted(self) -> bool:
        """Whether the folder has been deleted. Call it only while the folder is held."""
        with contextlib.suppress(OSError):
            return self.path.stat().st_nlink == 0
        return False

    def is_live(self) -> bool:
        try:
            with (self.path / _LOCK).open() as lock:
                return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
        except OSError:  # with no lock to go by, a run is live while it keeps its status fresh
            with contextlib.suppress(OSError):
                return time.time() - (self.path / STATUS).stat().st_mtime < _FRESH_STATUS_S
            return False

    def config(self) -> RunConfig:
        self.require_started()
        return RunConfig(**read_run_config(self.path / CONFIG)[0])

    def resume_advice(self) -> str:
        """Returns what to tell the user about a run that ended without a last checkpoint."""
        with contextlib.suppress(RefusedError):
            if CheckpointFolder(self.path).models():
                return "--resume goes back to the latest checkpoint that it saved."
        return "It saved no checkpoint."

    def publish_address(self, address: str, *, for_robot: bool = False) -> None:
        write_atomically(self.path / (_ROBOT_ADDRESS if for_robot else _ADDRESS), address.encode())

    def address(self, *, for_robot: bool = False) -> str | None:
        """Returns the address at which processes can join the run, if it has published one. A
        real-time run that is yet to be planned may have another, at which it awaits its robot."""
        path = self.path / (_ROBOT_ADDRESS if for_robot else _ADDRESS)
        with reading(path), contextlib.suppress(FileNotFoundError):
            return path.read_text()
        return None

    def append_metrics(self, line: dict[str, Any]) -> None:
        text = strict_json({"format_version": metrics_file.FORMAT_VERSION} | line)
        with writing(self.path / METRICS):
            metrics_file.append_line(self.path / METRICS, text)

    def write_status(self, status: dict[str, Any]) -> None:
        write_status_file(self.path / STATUS, status, durable=False)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_status_file(self.path / SUMMARY, summary, durable=True)
        with writing(self.path / STATUS):
            (self.path / STATUS).unlink(missing_ok=True)

    def summary(self) -> dict[str, Any]:
        """Returns the run's summary, which is empty until the run has ended."""
        return read_status_file(self.path / SUMMARY)

    def last_status(self) -> dict[str, Any]:
        # The summary is read again, in case the run ended between the first two reads.
        return self.summary() or read_status_file(self.path / STATUS) or self.summary()

    def _wait_for_lock(self, fd: int) -> None:
        deadline_s = time.monotonic() + _LOCK_TIMEOUT_S  # `is_live` holds it for an instant
        while not _try_lock(fd, fcntl.LOCK_EX):
            if time.monotonic() >= deadline_s:
                raise RefusedError(
                    f"Another run is using {self.path}. End it, or pass another --run-dir."
                )
            time.sleep(0.01)

    def _remove_address(self) -> None:
        for name in (_ADDRESS, _ROBOT_ADDRESS):
            with contextlib.suppress(OSError):
                (self.path / name).unlink()


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _refusing_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        raise RefusedError(str(error)) from None
    except OSError as error:
        raise RefusedError(
            f"Cannot use {path} as the run's folder: {error.strerror}. Pass another --run-dir."
        ) from None
