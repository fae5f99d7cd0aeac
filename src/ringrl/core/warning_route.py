"""Showing each RingrlWarning as ringrl's own message, and not as Python shows a warning."""

import warnings
from collections.abc import Callable
from typing import Any

from ringrl.core.errors import RingrlWarning


def route_warnings(show: Callable[[str], object]) -> None:
    """For the rest of this process, which must be ringrl's own. Other warnings stay as they are."""
    show_other = warnings.showwarning

    def show_any(
        message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        if issubclass(category, RingrlWarning):
            show(str(message))
        else:
            show_other(message, category, *args, **kwargs)

    warnings.showwarning = show_any
    warnings.simplefilter("default", RingrlWarning)  # whatever PYTHONWARNINGS says
