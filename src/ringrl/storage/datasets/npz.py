"""Writes and reads `.npz` files piece by piece. numpy's own functions hold whole arrays."""

import ast
import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ringrl.core.spaces import Array
from ringrl.storage.datasets.transitions import Piece

FORMAT_VERSION = 1
"""The version is stored in the archive's comment, so that every entry can be a column."""


def write_npz(
    path: Path, pieces: Callable[[], Iterator[Piece]], columns: Sequence[str], count: int
) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = f"ringrl export, format_version {FORMAT_VERSION}".encode()
        for column in columns:
            with archive.open(f"{column}.npy", "w", force_zip64=True) as member:
                for index, piece in enumerate(pieces()):
                    values = piece[column]
                    if index == 0:
                        _write_header(member, values.dtype, (count, *values.shape[1:]))
                    member.write(values.tobytes())


def _write_header(member: IO[bytes], dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> None:
    """Writes the header that `np.save` would. Non-ASCII keys, such as "größe", need version 3 of
    the format, for which numpy has no public writer."""
    text = repr({"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    header = text.encode().ljust(math.ceil((len(text.encode()) + 13) / 64) * 64 - 13) + b"\n"
    member.write(npy.magic(2 if text.isascii() else 3, 0) + len(header).to_bytes(4, "little"))
    member.write(header)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[dict[str, "NpyReader"]]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
        yield {
            name.removesuffix(".npy"): NpyReader(stack.enter_context(archive.open(name)))
            for name in archive.namelist()
            if name.endswith(".npy") and not name.startswith("__MACOSX/")
        }


class NpyReader:
    """A stored array that reads only the requested rows. It unpickles nothing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        major, _ = npy.read_magic(file)
        size = int.from_bytes(file.read(2 if major == 1 else 4), "little")
        header = ast.literal_eval(file.read(size).decode("utf-8" if major > 2 else "latin-1"))
        self.dtype, self.shape = npy.descr_to_dtype(header["descr"]), header["shape"]
        self._is_fortran, self._start = header["fortran_order"], file.tell()

    def __getitem__(self, rows: slice | tuple[()]) -> Any:
        if self._is_fortran or not isinstance(rows, slice):
            return self._whole[rows]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + rows.start * row_bytes)
        data = self._file.read((rows.stop - rows.start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(rows.stop - rows.start, *self.shape[1:])

    @cached_property
    def _whole(self) -> Array:
        """The whole array. In Fortran order, which pandas gives, each row spans the whole file."""
        self._file.seek(self._start)
        values = np.frombuffer(self._file.read(), self.dtype)
        return values.reshape(self.shape, order="F" if self._is_fortran else "C")
