"""Parses and formats counts, sizes and durations, such as "1M", "2GiB" and "30m".

Each parser takes text or a number. On bad input it raises a ValueError that says what is allowed.
"""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)")
_LARGEST = 2**63 - 1

_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_DURATION_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SIZE_UNITS = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    # A bare letter is binary, as in Docker and SLURM.
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}


def _scaled(value: object, units: Mapping[str, int]) -> Fraction | None:
    match = _QUANTITY.fullmatch(str(value).strip().lower().replace("_", ""))
    if match is None or match[2] not in units:
        return None
    amount = Fraction(match[1]) * units[match[2]]
    return amount if abs(amount) <= _LARGEST else None


def parse_count(value: object, least: int = 1) -> int:
    count = _scaled(value, _COUNT_UNITS)
    if count is None or count.denominator != 1 or count < least:
        raise ValueError(f"a whole number of {least} or more, such as 8, 1_000_000, 1e6 or 1M")
    return int(count)


def parse_size(value: object) -> int:
    size = _scaled(value, _SIZE_UNITS)
    if size is None or size < 1:
        raise ValueError("a size such as 512MiB, 2GB or 2g")
    return int(size)


def parse_duration(value: object) -> float:
    seconds = _scaled(value, _DURATION_UNITS)
    if seconds is None or seconds <= 0:
        raise ValueError("a duration such as 90, 90s, 30m or 2h")
    return float(seconds)


def parse_number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number, such as 0.5 or 1e-4")
    return number


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def format_size(size: float) -> str:
    for unit, unit_bytes in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= unit_bytes:
            amount = size / unit_bytes
            return f"{amount:.{2 if amount < 10 else 1 if amount < 100 else 0}f} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}"
