"""Removes padding: rows of zeros that fill up a preallocated array or a short episode.

A real step can be all zeros too, as in state 0 of a grid world. A run of zero rows therefore counts
as padding only where no step continues from it: at the end of the data, or between two episodes.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ringrl.core.spaces import Array

Piece = dict[tuple[str, ...], Array]
"""Consecutive rows of each column. A key is the column's name, then the path of a Dict's part."""

_STEP = ("rewards", "terminated", "truncated", "dones", "actions")
_OBSERVATIONS = ("observations", "next_observations")


class PaddingFilter:
    def __init__(self) -> None:
        self.dropped = 0

    def pieces(
        self, read: Callable[[slice], Piece], slices: Iterable[slice]
    ) -> Iterator[tuple[Array, Piece]]:
        """Yields one stream without its padding, as row numbers and the piece with those rows."""
        # These rows of zeros are undecided. They are read again if they turn out to be real steps.
        waiting: list[slice] = []
        follows_end = False
        for rows in slices:
            piece, numbers = read(rows), np.arange(rows.start, rows.stop)
            is_blank = _is_zero(piece, _STEP + _OBSERVATIONS)
            if is_blank.all():
                waiting.append(rows)
                continue
            real = np.flatnonzero(~is_blank)
            ended = ~_is_zero(piece, ("terminated", "truncated", "dones"))[real]
            is_after_padding = (
                np.append(follows_end, ended[:-1]) & _cannot_follow_zeros(piece)[real]
            )
            follows_end = ended[-1]
            if is_after_padding[0]:
                self._drop(waiting)
            else:
                yield from ((np.arange(each.start, each.stop), read(each)) for each in waiting)
            end = int(real[-1]) + 1
            waiting = [slice(rows.start + end, rows.stop)] if end < len(numbers) else []
            following = np.searchsorted(real, np.arange(end))
            kept = np.flatnonzero(~(is_blank[:end] & is_after_padding[following]))
            self.dropped += end - len(kept)
            if len(kept) < len(numbers):
                piece = {name: column[kept] for name, column in piece.items()}
            yield numbers[kept], piece
        self._drop(waiting)

    def _drop(self, slices: list[slice]) -> None:
        self.dropped += sum(rows.stop - rows.start for rows in slices)


def _cannot_follow_zeros(piece: Piece) -> Array:
    """Returns, for each row, whether it cannot be the successor of a row of zeros.

    The test needs next observations that are floats, structured or large. In a few integers, zeros
    are common, and a shuffled data set has many real rows that no row continues.
    """
    later = [column for (name, *_), column in piece.items() if name == "next_observations"]
    is_informative = any(column.dtype.kind in "fV" or column[0].size > 64 for column in later)
    return ~_is_zero(piece, ("observations",)) & is_informative


def _is_zero(piece: Piece, names: tuple[str, ...]) -> Array:
    """Returns whether each row is zero in all the named columns. List the small columns first."""
    is_zero = np.ones(len(piece["rewards",]), bool)
    for name in names:
        for column in (column for path, column in piece.items() if path[0] == name):
            if len(rows := np.flatnonzero(is_zero)):
                equal = column[rows] == np.zeros((), column.dtype)
                is_zero[rows] = equal.reshape(len(rows), -1).all(1)
    return is_zero
