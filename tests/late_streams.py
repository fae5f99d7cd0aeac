"""CUDA's streams on a CPU, at their most awkward: nothing is copied until something must wait."""

import threading
from collections import deque

import torch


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

    def __init__(self, catching_up=False):
        """`catching_up` keeps the main stream level with the host, for real updates."""
        lock = threading.RLock()
        self.main, self.aside, self.catching_up = Stream(lock), Stream(lock), catching_up

    def pinned(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def launch(self, kernel):
        self.main.give(kernel)
        if self.catching_up:
            self.mark().synchronize()

    def copy(self, target, source):
        self.launch(lambda: target.copy_(source))

    def mark(self):
        return Event(self.main)

    def copy_aside(self, pairs, after):
        if after is not None:
            self.aside.give(after.synchronize)
        self.aside.give(lambda: [target.copy_(source) for target, source in pairs])
        return Event(self.aside)

    def follow(self, event):
        self.launch(event.synchronize)
