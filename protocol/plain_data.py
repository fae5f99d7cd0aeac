"""Converts plain Python and NumPy data to JSON and back, with its types. Reading runs no code.

Lists, strings, finite numbers, booleans and None are stored as they are. Any other value is an
object whose one key names its type, such as {"tuple": [1, 2]} or {"dict": [[KEY, VALUE]...]}.
"""

import base64
import math
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_ARRAY_KINDS = "biufcmMSU"  # all but objects, and records, which may hold objects


def to_json(value: Any) -> Any:
    """Raises TypeError for other types, even subclasses, which would come back as their base."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is list:
        return list(map(to_json, value))
    if kind in _COLLECTIONS.values():
        return {kind.__name__: list(map(to_json, value))}
    if kind is dict:
        return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is PosixPath:
        return {"path": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        fields = [array.dtype.str, [*array.shape], base64.b64encode(array.tobytes()).decode()]
        return {"array" if kind is np.ndarray else "scalar": fields}
    raise TypeError(f"a {kind.__name__} is not plain data")


def from_json(value: Any) -> Any:
    match value:
        case list():
            return list(map(from_json, value))
        case {"float": text}:
            return float(text)
        case {"dict": pairs}:
            return {from_json(key): from_json(item) for key, item in pairs}
        case {"range": bounds}:
            return range(*bounds)
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"path": text}:
            return Path(text)
        case {"array": [dtype, shape, text]}:
            return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        case {"scalar": fields}:
            return from_json({"array": fields})[()]
        case dict():
            ((name, items),) = value.items()
            return _COLLECTIONS[name](map(from_json, items))
    return value
