"""Reseeds the random generators in users' code, so that each process draws different numbers.

A generator at the top of a script, in a closure or in `env_kwargs` is copied to every actor with
its state. A generator that a module seeds on import gets the same seed in every actor. Either way,
all actors would draw the same numbers. A generator that an environment creates is left alone.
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

_LEAF_TYPES = frozenset({str, bytes, int, float, bool, type(None), CodeType, FrameType, ModuleType})

_found: list[Generator] = []


def reseed_shared(seed: int) -> None:
    """Reseeds each shared generator from `seed` and its own state, so the user's seed matters."""
    _found[:] = _find()
    for index, generator in enumerate(_found):
        if isinstance(generator, np.random.BitGenerator):
            sequence = np.random.SeedSequence([seed, index, int(generator.random_raw())])
            # This reseeds in place, `spawn` included.
            type(generator).__init__(generator, sequence)
        elif isinstance(generator, random.Random):
            generator.seed(f"{seed} {index} {generator.random()}")
        else:
            draw = torch.randint(2**62, (), generator=generator, device=generator.device)
            sequence = np.random.SeedSequence([seed, index, int(draw)])
            generator.manual_seed(int(sequence.generate_state(1)[0]))


@contextlib.contextmanager
def keeping_shared() -> Iterator[None]:
    """Restores, on exit, the state of the generators that `reseed_shared` last found."""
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
    """Yields the generators reachable from the script's pickled objects and the user's modules.

    The search enters no other module. It skips the global generators, which the caller seeds.
    """
    modules = script_modules.users_modules()
    user_modules = {"__main__", *modules}
    waiting: list[Any] = [*pickled_arguments.loaded, *map(vars, modules.values())]
    global_ones = (vars(np.random.mtrand)["_rand"], vars(random)["_inst"], torch.default_generator)
    seen = set(map(id, (*global_ones, sys.modules)))
    while waiting:
        kind = type(item := waiting.pop())  # `isinstance` could run a proxy object's code.
        if kind in _LEAF_TYPES or id(item) in seen:
            continue
        seen.add(id(item))
        if issubclass(kind, Generator):
            if not issubclass(kind, random.SystemRandom):
                yield item
        elif issubclass(kind, type):
            if vars(item).get("__module__") in user_modules:
                waiting += gc.get_referents(item)
        elif kind is not dict or "__spec__" not in item or item.get("__name__") in user_modules:
            waiting += gc.get_referents(item)
