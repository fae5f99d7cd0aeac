"""A run's output: a live panel on a terminal, plain lines anywhere else, and the log files."""

import contextlib
import logging.handlers
import os
import re
import time
from collections import deque
from pathlib import Path
from typing import TextIO

from ringrl.core.quantities import format_duration
from ringrl.core.user_code import privacy

PLAIN_LINE_EVERY_S = 10.0
LOG_BYTES = 4 << 20
"""The size at which a log is rotated. Its `.1` file keeps as much again."""
_WARNINGS_REMEMBERED = 1000
_WAITING_AFTER_S = 6.0
_WAITING_EVERY_S = 60.0
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes control characters, so users' text cannot move the cursor or retitle the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


class _Log(logging.handlers.RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Stays silent. A full disk is reported once elsewhere, without a traceback for each
        line."""


class Console:
    def __init__(self, stream: TextIO, *, quiet: bool = False) -> None:
        self.quiet = quiet
        """Whether only warnings are printed. The logs still get everything."""
        self.shows_progress = True
        """This is turned off in a notebook, which has its own progress bar."""
        self._stream = stream
        self._warned: deque[str] = deque(maxlen=_WARNINGS_REMEMBERED)
        self._is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._panel_lines = 0
        self._next_plain_line_s = 0.0
        self._told_waiting_s: dict[str, float] = {}
        self._early_log: deque[str] = deque(maxlen=_WARNINGS_REMEMBERED)
        self._run_log: logging.Handler | None = None
        self._output_log: logging.Handler | None = None

    def open_logs(self, folder: Path) -> None:
        self._run_log, self._output_log = (
            _Log(folder / name, "a", LOG_BYTES, 1, "utf-8", True, "backslashreplace")
            for name in ("run.log", "output.log")
        )
        while self._early_log:
            _append(self._run_log, self._early_log.popleft())

    def say(self, text: str) -> None:
        if not self.quiet:
            self._print(text)
        self.log(text)

    def warn(self, text: str, *, once: bool = False) -> None:
        if once and text in self._warned:
            return
        self._warned.append(text)
        self._print(f"Warning: {text}")
        self.log(f"Warning: {text}")

    def log(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {privacy.hide(text)}"
        if self._run_log is None:
            self._early_log.append(line)
        _append(self._run_log, line)

    def record_output(self, name: str, data: bytes) -> None:
        """Logs a worker's output. It is never printed, so it cannot bury the display."""
        lines = data.decode(errors="replace").splitlines()
        _append(self._output_log, "\n".join(f"[{name}] {line}" for line in lines))

    def waiting(self, purpose: str, waited_s: float) -> None:
        """Call it repeatedly while waiting. During a long wait, it periodically prints
        `purpose`."""
        now_s = time.monotonic()
        told_s = self._told_waiting_s.get(purpose, -_WAITING_EVERY_S)
        if waited_s >= _WAITING_AFTER_S and now_s - told_s >= _WAITING_EVERY_S:
            self._told_waiting_s[purpose] = now_s
            self.say(f"Waiting ({format_duration(waited_s)}) for {purpose}")

    def show_progress(self, panel: list[str], line: str) -> None:
        if self._is_terminal and self.shows_progress and not self.quiet:
            columns = 80
            with contextlib.suppress(OSError):
                columns = os.get_terminal_size(self._stream.fileno()).columns or columns
            # A line that wrapped could not be erased.
            text = "".join(printable(row)[: columns - 1] + "\n" for row in panel)
            self._write(self._erase_panel() + text)
            self._panel_lines = len(panel)
        if time.monotonic() >= self._next_plain_line_s:
            self._next_plain_line_s = time.monotonic() + PLAIN_LINE_EVERY_S
            (self.log if self._is_terminal or not self.shows_progress else self.say)(line)

    def keep_panel(self) -> None:
        self._panel_lines = 0

    def _print(self, text: str) -> None:
        self._write(self._erase_panel() + printable(text) + "\n")

    def _erase_panel(self) -> str:
        lines, self._panel_lines = self._panel_lines, 0
        return f"\x1b[{lines}F\x1b[J" if lines else ""

    def _write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Nobody is reading any more. The run goes on, and its logs have everything.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _append(log: logging.Handler | None, text: str) -> None:
    if log is not None:
        log.emit(logging.makeLogRecord({"msg": text}))
