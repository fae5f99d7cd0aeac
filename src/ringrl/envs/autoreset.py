"""When a vector environment resets an ended episode, and the signs that it does something else.

disabled    when it is asked to
same step   at once. It returns the new observation, and has the final one in its info
next step   in the step after, whose action it ignores. The stream sits that step out
"""

import contextlib
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick
from ringrl.envs.wrappers import layers

_SUSPECT_ENDS = 10
"""So many truncations in a row that end just where the next episode begins are no coincidence."""


def declared_mode(env: Any) -> AutoresetMode:
    """Gymnasium's own vector environments go by an attribute. In some of its versions they share
    their metadata, so that making one changes what the others declare."""
    if isinstance(mode := getattr(layers(env)[-1], "autoreset_mode", None), AutoresetMode):
        return mode
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (AttributeError, KeyError, ValueError):
        raise RefusedError(
            f"The vector environment, a {type(env).__name__}, does not say when it resets an ended "
            "episode. Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None


def wrong_mode(mode: AutoresetMode, sign: str) -> RingrlError:
    return RingrlError(
        f"The vector environment's metadata['autoreset_mode'] is {mode.name}, but {sign}. Its "
        "transitions would join two episodes. Declare the mode that it has, or correct it."
    )


class OverwrittenFinals:
    """An environment that reuses its observation's array overwrites the final observation as it
    resets. From outside, that shows only as a final observation that is the next first one.

    Where a member can be made in this process, that settles it. Otherwise it takes many such ends
    in a row, and only truncations count: many environments give a placeholder at a termination,
    and no target reads it.
    """

    def __init__(self, space: Space, vector: Any) -> None:
        # A Discrete's value is a plain number, which nothing can overwrite.
        self._suspect_ends = {path: 0 for path, leaf in space.leaves() if leaf.shape}
        self._make_member = next(iter(getattr(vector, "env_fns", ())), None)

    @property
    def is_undecided(self) -> bool:
        return bool(self._suspect_ends)

    def judge(self, before: Array, final: Array, first: Array, is_terminated: bool) -> None:
        """Takes an episode's last two observations, and the first of the next."""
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
        """None if it cannot be tried. The trial's random action may be a forbidden one."""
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
