"""Plans a trace: which loops and calls to torch will run, and where their temporaries lie."""

from collections import Counter
from typing import Any

import torch

from ringrl.accel.compiler.arena import plan_arena
from ringrl.accel.compiler.blocks import cheapest
from ringrl.accel.compiler.forks import with_forks
from ringrl.accel.compiler.fusion import fuse
from ringrl.accel.compiler.loops import (
    Buffer,
    Call,
    Loop,
    Step,
    View,
    find_nested,
    persistent_buffers,
)
from ringrl.accel.compiler.lowering import Lowering
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.compiler.trimming import narrowed, peeled


class Plan:
    def __init__(self, calls: list[Call], result: Any, target: Target) -> None:
        self.target, self.persistent = target, persistent_buffers(calls, result)
        lowering = Lowering(target)
        for call in calls:
            lowering.add(call)
        self.results = find_nested(View, lowering.current(result))
        steps = narrowed(fuse(lowering.steps, self.results), self.results)
        self.once, others = _split_off_constants(steps)
        parts = [part for step in _with_draws_first(others) for part in peeled(step, target)]
        forms = {step.form: step for step in self.once + parts if isinstance(step, Loop)}
        self.costs = {form: cheapest(loop, target) for form, loop in forms.items()}
        """The fastest way to run each form of loop. Forking and linking both follow it."""
        self.every_run = with_forks(parts, self.costs)
        self.out_of_range = View.new((), torch.bool)
        """A kernel sets this flag when it meets an index that is out of range."""
        kept = [self.out_of_range, *self.results, *(v for step in self.once for v in step.stores)]
        self.offsets, self.arena_bytes = plan_arena(self.every_run, [v.buffer for v in kept])


def _split_off_constants(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Returns the steps whose results are the same in every run, and then the other steps."""
    writers = Counter(view.buffer for step in steps for view in step.stores)
    once, others, constant = list[Step](), list[Step](), set[Buffer]()
    for step in steps:
        stores = [view.buffer for view in step.stores]
        is_constant = (
            stores
            and all(buffer.storage is None and writers[buffer] == 1 for buffer in stores)
            and all(view.buffer in constant for view in step.loads)
            and not (isinstance(step, Call) and step.is_random)
        )
        (once if is_constant else others).append(step)
        constant.update(stores if is_constant else ())
    return once, others


def _with_draws_first(steps: list[Step]) -> list[Step]:
    """Moves random draws to the front. Loops evict torch's code from the caches, so calls to torch
    are cheaper when they run together."""
    draws, written = [], set[Buffer]()
    for step in steps:
        if isinstance(step, Call) and step.is_random:
            if any(v.buffer.storage is not None or v.buffer in written for v in step.loads):
                break  # This draw cannot move, and later draws must not overtake it.
            draws.append(step)
        written.update(view.buffer for view in step.stores)
    return draws + [step for step in steps if not any(step is draw for draw in draws)]
