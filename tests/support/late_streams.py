"""Worst-case CUDA streams, simulated on a CPU: nothing runs until something waits on it."""

import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ringrl.learner.gpu.cuda_driver import DriverError

HAS_COMPILER = shutil.which("c++") is not None


@functools.cache
def compile_for_cpu(source, lanes, warps):
    header = Path(__file__).with_name("warp.h")
    with tempfile.TemporaryDirectory() as folder:
        options = f"-xc++ -O1 -shared -fPIC -pthread -DLANES={lanes} -DWARPS={warps}".split()
        command = ["c++", *options, "-include", header, "-o", f"{folder}/kernel.so", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


class CpuDriver:
    def __init__(self, lanes):
        self.lanes = lanes

    def load(self, source, name, warps):
        if not (self.lanes and HAS_COMPILER):
            raise DriverError("There is no driver.")
        library = compile_for_cpu(source, self.lanes, warps)

        def run_lane(blocks, arguments, lane):
            for block, warp in itertools.product(range(blocks), range(warps)):
                library.become(blocks, block, warp, lane)
                library[name](*map(ctypes.c_int64, arguments))

        def launch(_, blocks, *arguments):
            library.begin_warp()
            with ThreadPoolExecutor(self.lanes) as threads:
                list(threads.map(functools.partial(run_lane, blocks, arguments), range(self.lanes)))

        return launch

    def pin(self, memory):
        return memory.ctypes.data

    def unpin(self, memory):
        pass


class Stream:
    def __init__(self, lock):
        self.lock, self.queue, self.given, self.done = lock, deque(), 0, 0

    def give(self, work):
        with self.lock:
            self.queue.append(work)
            self.given += 1

    def run_until(self, place):
        with self.lock:
            while self.done < place:
                self.queue.popleft()()
                self.done += 1


class Event:
    def __init__(self, stream):
        self.stream, self.place = stream, stream.given

    def synchronize(self):
        self.stream.run_until(self.place)


class LateStreams:
    device = torch.device("cpu")

    def __init__(self, catching_up=False, lanes=1):
        """`catching_up` keeps the main stream level with the host, for real updates. A warp has
        `lanes` threads; with none, no kernel of ours can run."""
        lock = threading.RLock()
        self.main, self.inward, self.outward = (Stream(lock) for _ in range(3))
        self.catching_up, self.lanes = catching_up, lanes

    def driver(self):
        return CpuDriver(self.lanes)

    def pinned(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def launch(self, kernel):
        self.main.give(kernel)
        if self.catching_up:
            self.record_event().synchronize()

    def copy(self, target, source):
        self.launch(lambda: target.copy_(source))

    def record_event(self):
        return Event(self.main)

    def copy_in(self, target, source):
        self.inward.give(lambda: target.copy_(source))
        return Event(self.inward)

    def launch_in(self, kernel, *arguments):
        self.inward.give(lambda: kernel(None, *arguments))
        return Event(self.inward)

    def copy_out(self, target, source):
        self.outward.give(self.record_event().synchronize)
        self.outward.give(lambda: target.copy_(source))
        return Event(self.outward)

    def follow(self, event):
        self.launch(event.synchronize)
