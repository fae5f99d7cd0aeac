"""Keeping a probe within the run's memory budget, though it runs code of unknown size.

There are three guards. RLIMIT_DATA fails any single allocation that is larger than what is left,
before a page of it is touched. A thread measures what the process and its children really hold, and
moves that limit along, so that reserved but untouched address space does not count. A hook refuses
a network as soon as its parameters are declared, if the copies that a run needs would not fit.
"""

import contextlib
import os
import re
import resource
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.quantities import format_size
from ringrl.core.system import machine
from ringrl.core.system.process_memory import tree_bytes, unshared_tree_bytes
from ringrl.core.system.process_tree import descendants
from ringrl.supervisor.jobs import Limits
from ringrl.supervisor.plan.sizes import Raised, TooLargeError, blaming

_STOP = signal.SIGRTMAX - 1
_WATCH_EVERY_S, _TIME_FRACTION, _TIME_FRACTION_WHEN_NEAR = 0.02, 0.03, 0.25
_NEAR_FROM_FRACTION = 1 / 16
_RESERVE_FRACTION, _MOST_RESERVE_BYTES = 1 / 3, 512 << 20
"""The fraction of free memory that a probe leaves unused, and a cap on it. A child process keeps
growing between two measurements, and the guard must act before the kernel's out-of-memory
killer."""
_LEAST_REQUEST_BYTES = 64 << 20
"""Allocations up to this size never fail, since libraries abort if a thread or small buffer
does."""
_LEAST_ROOM_BYTES = 128 << 20
"""A probe always gets this much, so even a --memory-limit that torch alone fills gets a plan."""
_COPIES_OF_WEIGHTS = 6
"""A run holds at least this many: two in an actor, one in the learner, two that are published, and
one that is being saved."""
_ABSURD_FACTOR, _ABSURD_CPU_S, _ABSURD_BYTES = 100, 3.0, 2 << 30
_OUT_OF_MEMORY = re.compile(r"MemoryError|allocate memory|bad_alloc")


class _Stopped(BaseException):
    """Stops a probe. It is not an Exception, which an environment might catch."""


class Guard:
    def __init__(self, limits: Limits) -> None:
        self.doing = "Making the environment"
        """The probe's present activity, with which a refusal's message begins."""
        self.raised: Raised = {}
        """The sizes above their defaults, which a refusal names."""
        self._is_absurd = False
        self._limits = limits
        in_use = tree_bytes(limits.supervisor_pid) + limits.host_bytes
        budget = machine.memory_budget(limits.memory_limit, in_use)
        self._bound = f"is left, as {budget.source} {format_size(budget.size)}"
        room = max(budget.size - in_use, _LEAST_ROOM_BYTES)
        free = machine.free_memory().size
        self._room = min(room, free - min(free * _RESERVE_FRACTION, _MOST_RESERVE_BYTES))
        self._own_at_first = unshared_tree_bytes(os.getpid())
        self._usual_limits = resource.getrlimit(resource.RLIMIT_DATA)
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._cpu_deadline_s = float("inf")
        self._parameter_bytes = 0
        self._refusal: TooLargeError | None = None

    def suspect(self, raised: Raised) -> None:
        """Notes sizes that are above their defaults. A size can be absurd and still fit, as a
        million simulations do. An absurd size gives the probe little time and memory, unless the
        user has allowed more."""
        self.raised |= raised
        self._is_absurd |= max(raised.values(), default=0) >= _ABSURD_FACTOR
        if self._is_absurd and not self._limits.is_patient:
            self._cpu_deadline_s = time.clock_gettime(self._cpu_clock) + _ABSURD_CPU_S
        if self._is_absurd and self._limits.memory_limit is None and self._room > _ABSURD_BYTES:
            self._room, self._bound = _ABSURD_BYTES, "a size this large gets without --memory-limit"
            self._limit_requests(self._room)

    def lift_deadline(self) -> None:
        self._cpu_deadline_s = float("inf")

    @contextlib.contextmanager
    def counting_parameters(self) -> Iterator[None]:
        def count(module: object, name: str, parameter: torch.Tensor) -> None:
            # Default sizes are exempt, since a pretrained model may be loaded to keep only a part.
            if self.raised and not torch.nn.parameter.is_lazy(parameter):
                self._parameter_bytes += parameter.nbytes
                if _COPIES_OF_WEIGHTS * self._parameter_bytes > self._room:
                    raise self._out_of_memory()

        with torch.nn.modules.module.register_module_parameter_registration_hook(count):
            yield

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done,), daemon=True)

        def stop(*_: object) -> None:
            if not done.is_set():
                raise _Stopped

        usual_handler = signal.signal(_STOP, stop)
        with blaming(self.raised):
            try:
                try:
                    self._limit_requests(self._room)
                    watcher.start()
                    yield
                finally:
                    done.set()
                    watcher.join()
            except (Exception, _Stopped) as error:
                self._explain(error)
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, self._usual_limits)
                signal.signal(_STOP, usual_handler)
            if self._refusal:
                raise self._refusal

    def _watch(self, done: threading.Event) -> None:
        wait_s = _WATCH_EVERY_S
        while not self._refusal and not done.wait(wait_s):
            began_s = time.thread_time()
            # The exact figure takes a walk of the page tables, which stalls the probe.
            taken = unshared_tree_bytes(os.getpid(), exact=False) - self._own_at_first
            if is_near := taken > _NEAR_FROM_FRACTION * self._room:
                taken = unshared_tree_bytes(os.getpid()) - self._own_at_first
            self._limit_requests(left := self._room - taken)
            fraction = _TIME_FRACTION_WHEN_NEAR if is_near else _TIME_FRACTION
            wait_s = max(_WATCH_EVERY_S, (time.thread_time() - began_s) / fraction)
            if left < 0:
                self._refusal = self._out_of_memory()
            elif time.clock_gettime(self._cpu_clock) > self._cpu_deadline_s:
                self._refusal = TooLargeError(
                    f"{self.doing} takes too long with a size this large. Lower the size "
                    "below or, if you mean it, pass a longer --step-timeout."
                )
        if self._refusal:
            signal.pthread_kill(threading.main_thread().ident or 0, _STOP)
            for pid in descendants(os.getpid()):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def _limit_requests(self, left: float) -> None:
        if reserved := machine.read_numbers("/proc/self/status").get("VmData"):
            soft, hard = self._usual_limits
            limit = reserved + int(max(left, _LEAST_REQUEST_BYTES))
            limit = limit if soft == resource.RLIM_INFINITY else min(limit, soft)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))

    def _explain(self, error: BaseException) -> NoReturn:
        if self._refusal:
            raise self._refusal from None
        if isinstance(error, RefusedError):
            raise error
        headline = traceback.format_exception_only(error)[-1].strip().splitlines()[0]
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise TooLargeError(f"{self.doing} does not fit in the GPU's memory. {headline}")
        if _OUT_OF_MEMORY.search("".join(traceback.format_exception(error, limit=0))):
            raise self._out_of_memory() from None
        # A shape may overflow, for example.
        if self._is_absurd and not isinstance(error, RingrlError):
            raise TooLargeError(f"{self.doing} failed with {headline}") from None
        raise error

    def _out_of_memory(self) -> TooLargeError:
        way_out = "Lower the size below" if self.raised else "Make it smaller"
        return TooLargeError(
            f"{self.doing} needs more memory than the {format_size(self._room)} that "
            f"{self._bound}. {way_out}, or allow the run more memory."
        )
