"""Converts a data set's transitions to rows for the ring, checked against the run's spaces."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ringrl.core.action_masks import MaskReader
from ringrl.core.errors import RefusedError, RingrlError, RingrlWarning
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.core.system import heartbeat
from ringrl.shm.codec import CONTEXT, FIRST, TERMINATED, TRUNCATED
from ringrl.shm.layout import record_dtype
from ringrl.storage.datasets.minari_sets import minari_spec, read_minari
from ringrl.storage.datasets.tables import guess_spec, read_tables
from ringrl.storage.replay_file import Rows

Columns = dict[str, Array]

FORMATS = "an .npz, an .hdf5 file or a Minari data set"
_BOUND_SLACK = 1e-6


def read_rows(path: Path, env: EnvSpec) -> Iterator[Rows]:
    """Yields the data set as one stream. Where a transition does not lead to the next one, its
    episode counts as truncated."""
    is_new_episode, total, unconnected = True, 0, 0
    for piece, following in _with_following(_pieces(path, env)):
        later = [piece["observations"][1:], (following or piece)["observations"][:1]]
        broken = _rows_differ(piece["next_observations"], np.concatenate(later))
        broken[-1] |= following is None
        broken &= ~(piece["terminated"] | piece["truncated"])
        ends = TERMINATED * piece["terminated"] | TRUNCATED * (piece["truncated"] | broken)
        slid = ~_rows_differ(piece["next_observations"][:, :-1], piece["observations"][:, 1:])
        if not (slid | piece["terminated"]).all():
            raise RefusedError(
                f"In {path}, a next observation is not its observation's stack moved on by one "
                "frame. Save stacks with the oldest frame first, or save single frames."
            )
        yield _as_rows(piece, np.array([is_new_episode, *ends[:-1]], bool), ends, env)
        is_new_episode = bool(ends[-1])
        total, unconnected = total + len(ends), unconnected + int(broken.sum())
    if unconnected > max(total / 2, 1):
        warnings.warn(
            f"In {path}, {unconnected:,} of {total:,} transitions do not lead to the next one, as "
            "if shuffled. No n-step return or frame stack can span them. Save them in order.",
            RingrlWarning,
            stacklevel=1,
        )


def spec_of_data(path: Path) -> EnvSpec:
    """Infers the spaces from a data set, for a run that has no environment."""
    with _opening(path):
        return minari_spec(path) if path.is_dir() else guess_spec(path)


@contextlib.contextmanager
def _opening(path: Path) -> Iterator[None]:
    if not path.exists():
        raise RefusedError(f"A data set is {FORMATS}, but there is no {path}.")
    try:
        yield
    except RingrlError:
        raise
    except Exception as error:  # zipfile, zlib, HDF5 and Minari raise many types for damage
        raise RefusedError(f"Cannot read {path} as {FORMATS}: {error}") from None


def _pieces(path: Path, env: EnvSpec) -> Iterator[Columns]:
    dropped, lacks_masks = 0, False
    with _opening(path):
        for stream in [read_minari(path, env)] if path.is_dir() else read_tables(path, env):
            pieces = (_checked(piece, env, path) for piece in stream if len(piece["rewards"]))
            for piece, following in _with_following(pieces):
                heartbeat.beat()
                if env.has_action_masks:
                    lacks_masks |= "action_masks" not in piece
                    piece = _with_masks(piece, following, env)
                if "next_observations" not in piece:
                    dropped += len(piece["rewards"])
                    piece = _with_next_observations(piece, following)
                    dropped -= len(piece["rewards"])
                if len(piece["rewards"]):
                    yield piece
    if lacks_masks:
        warnings.warn(
            f"{path} has no action_masks, so its transitions count as allowing every action, "
            "though the environment forbids some. Save action_masks with it.",
            RingrlWarning,
            stacklevel=1,
        )
    if dropped:
        warnings.warn(
            f"{path} has no next_observations, so the last step of each episode that did not "
            f"terminate is left out: {dropped:,} in all.",
            RingrlWarning,
            stacklevel=1,
        )


def _with_following(pieces: Iterator[Columns]) -> Iterator[tuple[Columns, Columns | None]]:
    return itertools.pairwise(itertools.chain(pieces, [None]))  # type: ignore[list-item]


def _rows_differ(one: Array, other: Array) -> Array:
    return np.asarray((one != other).any(tuple(range(1, one.ndim))))


def _with_masks(piece: Columns, following: Columns | None, env: EnvSpec) -> Columns:
    """Fills in missing masks. A next mask is the following row's mask if the step leads to that
    row. Any other missing mask allows every action."""
    everything = np.ones((len(piece["rewards"]), env.action_coding.options), bool)
    piece = {"action_masks": everything} | piece
    if "next_action_masks" in piece or "next_observations" not in piece:
        return piece
    after = {"action_masks": everything} | (following or piece)
    later = {
        name: np.concatenate([piece[name][1:], after[name][:1]])
        for name in ("observations", "action_masks")
    }
    is_unknown = _rows_differ(piece["next_observations"], later["observations"])
    return piece | {"next_action_masks": later["action_masks"] | is_unknown[:, None]}


def _with_next_observations(piece: Columns, following: Columns | None) -> Columns:
    """Takes each next observation from the following row.

    After a termination any observation will do, since no target uses it. A truncated step needs
    its real next observation, so it is dropped, and the step before it ends the episode.
    """
    unknown = piece["truncated"].copy()
    unknown[-1] |= following is None
    ended = piece["terminated"]
    truncated = np.append(
        piece["truncated"][1:] & ~ended[1:],
        following is not None and following["truncated"][0] and not following["terminated"][0],
    )
    derived = {"truncated": truncated & ~ended}
    for name in piece.keys() & {"observations", "action_masks"}:
        later = np.concatenate([piece[name][1:], (following or piece)[name][:1]])
        later[ended] = piece[name][ended]
        derived[f"next_{name}"] = later
    return {name: column[ended | ~unknown] for name, column in (piece | derived).items()}


def _as_rows(piece: Columns, begins: Array, ends: Array, env: EnvSpec) -> Rows:
    """Converts transitions to rows. Each frame of an episode's first stack becomes a row, and all
    but the newest of them serve only as history."""
    stack = piece["observations"].shape[1]
    rows = np.arange(len(begins)) + stack * np.cumsum(begins)
    records = np.zeros(rows[-1] + 1, record_dtype(env, ReplaySpec()))
    flags = np.zeros(len(records), np.int64)
    flags[rows] = ends
    records["observation"][rows] = piece["next_observations"][:, -1]
    records["action"][rows], records["reward"][rows] = piece["actions"], piece["rewards"]
    opening = rows[begins, None] + np.arange(-stack, 0)
    records["observation"][opening] = piece["observations"][begins]
    flags[opening[:, :-1]] = CONTEXT
    flags[opening[:, 0]] |= FIRST
    if env.has_action_masks:
        masks = records["action_mask"]
        masks[rows], masks[opening[:, -1]] = (
            piece["next_action_masks"],
            piece["action_masks"][begins],
        )
        masks[~masks.any(1)] = True
    return Rows(records, flags, age=0)


def _checked(columns: dict[str, Any], env: EnvSpec, path: Path) -> Columns:
    """Validates and converts the columns. Observations become [N, 1 or frame_stack, ...], and
    actions take the form that a policy returns."""
    count = len(columns["rewards"])

    def part_of(name: str, part: PartPath) -> Array:
        try:
            return np.asarray(pick(columns[name], part))
        except (LookupError, ValueError):
            raise RefusedError(f"{path} has no {part_name(part, name)}.") from None

    def convert(name: str, values: Array, space: Space, lead: tuple[int, ...] = ()) -> Array:
        shape, is_action = (count, *lead, *space.shape), "actions" in name.partition("[")[0]
        problem = f"{values.dtype} {list(values.shape[1:])}"
        if values.dtype.kind in "biuf" and np.squeeze(values).shape == tuple(
            n for n in shape if n != 1
        ):
            with np.errstate(all="ignore"):
                result: Array = values.astype(space.dtype).reshape(shape)
            is_float = result.dtype.kind == "f"
            fits = np.isfinite(result) if is_float else result == values.reshape(shape)
            if space.is_categorical or is_action:
                low, high = space.bounds()
                if is_float:  # scaling an action in float32 may leave it just past its bound
                    slack = _BOUND_SLACK * np.maximum(np.abs(low), np.abs(high))
                    near = result.clip(low, high)
                    result = np.where(np.abs(result - near) <= slack, near, result)
                fits &= (low <= result) & (result <= high)
            if fits.all():
                return result
            place = columns["place"](int(np.argwhere(~fits)[0, 0]))
            problem = f"the value {values.reshape(shape)[~fits][0]} at {place}"
        is_bounded = is_action and space.kind == "Box"
        bounds = f" from {list(space.low)} to {list(space.high)}" if is_bounded else ""
        raise RefusedError(f"In {path}, {name} has {problem}, but this run needs {space}{bounds}.")

    checked = {
        name: convert(name, columns[name], Space((), dtype))
        for name, dtype in {"rewards": "float32", "terminated": "bool", "truncated": "bool"}.items()
    }
    checked["rewards"] = columns["rewards"].reshape(count)  # checked as float32, stored unrounded
    if "scaled actions" in columns:
        scaled = columns["scaled actions"].reshape(count, -1)
        checked["actions"] = convert("scaled actions", scaled, env.policy_action)
    else:
        taken = np.zeros(count, env.action.stored)
        for part, leaf in env.action.leaves():
            values = part_of("actions", part)
            pick(taken, part)[...] = convert(part_name(part, "actions"), values, leaf)
        checked["actions"] = env.policy_actions(taken)
    for prefix in ("", "next_") if "next_observations" in columns else ("",):
        name, stacks = f"{prefix}observations", None
        for part, leaf in env.observation.leaves():
            values = part_of(name, part)
            # Stable-Baselines3 stores images with their channels first.
            if len(leaf.shape) == 3 and values.shape[1:] == (leaf.shape[2], *leaf.shape[:2]):
                values = values if values.shape[1:] == leaf.shape else np.moveaxis(values, 1, -1)
            if stacks is None:
                is_stacked = values.shape[1:] == (env.frame_stack, *leaf.shape)
                stacks = np.zeros(
                    (count, env.frame_stack if is_stacked else 1), env.observation.stored
                )
            pick(stacks, part)[...] = convert(
                part_name(part, name), values, leaf, stacks.shape[1:2]
            )
        assert stacks is not None
        checked[name] = stacks
        if env.has_action_masks:
            name, space = f"{prefix}action_masks", Space((env.action_coding.options,), "bool")
            if name in columns:
                checked[name] = convert(name, columns[name], space)
            elif (reader := MaskReader(env)).is_in_observation:
                checked[name] = np.array(list(map(reader.read_observation, stacks[:, -1])))
    return checked
