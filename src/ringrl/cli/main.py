"""The entry point of the `ringrl` command."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from ringrl.cli.arguments import parse_arguments
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.system.files import writing
from ringrl.core.warning_route import route_warnings
from ringrl.reporting.console import Console, printable


class _StandardOutput(io.FileIO):
    def write(self, data: Any, /) -> int:
        rest = memoryview(data)
        with writing("the standard output"):
            while rest:
                rest = rest[super().write(rest) :]
        return len(data)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except RingrlError as error:
        with contextlib.suppress(OSError):
            print(printable(str(error)), file=sys.stderr)
        return error.exit_code


def _run(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    if not sys.platform.startswith("linux"):
        raise RefusedError(
            f"ringrl needs Linux, and this is {sys.platform}. Run it in WSL or in a container."
        )
    from ringrl.core.system.signals import Interrupted, StopSignals

    signals = StopSignals()
    try:
        _guard_streams()
        route_warnings(partial(Console(sys.stderr).warn, once=True))
        from ringrl.cli import commands

        commands.run(arguments, signals)
    except Interrupted as interruption:
        if arguments.command in ("train", "learner") and not signals.has_checkpoint:
            raise RingrlError("The run was stopped before it began, so it saved nothing.") from None
        return interruption.exit_code
    return 0


def _guard_streams() -> None:
    """Makes a failed write to stdout a one-line error, and keeps files off descriptors 0 to 2.

    If the command started with a standard stream closed, the next file opened would take its
    number.
    """
    while (fd := os.open(os.devnull, os.O_RDONLY)) <= 2:  # Writes to it still fail.
        os.set_inheritable(fd, True)
    os.close(fd)
    if sys.stdout is sys.__stdout__:
        encoding = getattr(sys.stdout, "encoding", None)
        sys.stdout = io.TextIOWrapper(_StandardOutput(1, "w", False), encoding, write_through=True)
    sys.stderr = sys.stderr or io.TextIOWrapper(io.FileIO(2, "w", False), write_through=True)
