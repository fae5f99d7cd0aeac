"""Showing each RingrlWarning as ringrl's own message, and not in Python's format for warnings."""

import warnings
from collections.abc import Callable
from typing import Any

from ringrl.core.errors import RingrlWarning


def route_warnings(show: Callable[[str], object]) -> None:
    """Sends every later RingrlWarning to `show`, and leaves other warnings as they are. The change
    is permanent, so call it only in ringrl's own processes."""
    show_other = warnings.showwarning

    def show_any(
        message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        if issubclass(category, RingrlWarning):
            show(str(message))
        else:
            show_other(message, category, *args, **kwargs)

    warnings.showwarning = show_any
    warnings.simplefilter("default", RingrlWarning)  # this overrides PYTHONWARNINGS
