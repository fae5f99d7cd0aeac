"""Ids that a script registered with Gymnasium: in the run's processes, and in its folder."""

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
"""Of an id's key in a run's `script_state`."""

_LONGEST_STORED = 4096
_NOT_STORED = "given from Python"

_scripts: dict[str, Registration] = {}
_own: dict[str, Registration] = {}
"""What this process's own imports had registered, in the place of the script's."""
_used: list[str] = []


def pack_registry() -> dict[str, bytes | str]:
    """Each registration pickled, or else why it cannot be: that matters only if it is used."""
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
    """The ids whose registrations hold no text and no object, so no secret either."""
    return {
        name
        for name, spec in gymnasium.registry.items()
        if (text := _as_json(_values_of(spec))) and is_stored_whole(without_text(text))
    }


def restore_registry(packed: Mapping[str, bytes | str]) -> None:
    importlib.import_module("ale_py")  # so that its ids count as this process's own
    _scripts.update({name: _Unloaded(name, pickled) for name, pickled in packed.items()})
    warnings.filterwarnings("ignore", ".*Overriding environment")
    _put_back()
    script_modules.after_imports.append(_put_back)  # a module may register its ids as it loads


def own_registry() -> dict[str, Registration]:
    """What this process would have without the script."""
    _put_back()
    return dict(_own)


def used_ids(own: Mapping[str, Registration]) -> dict[str, str]:
    """What a run stores of the script's ids that were used, and that `own` does not have."""
    return {
        PREFIX + name: without_text(_stored_form(_scripts[name]))
        for name in _used
        if name in _scripts
        and (name not in own or _stored_form(own[name]) != _stored_form(_scripts[name]))
    }


@contextlib.contextmanager
def registering(script_state: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Registers a stored run's ids, but for those that the present script has registered anew.
    Gives those that it took."""
    taken, before = {}, {}
    for key, text in script_state.items():
        name = key.removeprefix(PREFIX)
        if name == key or (name in _scripts and not _is_own(name)):
            continue
        _scripts.pop(name, None)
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
    """Gives a checksum in the place of a registration with text among its arguments. That text
    may be a key that the script read from its variables."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        values = json.loads(stored)
        arguments = [each["kwargs"] for each in (values, *values["additional_wrappers"])]
        if any(privacy.texts_in(arguments, depth=_LONGEST_STORED)):
            return _NOT_STORED + privacy.checksum("", stored)
    return stored


class _Unloaded(Registration):
    """Becomes the registration when more than its name is asked for. So a process loads the
    classes and the data of only those ids that it uses."""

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


def _put_back() -> None:
    for name, spec in _scripts.items():
        if (present := gymnasium.registry.get(name)) is not spec:
            _own.update({name: present} if present else {})
            gymnasium.registry[name] = spec


def _is_own(name: str) -> bool:
    return name in _own and _stored_form(_own[name]) == _stored_form(_scripts[name])


def _stored_form(spec: Registration) -> str:
    """JSON, if the command line could make it again, and else a checksum."""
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
