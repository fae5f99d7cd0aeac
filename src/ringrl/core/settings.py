"""`--set KEY=VALUE`, applied to the frozen dataclass of an algorithm or of Atari.

A field's annotation decides how its text is parsed. Besides the types in `_PARSERS`, it may be a
Literal, a union, or a class with a `parse` classmethod that reverses `str`.
"""

import dataclasses
import operator
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, partial
from types import SimpleNamespace, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ringrl.core.config import flag_keys, storable, unknown_option
from ringrl.core.errors import RefusedError
from ringrl.core.quantities import parse_count, parse_number, parse_switch

Settings = TypeVar("Settings")

ATARI_PREFIX = "atari."
_LIMITS = {
    "above": operator.gt,
    "at least": operator.ge,
    "below": operator.lt,
    "at most": operator.le,
}


class _Unset(Enum):
    FROM_PRESET = "FROM_PRESET"

    def __repr__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("This setting has no value yet. Read it from agent.with_preset(env).")


FROM_PRESET: Any = _Unset.FROM_PRESET
"""The value of an agent's setting that the user left out, until the environment is known.

It is a value of its own so that `dataclasses.replace` can pass it on like any other."""


def setting(
    default: Any = FROM_PRESET,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Any:
    """Declares a field of an agent, with its limits. Without a default, the preset gives one."""
    limits = zip(_LIMITS, (above, at_least, below, at_most), strict=True)
    given = {words: limit for words, limit in limits if limit is not None}
    return dataclasses.field(default=default, metadata={"limits": given})


def require_limits(settings: object) -> None:
    """Refuses a value outside the limits that `setting` declared, in this class or in a base."""
    kind: type = type(settings)
    for (name, allowed), is_within in _limits_of(kind).items():
        require(settings, allowed, is_within, name)


@cache
def _limits_of(kind: type) -> dict[tuple[str, str], Callable[[Any], bool]]:
    """Each test of a field's limits, by the field's name and the limits in words."""
    tests: dict[tuple[str, str], Callable[[Any], bool]] = {}
    for base in kind.__mro__:
        for name, field in vars(base).get("__dataclass_fields__", {}).items():
            if limits := field.metadata.get("limits"):
                allowed = " and ".join(f"{words} {limit:,}" for words, limit in limits.items())
                tests[name, allowed] = partial(_is_within, limits)
    return tests


def _is_within(limits: Mapping[str, float], value: Any) -> bool:
    return value is FROM_PRESET or all(_LIMITS[words](value, at) for words, at in limits.items())


def _parse_counts(value: object) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else str(value).strip("[]() ,").split(",")
    try:
        return tuple(parse_count(item) for item in items)
    except ValueError:
        raise ValueError("whole numbers above 0, such as 256,256") from None


def parse_names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(dict.fromkeys(filter(None, (str(item).strip() for item in items))))


def _parse_choice(choices: tuple[object, ...], value: object) -> object:
    for choice in choices:
        if str(choice).lower() == str(value).lower():
            return choice
    raise ValueError(" or ".join(map(str, choices)))


_PARSERS: dict[object, Callable[[object], object]] = {
    bool: parse_switch,
    int: partial(parse_count, least=0),
    float: parse_number,
    str: str,
    tuple[int, ...]: _parse_counts,
    tuple[str, ...]: parse_names,
    type(None): partial(_parse_choice, (None,)),
}


def _parse_setting(key: str, kind: Any, value: object) -> object:
    if get_origin(kind) in (Union, UnionType):
        allowed = []
        # `str` goes last, because it accepts any value.
        for member in sorted(get_args(kind), key=lambda member: member is str):
            try:
                return _parse_setting(key, member, value)
            except ValueError as error:
                allowed.append(str(error))
        raise ValueError(", or ".join(allowed))
    if get_origin(kind) is Literal:
        return _parse_choice(get_args(kind), value)
    if parse := _PARSERS.get(kind) or getattr(kind, "parse", None):
        return parse(value)
    raise RefusedError(
        f"The setting {key} is a {kind}, but a setting must be a bool, an int, a float, a str or "
        "a tuple of ints or of strs."
    )


def _type_of(settings: Any, name: str) -> Any:
    """The field's annotation, or its value's type if the annotation cannot be evaluated.

    That happens when the annotation names something that is imported only for type checking."""
    field = settings.__dataclass_fields__[name]
    modules = (sys.modules.get(kind.__module__) for kind in type(settings).__mro__)
    names = ChainMap(*(vars(module) for module in modules if module))
    try:
        alone = SimpleNamespace(__annotations__={name: field.type})
        return get_type_hints(alone, {}, names)[name]
    except NameError:
        return type(getattr(settings, name))


def split_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits `--set` into the algorithm's settings and Atari's."""
    atari = {key: value for key, value in given.items() if key.startswith(ATARI_PREFIX)}
    return {key: value for key, value in given.items() if key not in atari}, atari


def list_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(settings))
    return {prefix + name: storable(getattr(settings, name)) for name in names}


def apply_settings(defaults: Settings, given: Mapping[str, Any], prefix: str = "") -> Settings:
    known = list_settings(defaults, prefix)
    changes = {}
    for key, value in given.items():
        if key not in known:
            raise unknown_option("setting", key, flag_keys(), known)
        name = key.removeprefix(prefix)
        if value == known[key] and getattr(defaults, name) is not FROM_PRESET:
            continue
        try:
            changes[name] = _parse_setting(key, _type_of(defaults, name), value)
        except ValueError as allowed:
            raise RefusedError(f"--set {key} got {value!r}, but takes {allowed}.") from None
    return dataclasses.replace(defaults, **changes)  # type: ignore[type-var]


def require(
    settings: object, allowed: str, holds: Callable[[Any], bool], *names: str, prefix: str = ""
) -> None:
    """Refuses the first of the named settings for which `holds` is false."""
    for name in names:
        if not holds(value := getattr(settings, name)):
            raise RefusedError(f"--set {prefix}{name} got {value!r}, but must be {allowed}.")
