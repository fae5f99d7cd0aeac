"""Compiles the kernels on two cores, at the first start after an install or an upgrade."""

import contextlib
import importlib
import os
from collections.abc import Iterator

from ringrl.core.system import machine
from ringrl.shm.kernel import Int, kernel

_FOR_THE_HELPER = (
    *("ringrl.shm.priorities", "ringrl.agents.muzero.tree"),
    *("ringrl.shm.packets", "ringrl.learner.sampler"),
)
"""These modules have about half of the kernels. The last two also need the ring's own kernels,
which the other process has cached by then."""


@kernel(Int, allocates=False)
def _canary(number: int) -> int:
    """This kernel's cache key changes whenever the others' do, so it shows if they are cached."""
    return number


@contextlib.contextmanager
def compiling_on_two_cores() -> Iterator[None]:
    """Lets a child fill numba's cache while the block imports. The block compiles whatever the
    child has not reached, so a failed child costs only time. No thread may be running."""
    stats = _canary.stats  # type: ignore[attr-defined]
    if stats.cache_hits or not stats.cache_path or machine.available_cores() < 2:
        yield
        return
    if not (helper := os.fork()):
        try:
            for name in _FOR_THE_HELPER:
                importlib.import_module(name)
        finally:
            os._exit(0)
    importlib.import_module("ringrl.shm.writer")
    yield
    os.waitpid(helper, 0)
