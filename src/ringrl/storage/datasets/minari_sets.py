"""Reads and writes Minari data sets.

Minari does the reading and writes the metadata. The episodes are written here, because Minari holds
each whole episode in memory, and its only compression is lossy JPEG for images.
"""

import io
import os
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ringrl.core.action_masks import MASK_KEY
from ringrl.core.errors import RefusedError, needing_extra
from ringrl.core.gym_spaces import read_action_space, read_observation_space, to_gymnasium
from ringrl.core.spaces import Array, Space, map_parts
from ringrl.core.specs import EnvSpec
from ringrl.storage.datasets.transitions import Piece, columns_of, exported_stack

EPISODE_OVERHEAD_BYTES = 16 << 10
_BUFFER_BYTES = 4 << 20
_CHUNK_BYTES = 256 << 10
_WORTH_COMPRESSING_BYTES = 4096
_STEP_COLUMNS = {
    "rewards": "rewards",
    "terminations": "terminated",
    "truncations": "truncated",
}


def dataset_id_of(folder: Path) -> str | None:
    """Returns the id for `minari.load_dataset`, or None if `folder` is outside Minari's root."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari/datasets")).resolve()
    folder = folder.resolve()
    return folder.relative_to(root).as_posix() if folder.is_relative_to(root) else None


def write_minari(
    folder: Path, dataset_id: str, pieces: Iterator[Piece], env: EnvSpec, gymnasium_spec: Any
) -> None:
    with needing_extra("minari", "A Minari data set"):
        import h5py
        import minari
        import minari.namespace
        from minari.dataset.minari_storage import MinariStorage

        folder.mkdir()
        spaces = to_gymnasium(env.observation, exported_stack(env)), to_gymnasium(env.action)
        storage = MinariStorage.new(folder / "data", *spaces, gymnasium_spec, jpeg_encoding=False)
    episodes = steps = 0
    with (
        _DeferringFile(folder / "data/main_data.hdf5", "w+") as raw,
        h5py.File(raw, "w", track_order=True) as file,
    ):
        episode = None
        for piece in pieces:
            if raw.failure:
                break
            columns = {column: piece[column] for column in columns_of(env)}
            ended = columns["terminated"] | columns["truncated"]
            begin = 0
            for end in sorted({*(np.flatnonzero(ended) + 1).tolist(), len(piece)}):
                episode = episode or _Episode(file.create_group(f"episode_{episodes}"), env)
                episode.add(columns, slice(begin, end))
                if ended[end - 1]:
                    steps += episode.finish(episodes)
                    episode, episodes = None, episodes + 1
                begin = end
    totals = {"total_episodes": episodes, "total_steps": steps, "dataset_size": storage.get_size()}
    storage.update_metadata(
        totals | {"dataset_id": dataset_id, "minari_version": minari.__version__}
    )
    namespace = dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)


class _DeferringFile(io.FileIO):
    """A file that defers write errors until it closes. HDF5 crashes the process if it sees one."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data)
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.failure = error
        return size or 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.failure:
            raise self.failure


class _Episode:
    def __init__(self, group: Any, env: EnvSpec) -> None:
        self._group, self._env = group, env
        self._buffers: dict[str, list[Array]] = {}
        self._buffered_bytes = self._steps = 0

    def add(self, columns: dict[str, Array], rows: slice) -> None:
        # An episode has one more observation than it has steps.
        moments = [("next_", rows)]
        if not self._steps:
            moments.insert(0, ("", slice(rows.start, rows.start + 1)))
        for prefix, some in moments:
            self._add_parts(
                "observations", self._env.observation, columns[f"{prefix}observations"][some]
            )
            if self._env.has_action_masks:
                self._buffer("infos/action_mask", columns[f"{prefix}action_masks"][some])
            if self._env.takes_turns:
                self._buffer("infos/seat", columns[f"{prefix}seats"][some])
        self._add_parts("actions", self._env.action, columns["actions"][rows])
        for name, column in _STEP_COLUMNS.items():
            self._buffer(name, columns[column][rows])
        self._steps += rows.stop - rows.start
        if self._buffered_bytes >= _BUFFER_BYTES:
            self._flush(is_last=False)

    def finish(self, number: int) -> int:
        self._flush(is_last=True)
        self._group.attrs.update(id=number, total_steps=self._steps)
        return self._steps

    def _add_parts(self, name: str, space: Space, values: Array) -> None:
        if not space.parts:
            self._buffer(name, values)
        for key, part in space.parts.items():
            if "/" in key:
                raise RefusedError(f"Minari cannot store the key {key!r}. Export an .npz instead.")
            stored = f"_index_{key}" if space.kind == "Tuple" else key
            self._add_parts(f"{name}/{stored}", part, values[key])

    def _buffer(self, name: str, values: Array) -> None:
        self._buffers.setdefault(name, []).append(values)
        self._buffered_bytes += values.nbytes

    def _flush(self, is_last: bool) -> None:
        for name, parts in self._buffers.items():
            values = np.concatenate(parts)
            if name in self._group:
                stored = self._group[name]
                stored.resize(len(stored) + len(values), axis=0)
                stored[-len(values) :] = values
            elif is_last and values.nbytes < _WORTH_COMPRESSING_BYTES:
                self._group[name] = values
            else:
                shape = values.shape[1:]
                rows = min(max(_CHUNK_BYTES // values[:1].nbytes, 1), len(values))
                self._group.create_dataset(
                    name, data=values, chunks=(rows, *shape), maxshape=(None, *shape), compression=1
                )
        self._buffers, self._buffered_bytes = {}, 0


def _open(folder: Path) -> Any:
    with needing_extra("minari", "A Minari data set"):
        import minari

        return minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)


def minari_spec(folder: Path) -> EnvSpec:
    dataset = _open(folder)
    env = EnvSpec(
        observation=read_observation_space(dataset.observation_space),
        action=read_action_space(dataset.action_space),
    )
    has_masks = MASK_KEY in (dataset[0].infos or {}) or MASK_KEY in env.observation.parts
    return replace(env, has_action_masks=has_masks and not env.is_continuous)


def read_minari(folder: Path, env: EnvSpec) -> Iterator[dict[str, Any]]:
    """Yields each episode as columns. Observations are arrays, nested in dicts and tuples."""
    for episode in _open(folder).iterate_episodes():
        columns = {column: getattr(episode, name) for name, column in _STEP_COLUMNS.items()}
        columns["actions"] = episode.actions
        columns["place"] = f"episode {episode.id}, step {{}}".format
        masks = (episode.infos or {}).get(MASK_KEY)
        for prefix, rows in {"": np.s_[:-1], "next_": np.s_[1:]}.items():
            columns[f"{prefix}observations"] = map_parts(itemgetter(rows), episode.observations)
            if masks is not None and env.has_action_masks:
                columns[f"{prefix}action_masks"] = masks[rows]
        yield columns
