"""Giving each process its own draws from the random generators that users' code shares.

A generator at the top of a script, in a closure or in `env_kwargs` is copied to every actor with
its state. One that a module seeds is made anew in each, with the same seed. Either way, all the
actors would draw the same numbers. A generator that an environment makes for itself is left alone.
"""

import contextlib
import gc
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from ringrl.core.user_code import pickled_arguments, script_modules

Generator = np.random.BitGenerator | random.Random | torch.Generator

_HOLD_NONE = frozenset({str, bytes, int, float, bool, type(None), CodeType, FrameType, ModuleType})

_found: list[Generator] = []


def reseed_shared(seed: int) -> None:
    """Each new seed also depends on the generator's own state, so a user's seed still counts."""
    _found[:] = _find()
    for index, generator in enumerate(_found):
        if isinstance(generator, np.random.BitGenerator):
            sequence = np.random.SeedSequence([seed, index, int(generator.random_raw())])
            type(generator).__init__(generator, sequence)  # in place, and for `spawn` too
        elif isinstance(generator, random.Random):
            generator.seed(f"{seed} {index} {generator.random()}")
        else:
            draw = torch.randint(2**62, (), generator=generator, device=generator.device)
            sequence = np.random.SeedSequence([seed, index, int(draw)])
            generator.manual_seed(int(sequence.generate_state(1)[0]))


@contextlib.contextmanager
def keeping_shared() -> Iterator[None]:
    """Undoes the block's draws from the generators that `reseed_shared` last found."""
    with contextlib.ExitStack() as undo:
        for generator in _found:
            if isinstance(generator, np.random.BitGenerator):
                undo.callback(setattr, generator, "state", generator.state)
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
            else:
                undo.callback(generator.set_state, generator.get_state())
        yield


def _find() -> Iterator[Generator]:
    """Follows references from what the script sent and from users' modules, but into no other
    module. The global generators are left out, since the caller seeds those."""
    modules = script_modules.users_modules()
    homes = {"__main__", *modules}
    waiting: list[Any] = [*pickled_arguments.loaded, *map(vars, modules.values())]
    global_ones = (vars(np.random.mtrand)["_rand"], vars(random)["_inst"], torch.default_generator)
    seen = set(map(id, (*global_ones, sys.modules)))
    while waiting:
        kind = type(item := waiting.pop())  # `isinstance` would run a proxy's own code
        if kind in _HOLD_NONE or id(item) in seen:
            continue
        seen.add(id(item))
        if issubclass(kind, Generator):
            if not issubclass(kind, random.SystemRandom):
                yield item
        elif issubclass(kind, type):
            if vars(item).get("__module__") in homes:
                waiting += gc.get_referents(item)
        elif kind is not dict or "__spec__" not in item or item.get("__name__") in homes:
            waiting += gc.get_referents(item)
