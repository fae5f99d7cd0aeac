"""Timing a loop."""

import time
from collections.abc import Callable


def calls_per_s(call: Callable[[], object], duration_s: float) -> float:
    """Measures the call rate, after one untimed call that warms the caches."""
    call()
    calls, began_s = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - began_s) < duration_s or not calls:
        call()
        calls += 1
    return calls / elapsed_s
