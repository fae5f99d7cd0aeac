"""The memory in which a learner leaves its state for its successor."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringrl.shm.memory import reserve
from ringrl.shm.snapshot import SnapshotMemory, snapshot_memory_bytes

PLANNED = 10_000


@contextlib.contextmanager
def reserved():
    fd = reserve("test-snapshot", snapshot_memory_bytes(PLANNED), may_grow=True)
    try:
        yield fd, SnapshotMemory(fd)
    finally:
        os.close(fd)


def whole(memory, size):
    memory.read_into(data := bytearray(size), 0)
    with pytest.raises(ValueError, match="has only"):
        memory.read_into(bytearray(1), size)
    return data


def failing_after(data):
    yield data
    raise KeyError


@given(st.lists(st.tuples(st.integers(1, 5 * PLANNED), st.booleans()), max_size=12))
def test_the_last_finished_snapshot_is_whole_whatever_was_begun_after_it(writes):
    with reserved() as (_, memory):
        last, first_bytes = b"", memory.reserved_bytes
        for number, (size, finishes) in enumerate(writes, 1):
            data = bytes([number]) * size
            expected_bytes = memory.reserved_bytes + memory.growth_for(size)
            with contextlib.suppress(KeyError):
                memory.write(size, [data[:7], data[7:]] if finishes else failing_after(data))
                last = data
            assert (whole(memory, len(last)), memory.is_empty) == (last, not last)
            assert memory.reserved_bytes == expected_bytes
        largest = max((size for size, _ in writes), default=0)
        assert memory.reserved_bytes <= max(first_bytes, 4 * largest)


@given(st.lists(st.integers(1, PLANNED), max_size=12))
def test_snapshots_of_the_planned_size_never_grow_the_memory(sizes):
    with reserved() as (_, memory):
        for size in sizes:
            memory.write(size, [bytes(size)])
        assert memory.reserved_bytes == snapshot_memory_bytes(PLANNED)


KILLED_WRITER = """
import os, sys
from ringrl.shm.snapshot import SnapshotMemory

def pieces():
    yield b"torn"
    os.kill(os.getpid(), 9)

SnapshotMemory(int(sys.argv[1])).write(5, pieces())
"""


def test_a_writer_that_is_killed_leaves_the_snapshot_before():
    with reserved() as (fd, memory):
        for data in (b"first", b"other"):  # one in each half
            memory.write(5, [data])
            writer = subprocess.run([sys.executable, "-c", KILLED_WRITER, str(fd)], pass_fds=[fd])
            assert (writer.returncode, whole(memory, 5)) == (-signal.SIGKILL, data)
        memory.set_hidden(True)
        with pytest.raises(KeyError):
            memory.write(5, failing_after(b"torn"))
        assert (memory.is_empty, memory.is_hidden) == (True, True)
        memory.set_hidden(False)
        assert whole(memory, 5) == b"other"
        memory.clear()
        assert memory.is_empty
