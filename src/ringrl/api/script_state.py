"""Captures the process-wide state that a script has set up, for the run's processes to restore."""

import contextlib
import decimal
import dis
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ringrl.core.user_code import library_defaults, privacy, script_modules, variables


def _torch() -> Any:
    import torch

    return torch


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "sys.recursionlimit": (sys.getrecursionlimit, sys.setrecursionlimit),
    "decimal.context": (decimal.getcontext, decimal.setcontext),
    "torch.float32_matmul_precision": (
        lambda: _torch().get_float32_matmul_precision(),
        lambda precision: _torch().set_float32_matmul_precision(precision),
    ),
    "torch.deterministic_algorithms": (
        lambda: (
            _torch().are_deterministic_algorithms_enabled(),
            _torch().is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda modes: _torch().use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    ),
    "torch.cudnn.deterministic": (
        lambda: _torch().backends.cudnn.deterministic,
        lambda is_on: setattr(_torch().backends.cudnn, "deterministic", is_on),
    ),
}


@dataclass(frozen=True)
class ScriptState:
    modules: dict[str, script_modules.Snapshot]
    registry: dict[str, bytes | str]
    settings: dict[str, Any]
    defaults: dict[str, Any]
    variables: dict[str, bool]
    """The names of the environment variables that the script set.

    Processes inherit their values.
    """
    plain_ids: set[str]
    """The ids whose registrations hold only numbers and the names of code."""

    def only(self, used: Collection[str]) -> "ScriptState":
        """Returns the state to send to another machine.

        `used` has the run's `script_state` keys.
        """
        from ringrl.envs.registrations import PREFIX

        registry = {
            name: packed
            for name, packed in self.registry.items()
            if name in self.plain_ids or PREFIX + name in used
        }
        modules = script_modules.only_changed(self.modules, used)
        return replace(self, modules=modules, registry=registry, variables={})

    def restore(self) -> None:
        variables.set_by_script.update(self.variables)
        for name in self.variables:
            privacy.remember(name, os.environ.get(name))
        script_modules.restore_defaults(self.defaults)
        for name, value in self.settings.items():
            get, put = _SETTINGS[name]
            if get() != value:
                put(value)
        if self.registry:
            from ringrl.envs.registrations import restore_registry

            restore_registry(self.registry)
        script_modules.restore(self.modules)


def capture(references: Iterable[str]) -> ScriptState:
    """Captures the script's state. `references` name the run's environment and algorithm code.

    Only modules that the script has imported are examined, since no others can have changed.
    """
    packages = {"ringrl", *references, *script_modules.environment_packages()}
    registry, plain_ids = {}, set()
    if gymnasium := sys.modules.get("gymnasium"):
        from ringrl.envs import registrations

        registry, plain_ids = registrations.pack_registry(), registrations.plain_ids()
        packages |= {str(spec.entry_point) for spec in gymnasium.registry.values()}
    settings: dict[str, Any] = {}
    for name, (get, _) in _SETTINGS.items():
        # torch refuses to give the precision once it has been set for each back end.
        with contextlib.suppress(RuntimeError):
            settings |= {name: get()} if name.partition(".")[0] in sys.modules else {}
    instructions = [each for code in _calling_code() for each in dis.get_instructions(code)]
    assigned = {each.argval for each in instructions if each.opname == "STORE_ATTR"}
    literals = {each.argval for each in instructions if isinstance(each.argval, str)}
    tops = {re.split("[.:]", name)[0] for name in packages}
    return ScriptState(
        modules=script_modules.take_snapshots(tops, assigned),
        registry=registry,
        settings=settings,
        defaults=library_defaults.unusual(),
        variables={name: name in literals for name in _changed_variables()},
        plain_ids=plain_ids,
    )


def _changed_variables() -> Iterator[str]:
    at_start = set(Path("/proc/self/environ").read_bytes().split(b"\0"))
    return (name for name, v in os.environ.items() if os.fsencode(f"{name}={v}") not in at_start)


def _calling_code() -> list[CodeType]:
    """Returns the user's code objects on the stack, and the functions nested in them."""
    users = {"__main__", *script_modules.users_modules()}
    codes: list[CodeType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") in users:
            codes.append(frame.f_code)
        frame = frame.f_back
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes
