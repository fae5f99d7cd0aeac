"""Hides a run's possible secrets before its flags go into a report or to a tracker.

The environment's arguments and the script's state may hold keys and passwords. Their names are
shown. Their values are hidden, and so are their checksums, which could confirm a guessed value.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

from ringrl.core.config import Flags
from ringrl.core.user_code import pickled_arguments, privacy, variables

HIDDEN = "hidden"
_KWARGS = ("env_kwargs", "eval_env_kwargs")

Label = Callable[[str, Any], str]
"""A function from a name and its value to the text that replaces the value."""


class Numbering:
    """Labels the different values of one name as "hidden 1", "hidden 2" and so on."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {}

    def __call__(self, name: str, value: Any) -> str:
        numbers = self._numbers.setdefault(name, {})
        return f"{HIDDEN} {numbers.setdefault(json.dumps(value), len(numbers) + 1)}"


def shared_flags(flags: Flags, label: Label = lambda name, value: HIDDEN) -> Flags:
    def share(name: str, value: Any) -> Any:
        flag, _, key = name.partition(".")
        is_kwarg = flag in _KWARGS and key not in flags.get("show_kwarg", ())
        if key and (is_kwarg or flag == "script_state"):
            return label(name, value)
        if isinstance(value, dict):
            return {inner: share(f"{flag}.{key or inner}", item) for inner, item in value.items()}
        if isinstance(value, list):
            return [share(name, item) for item in value]
        if pickled_arguments.is_reference(value) and privacy.CHECKSUM.search(value):
            number = label(bare := without_checksum(value), value).removeprefix(HIDDEN)
            return bare + (number if number != " 1" else "")
        return value

    return {name: share(name, value) for name, value in flags.items()}


def without_checksum(reference: str) -> str:
    is_reference = pickled_arguments.is_reference(reference)
    return privacy.CHECKSUM.sub("", reference) if is_reference else reference


def shared_status(status: dict[str, Any], flags: Flags) -> dict[str, Any]:
    """Hides the environment's arguments in error messages. `gymnasium.make` quotes them."""
    hidden = {
        f"{flag}.{name}": value
        for flag in _KWARGS
        for name, value in hidden_kwargs(flags.get(flag) or {}, flags.get("show_kwarg", ())).items()
    }

    def hide(value: Any) -> Any:
        return privacy.hide(value, hidden) if isinstance(value, str) else value

    restarts = [each | {"reason": hide(each["reason"])} for each in status.get("restarts", [])]
    return status | {"error": hide(status.get("error")), "restarts": restarts}


def hidden_kwargs(kwargs: dict[str, Any], shown: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in shown}


def task_state(script_state: dict[str, str]) -> dict[str, str]:
    """Drops the environment variables that the task did not read, such as the choice of a GPU."""
    return {key: v for key, v in script_state.items() if not v.endswith(variables.NOT_READ)}
