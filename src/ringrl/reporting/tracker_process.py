"""The process of one tracker. It reads lines of JSON: the curves' points, then the summary."""

import contextlib
import importlib
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringrl.core.errors import refuse_newer_format
from ringrl.core.system.files import write_atomically
from ringrl.reporting.sharing import shared_flags, shared_status
from ringrl.reporting.tracker_clients import CLIENTS, without_credentials
from ringrl.reporting.trackers import NOTE
from ringrl.storage.config_file import read_config
from ringrl.storage.damage import set_aside
from ringrl.storage.tensorboard import Scalars

FORMAT_VERSION = 1
"""The version of `wandb.json` and `mlflow.json`. Their `run_id` lets a resumed run continue the
same curves."""

_ORPHAN_PATIENCE_S = 3.0


def main(name: str, folder: Path) -> None:
    # A scheduler signals every process of a job. This process must still send the summary.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    try:
        _track(name, folder)
    except Exception as error:
        _note("ended", f"failed: {_describe(error)}")
    _note("ended")


def _track(name: str, folder: Path) -> None:
    library = importlib.import_module(name)
    flags, id_file = read_config(folder / "config.toml"), folder / f"{name}.json"
    client = CLIENTS[name](library, folder.resolve(), shared_flags(flags), _stored_id(id_file))
    with contextlib.suppress(OSError):
        stored = {"format_version": FORMAT_VERSION, "run_id": client.run_id}
        write_atomically(id_file, json.dumps(stored).encode())
    _note("started", client.description)

    summary, has_failed = {"status": "failed"}, False
    for messages in _batches():
        try:
            client.log([Scalars(*message) for message in messages if isinstance(message, list)])
            _note("alive")
        except Exception as error:  # the tracker's server may recover
            if not has_failed:
                _note("failed", f"misses some points: {_describe(error)}")
            has_failed = True
        if isinstance(messages[-1], dict):
            summary = messages[-1]
            break
    client.finish(shared_status(summary, flags))


def _stored_id(path: Path) -> str | None:
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION)
        return str(stored["run_id"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        kept = set_aside(path)
        _note("failed", f"begins a new run, since its id cannot be read from {kept.name}")
        return None


def _batches() -> Iterator[list[Any]]:
    """Yields all pending messages at once, so that a slow server gets fewer, larger requests."""
    unfinished = b""
    while data := os.read(0, 1 << 15):
        *lines, unfinished = (unfinished + data).split(b"\n")
        if lines:
            yield list(map(json.loads, lines))


def _note(kind: str, text: str = "") -> None:
    with contextlib.suppress(BrokenPipeError):
        # The text is cut short, because only a short write to a pipe is atomic.
        os.write(1, NOTE + json.dumps([kind, text[:300]]).encode() + b"\n")


def _describe(error: Exception) -> str:
    with contextlib.suppress(BrokenPipeError):
        trace = "".join(traceback.format_exception(error))
        print(without_credentials(trace), end="", file=sys.stderr)  # for output.log
    return without_credentials(" ".join(str(error).split())) or type(error).__name__


def _end_with_the_supervisor() -> None:
    poll = select.poll()
    poll.register(0, select.POLLHUP)
    poll.poll()
    time.sleep(_ORPHAN_PATIENCE_S)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
