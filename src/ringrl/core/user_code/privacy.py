"""Keeping the values of a user's program out of what a run writes.

Any value may be a secret, and its name does not tell. So a run stores a name and a checksum.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping

CHECKSUM = re.compile(r"#[0-9a-f]{5}\b")

_SHORTEST_HIDDEN = 6
"""Shorter text, such as "cpu", would be found inside unrelated words."""

_names: dict[str, str] = {}


def checksum(name: str, text: str) -> str:
    """Twenty bits of a hash, such as "#1a2b3".

    That misses one change in a million, and is too little to recover a password from: a million
    times fewer guesses fit it, but not which of them is right. A whole hash would confirm a guess,
    and a CRC can be solved for the text. The name keeps equal values from looking equal.
    """
    data = f"{name}\0{text}".encode(errors="backslashreplace")
    return "#" + hashlib.sha256(data).hexdigest()[:5]


def texts_in(value: object, depth: int = 8) -> Iterator[str]:
    """Yields each string in a value that is made of lists, tuples and dicts, but not the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item, depth - 1)


def remember(name: str, value: object) -> None:
    """From now on, `hide` replaces this value's text with its name."""
    _names.update(dict.fromkeys(texts_in(value), name))


def hide(message: str, values: Mapping[str, object] | None = None) -> str:
    """Replaces remembered values, and the named `values`, in a message from a user's code.

    An exception often quotes its input, as an HTTP error quotes a URL with a key in it.
    """
    names = _names | {text: name for name, v in (values or {}).items() for text in texts_in(v)}
    found = [text for text in names if len(text) >= _SHORTEST_HIDDEN and text in message]
    for text in sorted(found, key=len, reverse=True):
        message = message.replace(text, f"<{names[text]}>")
    return message
