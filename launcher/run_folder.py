"""A run's folder. The supervisor holds a lock in it for exactly as long as it lives."""

import contextlib
import fcntl
import itertools
import json
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringrl.config import RunConfig
from ringrl.errors import RefusedError
from ringrl.files import write_atomically
from ringrl.launcher.config_file import format_config
from ringrl.policy_file import BEST_POLICY, FINAL_POLICY

FORMAT_VERSION = 1
"""Of `metrics.jsonl` and `summary.json`."""

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
_LOCK, _ADDRESS = ".lock", ".address"


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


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
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()

    def require_unused(self) -> None:
        with _refusing_os_errors(self.path):
            for name in (CONFIG, METRICS, SUMMARY, FINAL_POLICY, BEST_POLICY):
                if (self.path / name).exists():
                    raise RefusedError(
                        f"{self.path} already holds a run's {name}. Pass another --run-dir."
                    )

    @contextlib.contextmanager
    def claim(self, config: RunConfig) -> Iterator[None]:
        with _refusing_os_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RefusedError(
                    f"Another run is using {self.path}. Pass another --run-dir."
                ) from None
            self.require_unused()
            write_atomically(self.path / CONFIG, format_config(config).encode())
            try:
                yield
            finally:
                (self.path / _ADDRESS).unlink(missing_ok=True)

    def has_started(self) -> bool:
        return (self.path / CONFIG).exists()

    def is_live(self) -> bool:
        """Ask only once it has started: the test takes the lock for an instant."""
        try:
            with (self.path / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def publish_address(self, address: str) -> None:
        write_atomically(self.path / _ADDRESS, address.encode())

    def address(self) -> str | None:
        """Where the run can be joined."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / _ADDRESS).read_bytes().decode()
        return None

    def append_metrics(self, line: dict[str, Any]) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(strict_json({"format_version": FORMAT_VERSION} | line) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = strict_json({"format_version": FORMAT_VERSION} | summary, indent=2)
        write_atomically(self.path / SUMMARY, text.encode() + b"\n")

    def summary(self) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self.path / SUMMARY).read_bytes()))
        return None


@contextlib.contextmanager
def _refusing_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusedError(
            f"Cannot use {path} as the run's folder: {error.strerror}. Pass another --run-dir."
        ) from None
