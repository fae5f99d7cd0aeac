"""A stored policy with its run's flags, from the run's folder or from the policy's file alone.

A folder is trusted like a script: using it imports the code that its config names. A file may have
come from anyone, so it never makes this process import anything. The user passes its code instead.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ringrl.agents.registry import find_algorithm
from ringrl.core.algorithm import Algorithm, Policy
from ringrl.core.config import NO_ENV, RunConfig
from ringrl.core.errors import RefusedError
from ringrl.core.networks import load_weights
from ringrl.core.specs import EnvSpec
from ringrl.core.user_code.moved_code import CODE_SETTINGS, found_again, is_missing, names_code
from ringrl.storage.policy_file import (
    BEST_POLICY,
    FINAL_POLICY,
    StoredPolicy,
    flags_beside,
    is_policy_file,
    read_policy,
)
from ringrl.storage.portable_flags import portable_flags
from ringrl.storage.run_folder import RunFolder

_GYMNASIUMS_WRAPPER = re.compile(r"gymnasium\.wrappers(\.[a-z]\w*)?:[A-Z]\w*")


class StoredRun:
    def __init__(
        self,
        source: str | os.PathLike[str],
        which: str | None = None,
        code: Mapping[str, str | None] | None = None,
    ) -> None:
        """`which` is "best" or "final". The default is "best" if the run was ever evaluated.
        `code` holds references that replace the stored `algo`, `encoder`, `network` or `act`."""
        if which not in (None, "best", "final"):
            raise RefusedError(f"A run has a 'best' and a 'final' policy, but no {which!r} one.")
        self.path = Path(source).expanduser().absolute()
        self.folder = None if is_policy_file(self.path) else RunFolder(source)
        if self.folder:
            self.config = self.folder.config()
            self.which, self.path = _choose_policy(self.folder.path, which)
            self.stored = read_policy(self.path)
        else:
            self.stored = read_policy(self.path)
            self.config = _config_of(self.stored, self.path)
            self.which = "final" if self.stored.mean_return is None else "best"
            if which not in (None, self.which):
                raise RefusedError(
                    f"{self.path} is a {self.which} policy. To choose the {which} one, name its "
                    "file or the run's folder."
                )
        self._use_code({key: value for key, value in (code or {}).items() if value is not None})

    @cached_property
    def algorithm(self) -> Algorithm:
        with in_float32(), torch.random.fork_rng(devices=[]):
            return find_algorithm(self.config.algo, self.config.set, self.stored.env)

    def as_policy_sees(self, env: EnvSpec) -> EnvSpec:
        """Drops the observation's parts that only the run's critics read."""
        trained, space = self.stored.env, env.observation
        seen = self.algorithm.policy_env(trained).observation.parts
        if not (hidden := trained.observation.parts.keys() - seen.keys()):
            return env
        parts = {key: part for key, part in space.parts.items() if key not in hidden}
        return replace(env, observation=replace(space, parts=parts))

    def make_policy(self, seed: int) -> tuple[Policy, int]:
        """Returns the policy with its weights loaded, and the length of its frame stack."""
        algorithm, env = self.algorithm, self.stored.env
        # Initialising a network must not advance the caller's random generator.
        with in_float32(), torch.random.fork_rng(devices=[]):
            policy, history = algorithm.make_policy(env, seed), algorithm.replay_spec(env).history
        try:
            load_weights(policy.network, self.stored.weights)
        except RuntimeError as error:
            hint = "" if self.stored.flags or self.folder else " Load it from its run's folder."
            raise RefusedError(
                f"{self.path} does not match the run's network: {error}{hint}"
            ) from None
        return policy, history

    def usable(self, key: str, reference: str) -> str:
        """Returns what to load for the stored flag or setting `key`, or refuses to load it."""
        if not names_code(reference):
            return reference
        if self.folder is None:
            if key == "wrapper" and _GYMNASIUMS_WRAPPER.fullmatch(reference):
                return reference
            raise RefusedError(
                f"{self.path} needs the {key} {reference!r}, and a policy's file never imports "
                f"code by itself. If you trust that code, {_how_to_pass(key, reference)}."
            )
        reference = found_again(reference, self.folder.path)
        # An environment's source gives its own advice on a package that is not installed.
        if is_missing(reference) and (".py:" in reference or key not in ("env", "wrapper")):
            elsewhere = f"FILE.py:{reference.rpartition(':')[2]}"
            raise RefusedError(
                f"The run's {key} is {reference!r}, which is not here. Put its file beside the "
                f"run's folder, or {_how_to_pass(key, elsewhere)}."
            )
        return reference

    def _use_code(self, given: Mapping[str, str]) -> None:
        stored = {key: self.config.set.get(key) for key in CODE_SETTINGS}
        code = {
            key: self.usable(key, str(value))
            for key, value in ({"algo": self.config.algo} | stored).items()
            if value is not None and key not in given
        } | dict(given)
        self.config = replace(self.config, algo=code.pop("algo"), set=self.config.set | code)


def _choose_policy(folder: Path, which: str | None) -> tuple[str, Path]:
    which = which or ("best" if (folder / BEST_POLICY).exists() else "final")
    path = folder / (BEST_POLICY if which == "best" else FINAL_POLICY)
    if not path.exists():
        raise RefusedError(
            f"There is no {path}. A run writes {FINAL_POLICY} with each checkpoint, and "
            f"{BEST_POLICY} if it has --eval-every."
        )
    return which, path


def _config_of(policy: StoredPolicy, path: Path) -> RunConfig:
    """Builds a config from the flags in a policy's file, or for an older file those beside it."""
    if policy.algo is None or policy.settings is None:
        raise RefusedError(f"{path} does not name its agent. Load it from its run's folder.")
    # Only training reads the flags that have no default, apart from the number of environments.
    flags: dict[str, Any] = {
        flag.name: 1
        for flag in fields(RunConfig)
        if flag.default is MISSING and flag.default_factory is MISSING
    }
    flags |= policy.flags or flags_beside(path) or {"env": NO_ENV}
    flags |= {"algo": policy.algo, "set": policy.settings, "frame_stack": policy.env.frame_stack}
    # Someone else may have written the file, so what it should lack is removed again.
    return RunConfig(**portable_flags(flags))


def _how_to_pass(key: str, reference: str) -> str:
    if key in ("network", "act"):
        return f"pass {key}={reference!r} to ringrl.load_policy"
    function = "evaluate" if key in ("env", "wrapper") else "load_policy"
    return f"pass --{key} {shlex.quote(reference)}, or {key}= to ringrl.{function}"


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Uses float32 on the CPU, as a run's processes do, whatever defaults the caller has set."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.device("cpu") if torch.empty(0).device.type != "cpu" else contextlib.nullcontext()
        ):
            yield
    finally:
        torch.set_default_dtype(before)
