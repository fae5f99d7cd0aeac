"""Detects wrappers that normalise with running statistics.

Each copy of a wrapped environment has its own statistics. They start afresh in evaluation, after a
restart and after a resume, and the saved policy does not include them. One state therefore has many
observations in replay, and a loaded policy sees different ones again.
"""

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.envs.batched import Environments
from ringrl.envs.random_play import outcomes_of_play
from ringrl.envs.wrappers import attributes_of, can_step, layers_to_first_member, numbers_as_bytes

_STATISTIC = re.compile(
    r"(^|_)(means?|mu|avg|rms|var|variance|std|sigma|m2|moments?|scaler|normali[sz]er)($|_)", re.I
)
_NORMALIZING_CLASS = re.compile(r"normali[sz]|standardi[sz]|whiten|running|scaler", re.I)
_GYMNASIUM_NORMALIZERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
_COMPARED_STEPS = 16


class Suspect(NamedTuple):
    """An environment layer with a changing attribute that looks like a running statistic."""

    name: str
    attribute: str
    is_certain: bool
    """Whether it is certainly a normaliser's running mean. Others may exist only for logging."""

    def __str__(self) -> str:
        is_rewards = re.search("reward|ret(urn|_)", f"{self.name} {self.attribute}", re.I)
        return (
            f"{self.name} keeps running statistics ({self.attribute}). Each environment has its "
            "own, which start afresh in evaluation and after a restart, and the saved policy has "
            "none of them. Freeze or remove them: ringrl normalises by itself, with --set "
            f"normalize_{'rewards' if is_rewards else 'observations'}=true."
        )


class StatisticsWatch:
    """Finds the statistics that have changed since the environment was made."""

    def __init__(self, env: Any, subprocess_attribute: Callable[[str], Any]) -> None:
        """`subprocess_attribute` reads an attribute of a vector's member in another process."""
        self._layers, self._subprocess_attribute = layers_to_first_member(env), subprocess_attribute
        self._before = [self._statistics(layer) for layer in self._layers]

    def suspects(self) -> list[Suspect]:
        """Returns the suspects, with the certain ones first."""
        found = []
        for layer, before in zip(self._layers, self._before, strict=True):
            for name, numbers in self._statistics(layer).items():
                if numbers != before.get(name):
                    is_certain = self._normalizes(layer) and _is_running_mean(vars(layer)[name])
                    found.append(Suspect(type(layer).__name__, name, is_certain))
        if self._subprocess_attribute("update_running_mean"):
            for name, wrapper in _GYMNASIUM_NORMALIZERS.items():
                if self._subprocess_attribute(name) is not None:
                    found.append(Suspect(wrapper, name, is_certain=True))
        return sorted(found, key=lambda suspect: not suspect.is_certain)

    def warn_of_normalizers(self) -> None:
        """Warns rather than refuses, so that a stored run with a normaliser can still be used."""
        for suspect in self.suspects():
            if suspect.is_certain:
                warnings.warn(str(suspect), RingrlWarning, stacklevel=1)

    def _normalizes(self, layer: Any) -> bool:
        names = " ".join(kind.__name__ for kind in type(layer).__mro__)
        return layer is not self._layers[-1] and bool(_NORMALIZING_CLASS.search(names))

    def _statistics(self, layer: Any) -> dict[str, bytes]:
        is_wrapper, normalizes = layer is not self._layers[-1], self._normalizes(layer)
        return {
            name: numbers_as_bytes(value)
            for name, value in attributes_of(layer).items()
            if not can_step(value)
            and (
                _is_running_mean(value)
                or (is_wrapper and _STATISTIC.search(name))
                or (normalizes and not isinstance(value, int))
            )
        }


def _is_running_mean(value: Any) -> bool:
    parts = value if isinstance(value, dict) else attributes_of(value)
    if {"mean", "count"} <= parts.keys():
        return True
    return isinstance(value, dict) and any(map(_is_running_mean, value.values()))


class StatisticsCheck:
    """Refuses running statistics that affect the agent's observations or rewards.

    If the names are inconclusive, a used and a new environment play from the same seed. Their
    outcomes must be equal.
    """

    def __init__(self, watch: StatisticsWatch | None = None) -> None:
        """Without a `watch`, the check always passes."""
        self._watch = watch
        self._suspects: list[Suspect] = []
        self._played: list[bytes] = []

    def play_used(self, used: Environments) -> None:
        self._suspects = self._watch.suspects() if self._watch else []
        if self._suspects and self._suspects[0].is_certain:
            raise RefusedError(str(self._suspects[0]))
        self._played = outcomes_of_play(used, _COMPARED_STEPS) if self._suspects else []

    def play_new(self, make: Callable[[], Environments]) -> None:
        """Call this after closing the used environment, since a simulator may allow only one."""
        if self._suspects:
            with contextlib.closing(make()) as new:
                if outcomes_of_play(new, _COMPARED_STEPS) != self._played:
                    raise RefusedError(str(self._suspects[0]))
