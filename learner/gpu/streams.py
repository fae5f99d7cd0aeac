"""The learner's interface to CUDA: pinned memory, and ordered work on three streams.

No call here waits for the GPU, except an event's `synchronize`.
"""

from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ringrl.learner.gpu.cuda_driver import Driver, Kernel


class Event(Protocol):
    def synchronize(self) -> None: ...


class Streams(Protocol):
    """Updates run on the main stream. Batches come in on a second stream. Weights go out on a
    third, so that a copy which waits for its update does not hold up a batch."""

    @property
    def device(self) -> torch.device: ...

    def driver(self) -> Driver: ...

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies on the main stream."""

    def record_event(self) -> Event:
        """Returns an event that completes after all the main stream's work so far."""

    def follow(self, event: Event) -> None:
        """Makes the main stream's later work wait for the event."""

    def copy_in(self, target: Tensor, source: Tensor) -> Event: ...

    def launch_in(self, kernel: Kernel, *arguments: int) -> Event: ...

    def copy_out(self, target: Tensor, source: Tensor) -> Event:
        """Copies after all the main stream's work so far. Any thread may wait for the event."""


class _EventForAnyThread(NamedTuple):
    """Selects the device before it waits. A new thread's device is GPU 0, where its first CUDA call
    could open an unwanted context."""

    event: Event
    device_index: int

    def synchronize(self) -> None:
        torch.cuda.set_device(self.device_index)
        self.event.synchronize()


class CudaStreams:
    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", self._index)
        self._inward = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._outward = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def driver(self) -> Driver:
        return Driver(self._index)

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record_event(self) -> Event:
        return cast(Event, torch.cuda.current_stream(self._index).record_event())

    def follow(self, event: Event) -> None:
        torch.cuda.current_stream(self._index).wait_event(event)  # type: ignore[arg-type]

    def copy_in(self, target: Tensor, source: Tensor) -> Event:
        return self._copy_on(self._inward, target, source)

    def launch_in(self, kernel: Kernel, *arguments: int) -> Event:
        kernel(self._inward.cuda_stream, *arguments)
        return cast(Event, self._inward.record_event())

    def copy_out(self, target: Tensor, source: Tensor) -> Event:
        self._outward.wait_event(self.record_event())  # type: ignore[arg-type]
        return _EventForAnyThread(self._copy_on(self._outward, target, source), self._index)

    def _copy_on(self, stream: torch.cuda.Stream, target: Tensor, source: Tensor) -> Event:
        with torch.cuda.stream(stream):
            self.copy(target, source)
        return cast(Event, stream.record_event())


def streams_of(device: str) -> Streams | None:
    return None if device == "cpu" else CudaStreams(torch.device(device))
