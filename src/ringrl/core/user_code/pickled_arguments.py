"""Sends code and arguments that were passed from Python to a run's processes.

This is ringrl's only use of pickle. The pickle never holds transitions or weights, and is never
stored: it lives in a memfd that only the run's own processes receive. In place of each object, the
config holds a reference such as "<python env>:Corridor".
"""

import contextlib
import itertools
import json
import os
import re
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from ringrl.core.errors import RefusedError
from ringrl.core.system import libc
from ringrl.core.user_code import library_defaults, privacy

_REFERENCE = re.compile(r"<python (.+?)>:(.*?)(?:#[0-9a-f]{5,8})?", re.DOTALL)

SCRIPT_STATE = "script state"
"""The key of the `ScriptState`, which each process restores before it loads any other object."""

loaded: list[Any] = []
"""The code, arguments and registrations that this process has unpickled from the script."""

_objects: dict[str, Any] = {}
_pickled: dict[str, bytes] = {}


def _pickler() -> Any:
    # The import is lazy, so that the algorithms need only torch, numpy and numba.
    import cloudpickle

    return cloudpickle


def reference_to(key: str, value: Any) -> str:
    """Returns the config's reference to `value`.

    Its checksum lets a resumed run detect a change.
    """
    named = value.func if isinstance(value, partial) else value
    name = getattr(named if callable(named) else None, "__name__", type(value).__name__)
    return shortened(f"<python {key}>:{name}{fingerprint(value)[0]}")


def shortened(text: str) -> str:
    """Replaces the fingerprint at the end of `text` with a checksum that is safe to store.

    A closure may hold a password, and a CRC could be solved for it.
    """
    return re.sub(r"#[0-9a-f]{8}$", lambda found: privacy.checksum("", found[0]), text)


def fingerprint(value: Any) -> tuple[str, int]:
    """Returns a CRC such as "#1a2b3c4d", and the approximate size of the value's pickle.

    Equal values have the same CRC in every process. The CRC is empty if the value cannot be
    pickled.
    """

    class Checksum:
        crc = size = 0

        def write(self, data: Any) -> None:
            view = data.raw() if hasattr(data, "raw") else memoryview(data)
            self.crc, self.size = zlib.crc32(view, self.crc), self.size + view.nbytes

    stable = type("Stable", (_pickler().Pickler,), {"persistent_id": staticmethod(_stable_form)})
    try:
        with warnings.catch_warnings(action="ignore"):
            stable(checksum := Checksum(), protocol=5).dump(value)
    except Exception:
        return "", 0
    return f"#{checksum.crc:08x}", checksum.size


def _stable_form(item: Any) -> bytes | None:
    """Returns a stable stand-in for an item that would pickle differently in each process.

    The bytes are always a new object, because pickle memoises by identity.
    """
    kind = type(item)
    text: str
    if kind is str:
        text = item
    elif issubclass(kind, type):  # A class defined in the script is pickled with a random id.
        text = f"{item.__module__}.{item.__qualname__}"
        for name, value in vars(item).items() if item.__module__ == "__main__" else ():
            if type(value) is FunctionType:
                text += name + code_text(value.__code__)
            elif type(value) in (bool, int, float):
                text += f"{name}{value}"
    elif kind is CodeType:
        text = code_text(item)
    elif kind in (set, frozenset):
        text = repr(sorted(fingerprint(member) for member in item))
    # A generator's state often comes from the clock.
    elif kind.__name__ in ("Generator", "RandomState", "Random"):
        text = kind.__name__
    # Sampling from a Gymnasium space changes its generator.
    elif kind is dict and "_np_random" in item and "_shape" in item:
        text = fingerprint({key: item[key] for key in item if key != "_np_random"})[0]
    elif kind.__name__ == "TypedStorage":  # A tensor's storage is pickled with its address.
        return bytes(sys.modules["torch"].ByteTensor(item.untyped().cpu()).numpy().data)
    else:
        return None
    return text.encode(errors="backslashreplace")


def code_text(code: CodeType) -> str:
    """Describes code without its file and line numbers, which differ between notebook cells."""
    constants = [_stable_form(constant) or constant for constant in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def survives_json(value: Any, longest: int) -> bool:
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return len(text) <= longest and repr(json.loads(text)) == repr(value)


def is_reference(value: object) -> bool:
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def name_if_missing(value: object) -> str | None:
    """Returns the name of the object that `value` refers to, if this process did not receive it."""
    match = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return match[2] if match and match[1] not in {*_objects, *_pickled} else None


def look_up(reference: str) -> Any:
    match = _REFERENCE.fullmatch(reference)
    assert match is not None
    key, name = match.groups()
    # Unpickling is lazy, so that the learner never loads an environment's data.
    if key in _pickled:
        _objects[key] = loads(_pickled.pop(key))
        loaded.append(_objects[key])
    if key not in _objects:
        raise RefusedError(
            f"This run's {key} ({name}) was given from Python, and code is not stored in a run's "
            f"folder. Pass {key.partition('.')[0]}= again, to ringrl.train or ringrl.load_policy."
        )
    return _objects[key]


def dumps(what: str, value: Any) -> bytes:
    try:
        return _pickler().dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise RefusedError(
            f"{what} cannot be sent to the actors: {error}. Open files, locks and connections "
            "must be made inside the factory, not captured by it."
        ) from error


def loads(data: bytes) -> Any:
    with library_defaults.users():  # Unpickling may import the user's modules.
        return _pickler().loads(data)


def pack(objects: Mapping[str, Any]) -> int:
    """Pickles the objects and `sys.path` into a memfd, and returns its descriptor for `unpack`."""
    pickled = {key: dumps(key, value) for key, value in objects.items()}
    fd = libc.memfd_create("ringrl-code")
    with open(fd, "wb", closefd=False) as file:
        _pickler().dump(([os.path.realpath(folder) for folder in sys.path], pickled), file)
    return fd


def for_other_machines(fd: int, used: Collection[str]) -> bytes:
    """Returns what `pack` wrote, keeping only the `used` parts of the script's state."""
    folders, pickled = _read(fd)
    if SCRIPT_STATE in pickled:
        pickled[SCRIPT_STATE] = dumps(SCRIPT_STATE, loads(pickled[SCRIPT_STATE]).only(used))
    return dumps("The script's code", (folders, pickled))


def _read(fd: int) -> tuple[list[str], dict[str, bytes]]:
    # Reopen the file, because the descriptor's offset is shared with every other process.
    with open(f"/proc/self/fd/{fd}", "rb") as file:  # noqa: PTH123
        return _pickler().load(file)  # type: ignore[no-any-return]


def unpack(fd: int) -> None:
    folders, pickled = _read(fd)
    # As in the script, the script's folders go before the installed packages. They stay after the
    # standard library, or a user's profile.py would break torch.
    place = next((i for i, folder in enumerate(sys.path) if folder.endswith("-packages")), 0)
    first = list(itertools.takewhile(lambda folder: not folder.endswith("-packages"), folders))
    sys.path[place:place] = [folder for folder in first if folder not in sys.path]
    sys.path += [folder for folder in folders if folder not in sys.path]
    _pickled.update(pickled)
    if SCRIPT_STATE in _pickled:
        _pickler().loads(_pickled.pop(SCRIPT_STATE)).restore()


@contextlib.contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Lets `look_up` resolve references to `objects` in the process that already holds them."""
    before = dict(_objects)
    _objects.update(objects)
    try:
        yield
    finally:
        _objects.clear()
        _objects.update(before)
