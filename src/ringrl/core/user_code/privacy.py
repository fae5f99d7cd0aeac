"""Keeps the values in a user's program out of the files and messages that a run writes.

Any value may be a secret, whatever its name, so a run stores only names and checksums.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping

CHECKSUM = re.compile(r"#[0-9a-f]{5}\b")

_SHORTEST_HIDDEN = 6
"""Shorter strings, such as "cpu", are not hidden, since they occur inside unrelated words."""

_names: dict[str, str] = {}


def checksum(name: str, text: str) -> str:
    """Returns a 20-bit hash, such as "#1a2b3".

    Twenty bits miss one change in a million, and are too few to recover a password: one wrong guess
    in a million matches too. A full hash would confirm a guess, and a CRC can be solved for its
    input. Hashing the name as well keeps equal values from looking equal.
    """
    data = f"{name}\0{text}".encode(errors="backslashreplace")
    return "#" + hashlib.sha256(data).hexdigest()[:5]


def texts_in(value: object, depth: int = 8) -> Iterator[str]:
    """Yields every string in nested lists, tuples and dicts, except the dicts' keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item, depth - 1)


def remember(name: str, value: object) -> None:
    """Makes later calls of `hide` replace the strings in `value` with `name`."""
    _names.update(dict.fromkeys(texts_in(value), name))


def hide(message: str, values: Mapping[str, object] | None = None) -> str:
    """Replaces remembered values, and the given `values`, with their names in a message.

    Exceptions often quote their input. An HTTP error, for example, may quote a URL with an API key.
    """
    names = _names | {text: name for name, v in (values or {}).items() for text in texts_in(v)}
    found = [text for text in names if len(text) >= _SHORTEST_HIDDEN and text in message]
    for text in sorted(found, key=len, reverse=True):
        message = message.replace(text, f"<{names[text]}>")
    return message
