"""A process's heartbeat: two words of shared memory, which the process that started it reads.

A beat is cheap enough for any loop. Its absence also reveals a hang in C code, which would block a
thread that sent messages. In a process that nobody watches, beats go to private memory.
"""

import enum
import mmap

SIZE = 16
BEATS, STAGES = range(2)


class Stage(enum.IntFlag):
    """The stages that a process has reached. A stage is never cleared."""

    STEPPING = 1
    """The process has made its environments, so `--step-timeout` applies from now on."""
    WARM = 2
    """The process has done real work, so any further growth in its memory may be a leak."""
    PRODUCTIVE = 4
    """The process has made something that outlives it: committed rows, or a newer snapshot."""
    REAL_TIME = 8
    """The process may hold hardware, so it gets `ROBOT_PATIENCE_S` to close that before a kill."""
    NOT_TO_RESTART = 16
    """The process has begun to make hardware that only the user may have made again."""


ROBOT_PATIENCE_S = 10.0


_words = memoryview(bytearray(SIZE)).cast("q")


def attach(fd: int) -> None:
    global _words
    _words = memoryview(mmap.mmap(fd, SIZE)).cast("q")


def beat() -> None:
    _words[BEATS] += 1


def reach(stage: Stage) -> None:
    _words[STAGES] |= int(stage)
    beat()
