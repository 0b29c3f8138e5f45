"""Arrays that stay on disk, so that memory does not grow with the number of samples."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from qir.errors import DataError
from qir.ir import Array, Shape

_HELD_ELEMENTS = 1 << 22


class StoredArray:
    """An array in a file, which it closes when it is itself dropped."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._layout: dict[str, Any] = {}
        weakref.finalize(self, file.close)

    def view(self) -> Array:
        """A fresh map of the array. The pages that it touches are released with it."""
        if not math.prod(self._layout["shape"]):
            return np.empty(0)
        return np.asarray(np.memmap(self._file, mode="r", **self._layout))


class NpyArray(StoredArray):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        file.seek(0)
        first = npy.read_magic(file) == (1, 0)
        shape, by_column, dtype = (
            npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        )(file)
        if dtype.kind not in "biuf":
            raise ValueError(f"it holds {dtype} elements, and not real numbers")
        offset = file.tell()
        if (
            file.seek(0, os.SEEK_END) - offset < math.prod(shape) * dtype.itemsize
            or min(shape, default=0) < 0
        ):
            raise ValueError(f"it is too short for its shape, {list(shape)}")
        self._layout = {"dtype": dtype, "shape": shape, "offset": offset}
        self._layout["order"] = "F" if by_column else "C"


class Spool(StoredArray):
    """Float32 batches, kept as they come: their source may not give them a second time."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(_scratch_file())
        self._layout = {"dtype": np.float32, "shape": (0, *shape)}

    def __len__(self) -> int:
        return int(self._layout["shape"][0])

    def append(self, batch: Array) -> None:
        try:
            self._file.write(batch.data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"cannot keep the batches in {tempfile.gettempdir()}: {error}"
            ) from None
        self._layout["shape"] = (len(self) + len(batch), *batch.shape[1:])


def open_npy(path: Path) -> StoredArray:
    with _reading(path):
        return NpyArray(path.open("rb"))


def npz_names(path: Path) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, name: str) -> StoredArray:
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
        file = _scratch_file()
        shutil.copyfileobj(member, file)
        return NpyArray(file)


def scratch_array(shape: Shape) -> Array:
    """Room for float32 elements, which is on disk if they are many."""
    if math.prod(shape) <= _HELD_ELEMENTS:
        return np.empty(shape, np.float32)
    with _scratch_file() as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))


def _scratch_file() -> IO[bytes]:
    return tempfile.TemporaryFile()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    except (
        *(ValueError, EOFError, RuntimeError, SyntaxError, TypeError, TokenError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:
        raise DataError(f"cannot read {path}: {error}; write it again with NumPy") from None
