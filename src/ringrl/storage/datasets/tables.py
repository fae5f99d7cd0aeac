"""Files of named arrays, in the conventions of ringrl, D4RL and Stable-Baselines3.

D4RL has `terminals` and `timeouts`, and may have no next observations.

A Stable-Baselines3 buffer has `dones`, which include its `timeouts`. It is a circular buffer with
an axis for its environments, and `pos` and `full` say which rows are filled. Its continuous actions
are scaled to [-1, 1].

Other arrays with two leading axes are [steps, environments] or [episodes, steps]. The time axis is
the one along which each next observation equals the following observation.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from ringrl.core.action_masks import MASK_KEY
from ringrl.core.errors import RefusedError, RingrlWarning, needing_extra
from ringrl.core.spaces import Array, Space
from ringrl.core.specs import EnvSpec
from ringrl.storage.datasets.npz import open_npz
from ringrl.storage.datasets.padding import PaddingFilter, Piece

_SPELLINGS = {
    "observations": ("observation", "obs", "states"),
    "next_observations": ("next_observation", "next_obs", "next_states"),
    "actions": ("action",),
    "rewards": ("reward",),
    "terminated": ("terminals", "terminal", "terminations"),
    "truncated": ("timeouts", "timeout", "truncations"),
    "dones": ("done",),
    "action_masks": (),
    "next_action_masks": (),
}
_COLUMN_OF = {key: name for name, others in _SPELLINGS.items() for key in (name, *others)}
_SAVE_FROM_SB3 = 'np.savez("data.npz", **vars(model.replay_buffer))'
_PIECE_BYTES = 4 << 20
_ROUNDING = 1e-5


def read_tables(path: Path, env: EnvSpec) -> Iterator[Iterator[dict[str, Any]]]:
    """Yields an iterator of pieces for each environment or episode in the file.

    A piece holds transitions under ringrl's column names. Its "place" is a function that describes
    where a row lies in the file, for error messages.
    """
    with _open(path) as arrays:
        table = _Table(path, arrays, env)
        yield from map(table.pieces, range(table.streams))
        table.warn_of_padding()


def guess_spec(path: Path) -> EnvSpec:
    with _open(path) as arrays:
        return _Table(path, arrays, None).guess_spec()


def _open(path: Path) -> contextlib.AbstractContextManager[dict[str, Any]]:
    if path.suffix.lower() in (".pkl", ".pickle"):
        raise RefusedError(
            f"{path} is a pickle, which can run any code, so ringrl does not open it. Load it "
            f"yourself and save its arrays. For Stable-Baselines3: {_SAVE_FROM_SB3}."
        )
    return (_open_hdf5 if path.suffix.lower() in (".hdf5", ".h5") else open_npz)(path)


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[dict[str, Any]]:
    with needing_extra("minari", "An HDF5 file"):
        import h5py
    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        yield {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}


def _space_of(values: Any) -> Space:
    if names := values if isinstance(values, dict) else values.dtype.names:
        return Space((), "", "Dict", (), (), {name: _space_of(values[name]) for name in names})
    if values.dtype.kind == "f":
        return Space(values.shape[1:], values.dtype.name)
    low, high = (0, 1) if values.dtype == bool else attrgetter("min", "max")(np.iinfo(values.dtype))
    return Space(values.shape[1:], values.dtype.name, "Box", (low,), (high,))


class _Table:
    def __init__(self, path: Path, arrays: dict[str, Any], env: EnvSpec | None) -> None:
        self._path, self._arrays = path, arrays
        self._columns: dict[tuple[str, ...], Any] = {}
        """The arrays by column name and Dict path, such as ("observations", "camera")."""
        self._find_columns()
        self._names = {name for name, *_ in self._columns}
        self._require_columns()

        shapes = [array.shape for array in self._columns.values()]
        self._has_two_axes = len({shape[1:2] for shape in shapes}) == 1 and len(shapes[0]) > 1
        self._width: int = shapes[0][1] if self._has_two_axes else 1
        if self._width > 1 and "next_observations" not in self._names and "pos" not in arrays:
            raise RefusedError(
                f"The arrays of {path} may be [steps, environments] or [episodes, steps]. Add "
                "next_observations, or join the episodes along the first axis."
            )
        row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in self._columns.values())
        step = max(_PIECE_BYTES // max(row_bytes, 1), 1)
        self._slices = [
            slice(first, min(first + step, end))
            for begin, end in self._filled_ranges(shapes[0][0])
            for first in range(begin, end, step)
        ]
        self._is_by_episode = (
            self._width > 1 and "pos" not in arrays and self._is_time_second_axis()
        )
        self.streams: int = shapes[0][0] if self._is_by_episode else self._width
        self._padding = PaddingFilter()
        self._is_scaled = env and env.action.kind == "Box" and self._has_scaled_actions(env)
        if not self._names & {"terminated", "truncated"} and self._value_range("dones")[1].any():
            self._warn(
                "has dones but no timeouts, so every episode's end counts as a terminal state. If "
                "a time limit ended some, add timeouts."
            )

    def pieces(self, stream: int) -> Iterator[dict[str, Any]]:
        slices = [slice(0, self._width)] if self._is_by_episode else self._slices
        for rows, columns in self._padding.pieces(partial(self._read, stream), slices):
            piece: dict[str, Any] = {"place": partial(self._place, stream, rows)}
            for (*parents, name), values in columns.items():
                part = piece
                for parent in parents:
                    part = part.setdefault(parent, {})
                part[name] = values
            count = len(rows)
            truncated = piece.setdefault("truncated", np.zeros(count, bool)).reshape(count)
            if "dones" in piece:
                dones = piece["dones"].reshape(count)
                terminated = piece.setdefault("terminated", np.where(truncated, 0, dones))
                piece["truncated"] = np.where(dones > terminated.reshape(count), dones, truncated)
            if self._is_scaled:
                actions = piece.pop("actions")
                is_near = np.abs(actions) <= 1 + _ROUNDING
                piece["scaled actions"] = np.where(is_near, actions.clip(-1, 1), actions)
            yield piece

    def warn_of_padding(self) -> None:
        if dropped := self._padding.dropped:
            self._warn(f"has {dropped:,} rows of zeros that are only padding. They are left out.")

    def guess_spec(self) -> EnvSpec:
        """Infers the spaces. Observations are taken as Boxes, and the action space is the smallest
        one that holds every stored action."""
        actions = self._columns.get(("actions",))
        if actions is None or actions.dtype.names or not self._slices:
            raise RefusedError(f"{self._path} does not show its action space. Pass --env.")
        least, most = self._value_range("actions")
        if self._has_two_axes:
            least, most = least.min(0), most.max(0)
        if actions.dtype.kind == "f":
            bound = max(1.0, float(-least.min()), float(most.max()))
            action = Space(least.shape, "float32", "Box", (-bound,), (bound,))
        else:
            kind, shape = ("Discrete", ()) if most.size == 1 else ("MultiDiscrete", most.shape)
            low, high = np.minimum(least, 0).astype(int), most.astype(int)
            action = Space(
                shape, "int64", kind, (*low.flatten().tolist(),), (*high.flatten().tolist(),)
            )
        if (first := next(self.pieces(0), None)) is None:
            raise RefusedError(f"{self._path} holds no transition.")
        observation = _space_of(first["observations"])
        self._warn(f"has no spaces, so actions are taken as {action}. Pass --env to give them.")
        masks = "action_masks" in self._names or MASK_KEY in observation.parts
        masks &= action.kind != "Box"
        return EnvSpec(observation=observation, action=action, has_action_masks=masks)

    def _read(self, stream: int, rows: slice) -> Piece:
        def of_stream(array: Any) -> Any:
            if self._is_by_episode:
                return array[stream : stream + 1][0, rows]
            return array[rows][:, stream] if self._has_two_axes else array[rows]

        return {name: of_stream(array) for name, array in self._columns.items()}

    def _place(self, stream: int, rows: Array, index: int) -> str:
        if self._is_by_episode:
            return f"episode {stream}, step {rows[index]}"
        return f"row {rows[index]}" + (f" of environment {stream}" if self._width > 1 else "")

    def _is_time_second_axis(self) -> bool:
        """Whether time runs along the second axis, judged by where more steps lead to the next.

        Steps that change nothing, such as padding, fit either axis and are not counted.
        """
        length = self._columns["rewards",].shape[0]
        rows = slice(0, min(max(self._slices[0].stop, 2), length) if length else 0)
        is_still, down, along = (np.ones((rows.stop, self._width), bool) for _ in range(3))
        down[-1:] = along[:, -1] = False
        for (name, *part), array in self._columns.items():
            later = self._columns.get(("next_observations", *part))
            if name == "observations" and later is not None and later.shape == array.shape:
                now, after, axes = array[rows], later[rows], tuple(range(2, len(array.shape)))
                is_still &= (after == now).all(axes)
                down[:-1] &= (after[:-1] == now[1:]).all(axes)
                along[:, :-1] &= (after[:, :-1] == now[:, 1:]).all(axes)
        return bool((along & ~is_still).sum() > (down & ~is_still).sum())

    def _find_columns(self) -> None:
        keys: dict[tuple[str, ...], str] = {}
        for key, array in self._arrays.items():
            name, *part = key.split("/")
            if (column := _COLUMN_OF.get(name.lower())) is None:
                continue
            if (other := keys.setdefault((column, *part), key)) != key:
                raise RefusedError(f"{self._path} has both {other} and {key}. Keep one.")
            if array.dtype.hasobject or not array.shape:
                raise RefusedError(
                    f"In {self._path}, the array {key} must be of numbers, with a row for each "
                    "step. Save the parts of a Dict as observations/NAME, and so on."
                )
            self._columns[column, *part] = array
        lengths = {key: self._arrays[key].shape[0] for key in keys.values()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{key} {length:,}" for key, length in lengths.items())
            raise RefusedError(f"The arrays of {self._path} differ in length: {listed}.")

    def _require_columns(self) -> None:
        names = self._names
        missing = [name for name in ("observations", "actions", "rewards") if name not in names]
        if not names & {"terminated", "dones"}:
            missing.append("terminated (or terminals, or dones)")
        elif not names & {"truncated", "dones"} and (
            # Next observations show where D4RL's transitions, which have no timeouts, were cut.
            "terminated" in self._arrays or "next_observations" not in names
        ):
            missing.append("truncated (or timeouts; all false if no episode was cut short)")
        if ("pos" in self._arrays) != ("full" in self._arrays):
            missing.append("one of pos and full, which go together")
        if missing:
            present = ", ".join(list(self._arrays)[:20]) or "no array"
            raise RefusedError(f"{self._path} lacks {', '.join(missing)}. It has {present}.")

    def _filled_ranges(self, length: int) -> list[tuple[int, int]]:
        """Returns the ranges of rows that hold data, oldest first."""
        if "pos" in self._arrays:
            position = int(self._arrays["pos"][()])
            if not 0 <= position <= length:
                raise RefusedError(f"{self._path} has {length:,} rows, but its pos is {position}.")
            # With optimize_memory_usage, the newest next observation has overwritten that row.
            oldest = position + ("next_observations" not in self._names)
            return [(oldest, length)] * bool(self._arrays["full"][()]) + [(0, position)]
        last_rows = (array[length - 1 : length] for array in self._columns.values())
        if length and "dones" in self._names and not any(map(np.count_nonzero, last_rows)):
            raise RefusedError(
                f"{self._path} ends in rows of zeros, like a buffer that is not full. Save its pos "
                f"and full too, as {_SAVE_FROM_SB3} does."
            )
        return [(0, length)]

    def _has_scaled_actions(self, env: EnvSpec) -> bool:
        if "scaled_actions" in self._arrays:
            return bool(self._arrays["scaled_actions"][()])
        low, high = (bound.ravel().astype(float) for bound in env.action.bounds())
        is_like_sb3 = "dones" in self._names and (self._has_two_axes or "truncated" in self._names)
        is_like_sb3 &= not self._is_by_episode
        if not is_like_sb3 or ((low == -1).all() and (high == 1).all()):
            return False
        least, most = self._value_range("actions")
        if max(-least.min(), most.max()) > 1 + _ROUNDING or least.size % low.size:
            return False
        if (least.reshape(-1, low.size) < low).any() or (most.reshape(-1, low.size) > high).any():
            return True
        # CleanRL's scripts keep unscaled actions in the same class of buffer.
        is_scaled = bool((high - low).mean() > 2)
        reading = "scaled to [-1, 1], as Stable-Baselines3 stores them" if is_scaled else "unscaled"
        self._warn(
            "has actions that fit both [-1, 1] and the environment's bounds. They are taken as "
            f"{reading}. Save scaled_actions=True or False in the file to settle it."
        )
        return is_scaled

    def _value_range(self, name: str) -> tuple[Array, Array]:
        """Returns a column's elementwise minimum and maximum over its rows."""
        array = self._columns[name,]
        least, most = np.full(array.shape[1:], np.inf), np.full(array.shape[1:], -np.inf)
        for values in map(array.__getitem__, self._slices):
            least, most = np.fmin(least, values.min(0)), np.fmax(most, values.max(0))
        return least, most

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self._path} {text}", RingrlWarning, stacklevel=1)
