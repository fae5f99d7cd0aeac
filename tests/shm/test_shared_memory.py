"""Reserving shared memory and mapping it."""

import errno
import os
import platform
import re
from pathlib import Path

import numpy as np
import pytest

from ringrl.core.system import libc
from ringrl.shm import memory
from ringrl.shm.memory import HUGE_PAGE_BYTES, PAGE_BYTES, BlockMappings, map_bytes, reserve

RAGGED_BYTES = 4 * HUGE_PAGE_BYTES + 3 * PAGE_BYTES


def kernel_makes_huge_pages():
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    is_allowed = "THP_enabled:\t1" in Path("/proc/self/status").read_text()
    return release >= (6, 1) and is_allowed and "[deny]" not in setting.read_text()


def refuse_huge_pages(monkeypatch, code):
    def refuse(address, size):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(libc, "make_huge_pages", refuse)


def check_reserved_in_full(size):
    fd = reserve("test", size)
    assert os.fstat(fd).st_blocks * 512 == os.fstat(fd).st_size == size
    assert os.pread(fd, size, 0) == bytes(size)
    for other in (0, 2 * size):
        with pytest.raises(PermissionError):
            os.ftruncate(fd, other)
    os.close(fd)


@pytest.mark.parametrize("size", [PAGE_BYTES, HUGE_PAGE_BYTES, RAGGED_BYTES])
def test_the_memory_is_reserved_in_full_and_cannot_be_resized(size):
    check_reserved_in_full(size)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOMEM, errno.EAGAIN])
def test_small_pages_are_used_where_the_kernel_refuses_huge_ones(monkeypatch, code):
    refuse_huge_pages(monkeypatch, code)
    check_reserved_in_full(RAGGED_BYTES)


def test_the_search_for_huge_pages_ends_at_its_deadline(monkeypatch):
    monkeypatch.setattr(memory, "_HUGE_PAGES_TIMEOUT_S", -1)
    monkeypatch.setattr(libc, "make_huge_pages", lambda *_: pytest.fail("it went on"))
    check_reserved_in_full(RAGGED_BYTES)


@pytest.mark.skipif(not kernel_makes_huge_pages(), reason="this kernel gives no huge pages")
def test_a_mapping_from_any_offset_has_huge_pages(monkeypatch):
    make = libc.make_huge_pages

    def make_or_skip(address, size):
        try:
            make(address, size)
        except OSError as error:
            if error.errno != errno.EINVAL:
                pytest.skip(f"no huge page is free: {error}")
            raise

    monkeypatch.setattr(libc, "make_huge_pages", make_or_skip)
    fd = reserve("test-huge", RAGGED_BYTES)
    mapped = map_bytes(fd, PAGE_BYTES, RAGGED_BYTES - PAGE_BYTES, writable=False, whole=True)
    smaps = Path("/proc/self/smaps").read_text()
    (kib,) = re.findall(r"test-huge.*?ShmemPmdMapped: +(\d+)", smaps, re.DOTALL)
    assert int(kib) * 1024 == 3 * HUGE_PAGE_BYTES  # the first lacks a small page
    assert not mapped.any()
    os.close(fd)


@pytest.mark.parametrize("offset", [0, PAGE_BYTES, HUGE_PAGE_BYTES + PAGE_BYTES])
def test_a_mapping_lasts_until_its_last_view_is_gone(offset):
    fd = reserve("test-range", RAGGED_BYTES)
    stored = np.random.default_rng(0).bytes(RAGGED_BYTES)
    os.pwrite(fd, stored, 0)
    view = map_bytes(fd, offset, 2 * HUGE_PAGE_BYTES, writable=False)[1:]
    os.close(fd)
    assert view.tobytes() == stored[offset + 1 : offset + 2 * HUGE_PAGE_BYTES]
    assert "test-range" in Path("/proc/self/maps").read_text()
    del view
    assert "test-range" not in Path("/proc/self/maps").read_text()


def test_a_writer_reaches_only_the_block_that_it_maps():
    fd = reserve("test-mappings", 8 * PAGE_BYTES)
    mappings = BlockMappings(fd, 1, PAGE_BYTES)
    for block in range(8):
        mappings.map_block(0, block * PAGE_BYTES)
        mappings.words[0] = block
    stored = np.frombuffer(os.pread(fd, 8 * PAGE_BYTES, 0), np.int64).reshape(8, -1)
    assert (stored == np.arange(8)[:, None]).all()
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        (line,) = (line for line in maps if "test-mappings" in line)
    begin, end = (int(address, 16) for address in line.split()[0].split("-"))
    assert end - begin == PAGE_BYTES
    os.close(fd)
