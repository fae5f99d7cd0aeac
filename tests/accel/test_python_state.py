"""Python state that a replay would freeze is an obstacle, wherever it lives."""

import argparse
import array
import ctypes
import datetime
import enum
import functools
import itertools
import logging
import os
import queue
import random
import threading
import time
import uuid
import weakref
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ringrl.accel import capture
from ringrl.accel.capture import Captured


def scaling(state, step):
    """The result ignores what `step` returns, so comparing two traces would not find its state."""
    return lambda x: x * (1 if step(state) is not ... else 2)


def said_of(function, calls=4):
    said, x = [], torch.ones(3, requires_grad=True)
    captured = Captured(function, on_obstacle=said.append)
    for _ in range(calls):
        captured(x)
    assert bool(said) != bool(captured.replay)
    return " ".join(said)


class Plain:
    calls = 0

    def count(self):
        self.calls += 1

    def count_in_class(self):
        Plain.calls += 1

    def count_by_name(self, name="s"):
        setattr(self, f"call{name}", getattr(self, f"call{name}") + 1)


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    count = Plain.count


def counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


global_calls = 0


def count_globally(_):
    global global_calls
    global_calls += 1


def count_in_a_default(_, seen=[]):  # noqa: B006
    seen.append(0)


def draw_after_a_local_import(_):
    import numpy

    return numpy.random.rand()


def in_a_thread(state):
    (thread := threading.Thread(target=state.count)).start()
    thread.join()


def deep(levels):
    return [deep(levels - 1)] if levels else Plain()


CHANGING = {
    "attribute": (Plain(), Plain.count, "Plain.calls"),
    "class attribute": (Plain(), Plain.count_in_class, "Plain.calls"),
    "computed name": (Plain(), Plain.count_by_name, "Plain.calls"),
    "slot": (Slotted(), Slotted.count, "Slotted.calls"),
    "closure": (counter(), lambda count: count(), "`calls`"),
    "global": (None, count_globally, "`global_calls`"),
    "default": (None, count_in_a_default, "defaults of count_in_a_default"),
    "deep": (deep(8), lambda nest: nest[0][0][0][0][0][0][0][0].count(), "Plain.calls"),
    "weak": (weakref.ref(kept := Plain()), lambda ref: ref().count(), "Plain.calls"),
    "list": ([], lambda seen: seen.append(None), "`state`"),
    "deque": (deque([1, 2]), deque.rotate, "`state`"),
    "dict": (Counter(), lambda seen: seen.update("a"), "`state`"),
    "numpy array": (np.zeros(1), lambda table: table.__iadd__(1), "`state`"),
    "array": (array.array("i", [1, 2]), array.array.reverse, "`state`"),
    "generator": ((1 for _ in range(99)), next, "generator"),
    "iterator": (iter([1] * 99), next, "list_iterator"),
    "iterator's method": (itertools.count().__next__, lambda tick: tick(), "count"),
    "partial": (functools.partial(next, iter(range(99))), lambda tick: tick(), "range_iterator"),
    "numpy's generator": (np.random.default_rng(0), lambda rng: rng.random(), "`state`"),
    "numpy's global generator": (None, draw_after_a_local_import, "np.random"),
    "a new generator": (None, lambda _: np.random.default_rng().random(), "urandom"),
    "random": (None, lambda _: random.uniform(0, 1), "Random.random"),
    "clock": (None, lambda _: time.process_time(), "time.process_time"),
    "clock in a partial": (functools.partial(time.time), lambda now: now(), "time.time"),
    "date": (None, lambda _: datetime.datetime.now(), "datetime.now"),
    "uuid": (None, lambda _: uuid.uuid4(), "urandom"),
    "file": (Path(os.devnull), Path.read_text, "calls "),
    "C function": (ctypes.CDLL(None).rand, lambda draw: draw(), "_FuncPtr"),
    "queue": (queue.Queue(), queue.Queue.empty, "lock"),
    "thread": (Plain(), in_a_thread, "_thread"),
}


@pytest.mark.parametrize("name", CHANGING)
def test_state_that_may_change_is_named(name):
    state, step, words = CHANGING[name]
    assert words in said_of(scaling(state, step))


