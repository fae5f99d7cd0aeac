"""A process's sign of life: two words of shared memory that whoever started it reads.

It costs too little to matter in any loop, and shows a hang in C code, which holds up any thread
that might have sent a message. In a process that nobody watches, it goes nowhere.
"""

import enum
import mmap

SIZE = 16
BEATS, STAGES = range(2)


class Stage(enum.IntFlag):
    """How far a process has come. None is ever taken back."""

    STEPPING = 1
    """It has made its environments, so from now on `--step-timeout` applies."""
    WARM = 2
    """It has done real work, so from now on growth in its memory is news."""
    PRODUCTIVE = 4
    """It has made something that outlives it: committed rows, or a snapshot of new updates."""


_words = memoryview(bytearray(SIZE)).cast("q")


def attach(fd: int) -> None:
    global _words
    _words = memoryview(mmap.mmap(fd, SIZE)).cast("q")


def beat() -> None:
    _words[BEATS] += 1


def reach(stage: Stage) -> None:
    _words[STAGES] |= stage.value
    beat()
