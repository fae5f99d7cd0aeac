"""Finds where an environment puts its action masks."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from ringrl.core.action_masks import MASK_KEY
from ringrl.core.errors import RefusedError
from ringrl.core.user_code.loading import parameters_of
from ringrl.envs.wrappers import layers, owner_of

MASK_METHOD = "action_masks"


class MaskPlace(Enum):
    """The places that may hold masks, in order of precedence."""

    INFO = "info['action_mask']"
    PLURAL_INFO = "info['action_masks']"
    OBSERVATION = "observation['action_mask']"
    METHOD = "action_masks()"


INFO_KEYS = {MaskPlace.INFO: MASK_KEY, MaskPlace.PLURAL_INFO: "action_masks"}


def has_mask_method(env: Any) -> bool:
    return getattr(owner_of(MASK_METHOD, layers(env)), MASK_METHOD, None) is not None


def mask_method(env: Any) -> Callable[[], Any]:
    """Returns sb3-contrib's `action_masks()` from the outermost wrapper that has it.

    Some environments have a property or an attribute of that name instead.
    """
    owner = owner_of(MASK_METHOD, layers(env))

    def ask() -> Any:
        found = getattr(owner, MASK_METHOD, None)
        return found() if callable(found) else found

    return ask


def mask_of_agent(env: Any, agent: Any, takes_turns: bool = False) -> Any:
    """Returns one agent's mask.

    PettingZoo does not define `action_masks`, so this accepts a method that takes the agent, or one
    that returns a dict keyed by agent. If agents take turns, a lone mask is the mover's.
    """
    found = getattr(owner_of(MASK_METHOD, layers(env)), MASK_METHOD)
    if callable(found) and parameters_of(found):
        return found(agent)
    if not isinstance(masks := found() if callable(found) else found, Mapping):
        if takes_turns:
            return masks
        raise RefusedError(
            "The environment's action_masks() does not say which agent a mask is for. Have it take "
            "the agent or return a dict by agent, or give each agent's info['action_mask']."
        )
    return masks.get(agent)
