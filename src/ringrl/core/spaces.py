"""A Gymnasium space as plain data, which can be sent, stored, and laid out in memory.

An observation of any space is one item of one numpy dtype: a Dict or a Tuple is a structured one.
So only what produces or consumes observations has to know of their parts.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
PartPath = tuple[str, ...]

SMALLEST_IMAGE = 36
"""The default CNN's three convolutions leave one pixel of it."""
_SMALLEST_GRID, _LARGEST_GRID = 5, 64


class ImageLayout(NamedTuple):
    channels: int
    height: int
    width: int
    channels_last: bool


@dataclass(frozen=True)
class Space:
    shape: tuple[int, ...]
    dtype: str
    """Empty for a Dict or a Tuple."""
    kind: str = "Box"
    """The name of Gymnasium's class."""
    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)
    """Inclusive. One for all elements, or one for each."""
    parts: dict[str, "Space"] = field(default_factory=dict)
    """A Tuple's are called "0", "1" and so on."""

    @classmethod
    def discrete(cls, count: int, start: int = 0) -> Self:
        return cls((), "int64", "Discrete", (start,), (start + count - 1,))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        shape, low, high = (tuple(values[key]) for key in ("shape", "low", "high"))
        parts: dict[str, Space] = {
            name: cls.from_json(part) for name, part in values["parts"].items()
        }
        return cls(shape, values["dtype"], values["kind"], low, high, parts)

    @property
    def stored(self) -> np.dtype[Any]:
        """`np.zeros(n, space.stored)` holds n values of the space."""
        if self.parts:
            return np.dtype([(name, part.stored) for name, part in self.parts.items()], align=True)
        return np.dtype((self.dtype, self.shape))

    @property
    def is_tabular(self) -> bool:
        return all(leaf.is_categorical for _, leaf in self.leaves())

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("Discrete", "MultiDiscrete")

    @property
    def image_layout(self) -> ImageLayout | None:
        """Reads a Box as HW, HWC or CHW. None if it is no image, or too small for the CNN."""
        match self.kind, self.shape:
            case "Box", (height, width):
                layout = ImageLayout(1, height, width, False)
            case "Box", (height, width, channels) if channels < height:
                layout = ImageLayout(channels, height, width, True)
            case "Box", (channels, height, width):
                layout = ImageLayout(channels, height, width, False)
            case _:
                return None
        return layout if min(layout.height, layout.width) >= SMALLEST_IMAGE else None

    @property
    def grid_layout(self) -> ImageLayout | None:
        """Of an image that is too small for `image_layout`, such as a board. A Box of floats with
        two dimensions is none: that is usually a table."""
        if self.kind != "Box" or self.image_layout:
            return None
        match self.shape:
            case height, width if np.dtype(self.dtype).kind != "f":
                layout = ImageLayout(1, height, width, False)
            case first, middle, last if first == middle or (middle != last and last < first):
                layout = ImageLayout(last, first, middle, True)
            case channels, height, width:
                layout = ImageLayout(channels, height, width, False)
            case _:
                return None
        sides = layout.height, layout.width
        return layout if min(sides) >= _SMALLEST_GRID and max(sides) <= _LARGEST_GRID else None

    @property
    def is_measurement(self) -> bool:
        """Numbers in units of their own: no category, bit, or image of bytes."""
        is_picture = self.image_layout is not None and self.dtype == "uint8"
        return self.kind == "Box" and self.dtype != "bool" and not is_picture

    @property
    def has_grid(self) -> bool:
        return any(leaf.grid_layout for _, leaf in self.leaves())

    @property
    def has_image(self) -> bool:
        return any(leaf.image_layout for _, leaf in self.leaves())

    def leaves(self, path: PartPath = ()) -> Iterator[tuple[PartPath, "Space"]]:
        if not self.parts:
            yield path, self
        for name, part in self.parts.items():
            yield from part.leaves((*path, name))

    def nest(self, parts: dict[str, Any]) -> Any:
        """Something for each of its parts, as a dict for a Dict and a tuple for a Tuple."""
        return parts if self.kind == "Dict" else tuple(parts.values())

    def unpack(self, values: Any) -> Any:
        """One stored value or an array of them, in dicts and tuples as Gymnasium has them."""
        if not self.parts:
            return int(values) if self.kind == "Discrete" and not np.ndim(values) else values
        return self.nest({name: part.unpack(values[name]) for name, part in self.parts.items()})

    def bounds(self) -> tuple[Array, Array]:
        low, high = np.empty((2, math.prod(self.shape)), self.dtype)
        low[:], high[:] = self.low, self.high
        return low.reshape(self.shape), high.reshape(self.shape)

    def sizes(self) -> list[int]:
        """How many values each element can take, where they are whole numbers."""
        low, high = self.bounds()
        return [int(b) - int(a) + 1 for a, b in zip(low.flat, high.flat, strict=True)]

    def __str__(self) -> str:
        """All that a network depends on."""
        if self.parts:
            return f"{self.kind}({', '.join(f'{k}: {part}' for k, part in self.parts.items())})"
        if self.is_categorical:
            low, high = (bound.tolist() for bound in self.bounds())
            return f"{self.kind} from {low} to {high}"
        return f"{self.dtype} {list(self.shape)}"


def pick(values: Any, path: PartPath) -> Any:
    """One part of a structured array, or of nested dicts and tuples."""
    for name in path:
        values = values[int(name) if isinstance(values, tuple | list) else name]
    return values


def map_parts(change: Callable[[Any], Any], values: Any) -> Any:
    if isinstance(values, dict):
        return {name: map_parts(change, part) for name, part in values.items()}
    if isinstance(values, tuple):
        return tuple(map_parts(change, part) for part in values)
    return change(values)


def part_name(path: PartPath, whole: str = "observation") -> str:
    return whole + "".join(f"[{name if name.isdigit() else repr(name)}]" for name in path)
