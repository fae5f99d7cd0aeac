"""Decoding windows on the GPU, straight from the ring.

A GPU learns from images many times faster than a CPU core can decode them, and about as fast as the
bus can carry them. So the host only locates each window, and only compressed rows cross the bus.
"""

import contextlib
import weakref
from importlib import resources
from typing import Any

import numpy as np
from torch import Tensor

from ringrl.core.spaces import Array
from ringrl.learner.gpu.cuda_driver import Driver, DriverError, Kernel
from ringrl.learner.gpu.streams import Event, Streams
from ringrl.learner.ledger import Ledger
from ringrl.learner.sampler import Sample, Sampler
from ringrl.shm.layout import WORD_BYTES, as_words
from ringrl.shm.windows import SPAN_WORDS, locate

LEAST_BATCH_BYTES = 1 << 18
"""A smaller batch is decoded on the host, which takes a small part of even the fastest update."""

_WARPS = 32
_MOST_BLOCKS = 16
"""A thread block that waits for the bus slows the update's work on the same multiprocessor. So the
kernel uses few thread blocks, and large ones."""


class Spans(Sample):
    """A sample that holds each window's location in the ring, in place of its rows."""

    def _window_dtype(self) -> np.dtype[Any]:
        return np.dtype((np.int64, (SPAN_WORDS,)))


class Locator(Sampler):
    """A sampler that fills Spans, and leaves the decoding to the GPU."""

    def read(self) -> None:
        locate(
            self._ledger.blocks,
            self._committed_rows,
            self._rows_per_block,
            self._replay.past,
            self._replay.lookahead,
            self._slots,
            self.sample.windows,
            self.sample.steps,
            self.sample.terminated,
        )


def load_kernel(driver: Driver) -> Kernel:
    source = resources.files("ringrl.shm").joinpath("codec.cu").read_text()
    return driver.load(source, "decode_windows", _WARPS)


class GpuDecoder:
    def __init__(self, ledger: Ledger, sample: Sample, streams: Streams) -> None:
        """Raises DriverError if this GPU cannot read the ring."""
        driver = streams.driver()
        self._streams, self._kernel = streams, load_kernel(driver)
        address = driver.pin(ledger.blocks)
        self.close = weakref.finalize(self, _unpin, driver, ledger.blocks)
        self.close.atexit = False
        other_words = (sample.memory.nbytes - sample.windows.nbytes) // WORD_BYTES
        ring = address, ledger.blocks.shape[1], ledger.layout.shape.rows_per_block
        self._constants = *ring, *as_words(sample.windows).shape, other_words
        self._grid = min(-(-len(sample.windows) // _WARPS), _MOST_BLOCKS)

    def decode(self, sample: Tensor, spans: Tensor) -> Event:
        """Decodes the windows that the pinned `spans` locate into `sample`, on the inward
        stream."""
        arguments = sample.data_ptr(), spans.data_ptr(), *self._constants
        return self._streams.launch_in(self._kernel, self._grid, *arguments)


def _unpin(driver: Driver, blocks: Array) -> None:
    with contextlib.suppress(DriverError):  # an earlier fault on the GPU is the error to report
        driver.unpin(blocks)
