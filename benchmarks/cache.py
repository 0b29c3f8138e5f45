"""Files that are slow to make, kept between runs under build/benchmarks/."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CHECKOUT = Path(__file__).resolve().parents[1]
CACHE = CHECKOUT / "build" / "benchmarks"


def cached_file(name: str, write: Callable[[Path], object], recompute: bool = False) -> Path:
    """The path of a cache entry, made by `write` if need be. No reader sees half a file."""
    path = CACHE / name
    if recompute or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
        try:
            write(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def cached_array(name: str, compute: Callable[[], Array], recompute: bool = False) -> Array:
    path = cached_file(f"{name}.npy", lambda out: np.save(out, compute()), recompute)
    array: Array = np.load(path)
    return array
