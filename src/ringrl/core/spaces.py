"""A Gymnasium space as plain data, which can be sent, stored and laid out in memory.

Every observation is one item of a numpy dtype, which is a structured dtype for a Dict or a Tuple.
Only the code that produces or consumes observations needs to know about their parts.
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
"""The smallest side that the default CNN accepts. Its three convolutions reduce it to one pixel."""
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
    """The numpy dtype's name, which is empty for a Dict or a Tuple."""
    kind: str = "Box"
    """The name of Gymnasium's class."""
    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)
    """The bounds are inclusive. Each has one value for all elements, or one value per element."""
    parts: dict[str, "Space"] = field(default_factory=dict)
    """The subspaces of a Dict or a Tuple. A Tuple's are named "0", "1" and so on."""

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
        """Reads a Box as HW, HWC or CHW.

        Returns None if it is not an image that the CNN accepts.
        """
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
        """The layout of an image that is too small for `image_layout`, such as a game board.

        A two-dimensional Box of floats does not count, since it is usually a table.
        """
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
        """Whether the values have arbitrary units, unlike categories, booleans and uint8 images."""
        is_picture = self.image_layout is not None and self.dtype == "uint8"
        return self.kind == "Box" and self.dtype != "bool" and not is_picture

    @property
    def has_measurement(self) -> bool:
        return any(leaf.is_measurement for _, leaf in self.leaves())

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
        """Arranges one value per part as a dict for a Dict space, or a tuple for a Tuple space."""
        return parts if self.kind == "Dict" else tuple(parts.values())

    def unpack(self, values: Any) -> Any:
        """Converts one stored value, or an array of them, to Gymnasium's dicts and tuples."""
        if not self.parts:
            return int(values) if self.kind == "Discrete" and not np.ndim(values) else values
        return self.nest({name: part.unpack(values[name]) for name, part in self.parts.items()})

    def bounds(self) -> tuple[Array, Array]:
        low, high = np.empty((2, math.prod(self.shape)), self.dtype)
        low[:], high[:] = self.low, self.high
        return low.reshape(self.shape), high.reshape(self.shape)

    def sizes(self) -> list[int]:
        """Returns the number of values that each element of an integer space can take."""
        low, high = self.bounds()
        return [int(b) - int(a) + 1 for a, b in zip(low.flat, high.flat, strict=True)]

    def __str__(self) -> str:
        """Describes only the properties of the space that a network depends on."""
        if self.parts:
            return f"{self.kind}({', '.join(f'{k}: {part}' for k, part in self.parts.items())})"
        if self.is_categorical:
            low, high = (bound.tolist() for bound in self.bounds())
            return f"{self.kind} from {low} to {high}"
        return f"{self.dtype} {list(self.shape)}"


def pick(values: Any, path: PartPath) -> Any:
    """Returns the part at `path` of a structured array, or of nested dicts and tuples."""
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
