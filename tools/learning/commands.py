"""Runs the `ringrl` command in a subprocess."""

import subprocess
import sys

from ringrl.core.errors import RingrlError


def ringrl(*words: object) -> str:
    command = [sys.executable, "-P", "-m", "ringrl", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RingrlError(f"ringrl {' '.join(command[4:])} failed:\n{done.stderr}")
    return done.stdout
