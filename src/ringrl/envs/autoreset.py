"""Finds a vector environment's autoreset mode, and detects when its behaviour contradicts it.

- Disabled: an ended environment is reset only on request.
- Same step: it is reset at once. The step returns the next episode's first observation, and puts
  the final observation in the info.
- Next step: the following step resets it and ignores its action. The stream is idle in that step.
"""

import contextlib
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick
from ringrl.envs.wrappers import layers

_SUSPECT_ENDS = 10
"""A buffer counts as overwritten after this many truncations whose final observation equals the
next episode's first."""


def declared_mode(env: Any) -> AutoresetMode:
    """Returns the autoreset mode, from the attribute if there is one and else from the metadata.

    In some Gymnasium versions vector environments share their metadata, so making one changes what
    the others declare.
    """
    if isinstance(mode := getattr(layers(env)[-1], "autoreset_mode", None), AutoresetMode):
        return mode
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (AttributeError, KeyError, ValueError):
        raise RefusedError(
            f"The vector environment, a {type(env).__name__}, does not say when it resets an ended "
            "episode. Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None


def wrong_mode(mode: AutoresetMode, symptom: str) -> RingrlError:
    return RingrlError(
        f"The vector environment's metadata['autoreset_mode'] is {mode.name}, but {symptom}. Its "
        "transitions would join two episodes. Declare the mode that it has, or correct it."
    )


class OverwrittenFinals:
    """Detects an environment that reuses its observation buffer, so a reset overwrites the final
    observation. The only symptom is a final observation that equals the next episode's first.

    If one member can be made in this process, it is tested directly. Otherwise the symptom must
    appear many times in a row. Only truncations count, since many environments return a placeholder
    on termination, where no target reads it.
    """

    def __init__(self, space: Space, vector: Any) -> None:
        # A Discrete value is a plain number, which cannot be overwritten.
        self._suspect_ends = {path: 0 for path, leaf in space.leaves() if leaf.shape}
        self._make_member = next(iter(getattr(vector, "env_fns", ())), None)

    @property
    def is_undecided(self) -> bool:
        return bool(self._suspect_ends)

    def judge(self, before: Array, final: Array, first: Array, is_terminated: bool) -> None:
        """Checks one episode's end, from its last two observations and the next episode's first."""
        for path in list(self._suspect_ends):
            if not np.array_equal(pick(final, path), pick(first, path)):
                del self._suspect_ends[path]
            elif not np.array_equal(pick(final, path), pick(before, path)):
                self._suspect_ends[path] += not is_terminated
                is_reused = self._is_reused(path)
                if is_reused is False:
                    del self._suspect_ends[path]
                elif is_reused or self._suspect_ends[path] >= _SUSPECT_ENDS:
                    raise overwritten(part_name(path))

    def _is_reused(self, path: PartPath) -> bool | None:
        """Tests a new member for buffer reuse.

        Returns None if no member can be made, or if the test fails, as it may when its random
        action is masked.
        """
        with contextlib.suppress(Exception):
            if self._make_member:
                with contextlib.closing(self._make_member()) as env:
                    env.reset()
                    stepped = pick(env.step(env.action_space.sample())[0], path)
                    first = pick(env.reset()[0], path)
                    return bool(stepped is first or np.shares_memory(stepped, first))
        self._make_member = None
        return None


def overwritten(part: str) -> RingrlError:
    return RingrlError(
        f"The vector environment's final {part} (info['final_obs'] or 'terminal_observation') is "
        "the next episode's first one: resetting has overwritten its array. Have the environment "
        "return a copy, or use next-step autoreset."
    )
