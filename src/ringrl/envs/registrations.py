"""Carries the Gymnasium ids that a script registered to the run's processes and its folder."""

import contextlib
import dataclasses
import importlib
import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import WrapperSpec, parse_env_id

from ringrl.core.errors import RefusedError
from ringrl.core.user_code import pickled_arguments, privacy, script_modules
from ringrl.core.user_code.loading import importable_name

PREFIX = "the id "
"""The prefix of an id's key in a run's `script_state`."""

_LONGEST_STORED = 4096
_NOT_STORED = "given from Python"

_script_ids: dict[str, Registration] = {}
_own: dict[str, Registration] = {}
"""The registrations from this process's own imports that the script's have replaced."""
_used: list[str] = []


def pack_registry() -> dict[str, bytes | str]:
    """Pickles each registration. One that fails gets its error, which is raised only on use."""
    packed: dict[str, bytes | str] = {}
    for name, spec in gymnasium.registry.items():
        points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
        names = [p[9:] for p in points if isinstance(p, str) and p.startswith("__main__:")]
        in_main = {n: v for n, v in vars(sys.modules["__main__"]).items() if n in names}
        try:
            packed[name] = pickled_arguments.dumps(f"The id {name}", (spec, in_main))
        except RefusedError as error:
            packed[name] = str(error)
    return packed


def plain_ids() -> set[str]:
    """Returns the ids whose registrations hold no strings or objects, and hence no secrets."""
    return {
        name
        for name, spec in gymnasium.registry.items()
        if (text := _as_json(_values_of(spec))) and is_stored_whole(without_text(text))
    }


def restore_registry(packed: Mapping[str, bytes | str]) -> None:
    importlib.import_module("ale_py")  # This makes the Atari ids count as this process's own.
    _script_ids.update({name: _LazyRegistration(name, pickled) for name, pickled in packed.items()})
    warnings.filterwarnings("ignore", ".*Overriding environment")
    _apply_script_ids()
    script_modules.after_imports.append(_apply_script_ids)  # An import may register its ids again.


def own_registry() -> dict[str, Registration]:
    """Returns the registrations that this process would have without the script."""
    _apply_script_ids()
    return dict(_own)


def used_ids(own: Mapping[str, Registration]) -> dict[str, str]:
    """Returns the `script_state` entries of the script's used ids that differ from `own`."""
    return {
        PREFIX + name: without_text(_stored_form(_script_ids[name]))
        for name in _used
        if name in _script_ids
        and (name not in own or _stored_form(own[name]) != _stored_form(_script_ids[name]))
    }


@contextlib.contextmanager
def registering(script_state: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Temporarily registers a stored run's ids, and yields the entries that it registered.

    An id that the current script has registered again is skipped.
    """
    taken, before = {}, {}
    for key, text in script_state.items():
        name = key.removeprefix(PREFIX)
        if name == key or (name in _script_ids and not _is_own(name)):
            continue
        _script_ids.pop(name, None)
        taken[key], before[name] = text, gymnasium.registry.get(name)
        gymnasium.registry[name] = _from_stored_form(name, text)
    try:
        yield taken
    finally:
        for name, spec in before.items():
            gymnasium.registry.pop(name, None)
            gymnasium.registry.update({name: spec} if spec else {})


def without_ids(script_state: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in script_state.items() if not key.startswith(PREFIX)}


def is_stored_whole(text: str) -> bool:
    return text.startswith("{")


def without_text(stored: str) -> str:
    """Replaces a stored registration with a checksum if any of its arguments is a string.

    The string may be an API key that the script read from an environment variable.
    """
    with contextlib.suppress(ValueError, TypeError, KeyError):
        values = json.loads(stored)
        arguments = [each["kwargs"] for each in (values, *values["additional_wrappers"])]
        if any(privacy.texts_in(arguments, depth=_LONGEST_STORED)):
            return _NOT_STORED + privacy.checksum("", stored)
    return stored


class _LazyRegistration(Registration):
    """A registration that is unpickled when anything but its name is first accessed.

    Each process therefore loads the classes and data of only the ids that it uses.
    """

    def __init__(self, name: str, pickled: bytes | str) -> None:
        self.id, self._pickled = name, pickled
        self.namespace, self.name, self.version = parse_env_id(name)

    def __getattribute__(self, attribute: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if attribute not in ("id", "namespace", "name", "version", "__class__"):
            if isinstance(state["_pickled"], str):
                raise RefusedError(state["_pickled"])
            spec, in_main = pickled_arguments.loads(state["_pickled"])
            pickled_arguments.loaded.append((spec, in_main))
            vars(sys.modules["__main__"]).update(in_main)
            state.clear()
            state.update(vars(spec))
            self.__class__ = Registration  # type: ignore[assignment]
            _used.append(spec.id)
        return object.__getattribute__(self, attribute)


def _apply_script_ids() -> None:
    for name, spec in _script_ids.items():
        if (present := gymnasium.registry.get(name)) is not spec:
            _own.update({name: present} if present else {})
            gymnasium.registry[name] = spec


def _is_own(name: str) -> bool:
    return name in _own and _stored_form(_own[name]) == _stored_form(_script_ids[name])


def _stored_form(spec: Registration) -> str:
    """Returns JSON if the command line could recreate the registration, or else a checksum."""
    values = _values_of(spec)
    return _as_json(values) or pickled_arguments.shortened(
        _NOT_STORED + pickled_arguments.fingerprint(values)[0]
    )


def _values_of(spec: Registration) -> dict[str, Any]:
    values = {f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init}
    del values["id"], values["vector_entry_point"]
    if callable(spec.entry_point):
        values["entry_point"] = importable_name(spec.entry_point) or spec.entry_point
    values["additional_wrappers"] = [vars(wrapper) for wrapper in spec.additional_wrappers]
    return values


def _as_json(values: dict[str, Any]) -> str | None:
    if pickled_arguments.survives_json(values, _LONGEST_STORED) and "__main__:" not in str(values):
        return json.dumps(values)
    return None


def _from_stored_form(name: str, text: str) -> Registration:
    def refuse(**_: object) -> NoReturn:
        raise RefusedError(
            f"The script that trained this run registered {name} with code, text or data of its "
            "own, which a run's folder does not store. From Python, register it again before "
            "calling ringrl.train or ringrl.evaluate. On the command line, pass --env "
            "FILE.py:NAME, with an id that the file registers, or with a class or a function in "
            "it and its --env-kwargs."
        )

    if not is_stored_whole(text):
        return Registration(name, refuse)
    try:
        values = json.loads(text)
        wrappers = tuple(WrapperSpec(**wrapper) for wrapper in values["additional_wrappers"])
        return Registration(name, **values | {"additional_wrappers": wrappers})
    except (ValueError, TypeError, KeyError) as error:
        raise RefusedError(
            f"{name} under script_state in config.toml is damaged: {error}"
        ) from None
