"""`--set KEY=VALUE`, applied to the frozen dataclass of an algorithm or of Atari.

A field's annotation says how its text is read. Besides the types in `_PARSERS`, it may be a
Literal, a union, or a class with a `parse` classmethod that reads back what `str` makes of it.
"""

import dataclasses
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ringrl.core.config import flag_keys, storable, unknown_option
from ringrl.core.errors import RefusedError
from ringrl.core.quantities import parse_count, parse_number, parse_switch

Settings = TypeVar("Settings")

ATARI_PREFIX = "atari."


def _parse_counts(value: object) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else str(value).strip("[]() ,").split(",")
    try:
        return tuple(parse_count(item) for item in items)
    except ValueError:
        raise ValueError("whole numbers above 0, such as 256,256") from None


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
    type(None): partial(_parse_choice, (None,)),
}


def _parse_setting(key: str, kind: Any, value: object) -> object:
    if get_origin(kind) in (Union, UnionType):
        allowed = []
        for member in sorted(get_args(kind), key=lambda member: member is str):  # takes anything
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
        "a tuple[int, ...]."
    )


def _type_of(settings: Any, name: str) -> Any:
    """Its default's, if the annotation names something that is only imported for type checking."""
    field = settings.__dataclass_fields__[name]
    modules = (sys.modules.get(kind.__module__) for kind in type(settings).__mro__)
    names = ChainMap(*(vars(module) for module in modules if module))
    try:
        alone = SimpleNamespace(__annotations__={name: field.type})
        return get_type_hints(alone, dict(names))[name]
    except NameError:
        return type(getattr(settings, name))


def split_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The algorithm's settings, and Atari's."""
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
        if value == known[key]:
            continue
        name = key.removeprefix(prefix)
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
