"""Many Arm kernels have pages of 16 or 64 KiB, to which every mapping must be aligned."""

import sys

import pytest

from runs import COUNTING, CUT_CHECKER

LARGE_PAGES = """
import mmap
mmap.PAGESIZE = 65536
from ringrl.core.system import libc

def checked(address, size, protection, flags, fd, offset, real=libc.mmap):
    assert offset % mmap.PAGESIZE == 0, "such a kernel would refuse this offset"
    return real(address, size, protection, flags, fd, offset)

libc.mmap = checked
import ringrl.__main__
"""


@pytest.mark.slow
def test_a_run_resumes_on_a_machine_with_larger_pages_and_back(ringrl):
    flags = f"{COUNTING} {CUT_CHECKER} --serial --replay-capacity 2000"
    ringrl(f"train {flags} --steps 1500").exits()
    words = ["train", "--run-dir", "run", "--resume", "--steps", "5000"]
    ringrl.start([sys.executable, "-c", LARGE_PAGES, *words], cold=True).exits()
    assert ringrl("train --resume --steps 5500").exits().summary["env_steps"] >= 5500