def test_a_hook_in_the_backward_pass_is_watched():
    weight, count = torch.ones(3, requires_grad=True), counter()
    weight.register_hook(lambda gradient: count())
    assert "`calls`" in said_of(lambda x: torch.autograd.grad((x * weight).sum(), weight))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torchscript_module_cannot_be_shown_to_stay_the_same():
    assert "TorchScript" in said_of(scaling(torch.jit.script(nn.ReLU()), lambda module: module))


class Keeping(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.register_buffer("saved", torch.zeros(3))
        self.latest, self.keep = torch.zeros(3), keep

    def forward(self, x):
        return self.keep(self, x.detach() * 2)


def keeps_a_mean(self, x):
    self.latest = self.latest * 0.9 + x
    return self.latest


def keeps_results(self, x):
    self.latest = {"all": [x], "normal": torch.distributions.Normal(x, x, validate_args=False)}
    return self.latest["normal"].entropy()


def test_a_result_may_be_kept_unless_it_is_read_later_or_saved():
    assert not said_of(Keeping(keeps_results))
    assert "does not do the same" in said_of(Keeping(keeps_a_mean))
    assert "Keeping.saved" in said_of(Keeping(lambda self, x: setattr(self, "saved", x)))
    assert "from numpy" in said_of(Keeping(lambda self, x: x + torch.from_numpy(np.ones(3))))


Mode = enum.Enum("Mode", ["FAST"])
CONSTANT = {
    "settings": (argparse.Namespace(all={"path": Path(), "dtype": torch.half}), lambda s: s.all),
    "unused generator": (np.random.default_rng(0), lambda rng: rng),
    "date": ({"made": datetime.date(2000, 1, 1)}, lambda settings: settings["made"]),
    "enum": (Mode.FAST, lambda mode: mode is Mode.FAST),
    "numpy": (np.ones(3), lambda table: np.sqrt(np.prod(table))),
    "cached": (functools.lru_cache(lambda: 1), lambda table: table()),
    "passing iterators": ([1, 2], lambda all: sum(a for a, _ in zip(all, itertools.count()))),
    "logging": (logging.getLogger("test"), lambda logger: logger.debug("step")),
}


@pytest.mark.parametrize("name", CONSTANT)
def test_state_that_stays_the_same_is_no_obstacle(name):
    assert not said_of(scaling(*CONSTANT[name]))


class Annealed:
    offset = 0

    def __init__(self):
        self.scale, self.parts, self.table, self.act = 1, [1.0], np.ones(1), torch.neg
        self.weight, self.unread, self.layer = torch.ones(3), 0, nn.LeakyReLU()

    def __call__(self, x):
        factor = self.scale * self.parts[0] * float(self.table[0])
        return self.layer(self.act(x * self.weight)) * factor + self.offset


FROM_OUTSIDE = {
    "scale": lambda state: setattr(state, "scale", 2),
    "parts": lambda state: state.parts.insert(0, 2.0),
    "table": lambda state: state.table.fill(2),
    "weight": lambda state: setattr(state, "weight", state.weight * 2),
    "act": lambda state: setattr(state, "act", torch.exp),
    "negative_slope": lambda state: setattr(state.layer, "negative_slope", 0.5),
    "attributes": lambda state: setattr(state, "offset", 2),
}


@pytest.mark.parametrize("name", FROM_OUTSIDE)
@pytest.mark.parametrize("is_rare", [False, True])
def test_a_change_between_calls_reaches_the_very_next_one(name, is_rare, monkeypatch):
    monkeypatch.setattr(capture, "_CALLS_WORTH_A_CAPTURE", 5 if is_rare else 50)
    function, said, x = Annealed(), [], torch.ones(3)
    captured = Captured(function, on_obstacle=said.append)
    for function.unread in range(12):
        if function.unread == 6:
            assert captured.replay
            (thread := threading.Thread(target=FROM_OUTSIDE[name], args=[function])).start()
            thread.join()
        torch.testing.assert_close(captured(x), function(x))
    assert bool(captured.replay) == is_rare
    assert [name in reason for reason in said] == ([] if is_rare else [True])
