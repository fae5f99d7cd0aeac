"""Passing what callbacks ask for, new settings and calls to the environments, on to a trainer."""

from collections.abc import Callable
from typing import Any

from ringrl.protocol.adjustments import Adjustments, Call


class AdjustmentRelay:
    """Keeps the adjustments so far, since a trainer subscribes only after the learner joins."""

    def __init__(self, adjustments: Adjustments) -> None:
        self._adjustments = adjustments
        self._tune: Callable[[dict[str, Any]], object] = lambda settings: None
        self._on_call: Callable[[Call], object] = lambda call: None

    def follow_settings(self, tune: Callable[[dict[str, Any]], object]) -> None:
        self._tune = tune
        if self._adjustments.settings:
            tune(self._adjustments.settings)

    def follow_calls(self, on_call: Callable[[Call], object]) -> None:
        self._on_call = on_call
        for call in self._adjustments.calls:
            on_call(call)

    def apply(self, adjustments: Adjustments) -> None:
        """Passes on the settings and the calls that are new."""
        before, self._adjustments = self._adjustments, self._adjustments.merged(adjustments)
        if self._adjustments.settings != before.settings:
            self._tune(self._adjustments.settings)
        for call in adjustments.after(before.version).calls:
            self._on_call(call)
