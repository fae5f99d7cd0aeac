"""All that the learner asks of CUDA: pinned memory, and work in order on three streams.

No call here waits for the GPU. Only an event's `synchronize` does.
"""

from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ringrl.learner.gpu.cuda_driver import Driver, Kernel


class Event(Protocol):
    def synchronize(self) -> None: ...


class Streams(Protocol):
    """Updates run on the main stream. Batches come in on a second, and weights go out on a third,
    where they hold up no batch while they wait for their update."""

    @property
    def device(self) -> torch.device: ...

    def driver(self) -> Driver: ...

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def copy(self, target: Tensor, source: Tensor) -> None:
        """On the main stream."""

    def record_event(self) -> Event:
        """Passes when the main stream has done all that it has been given so far."""

    def follow(self, event: Event) -> None:
        """Holds the main stream's later work back until the event has passed."""

    def copy_in(self, target: Tensor, source: Tensor) -> Event: ...

    def launch_in(self, kernel: Kernel, *arguments: int) -> Event: ...

    def copy_out(self, target: Tensor, source: Tensor) -> Event:
        """After all that the main stream has been given so far. Any thread may wait for it."""


class _EventForAnyThread(NamedTuple):
    """A new thread's device is GPU 0, where its first call to CUDA could open a context."""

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
