"""Array aliases, and the few array helpers that the whole IR shares."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Bools: TypeAlias = NDArray[np.bool_]
Shape: TypeAlias = tuple[int, ...]


def frozen(value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A read-only array that nobody else can write to, so that graphs can share it."""
    array = np.asarray(value, dtype=dtype, order="C")
    if array.flags.writeable:
        if isinstance(value, np.ndarray) and np.may_share_memory(array, value):
            array = array.copy()
        array.flags.writeable = False
    return array


def collapsed(array: Array) -> Array:
    """The smallest array that broadcasts to `array`."""
    for axis, length in enumerate(array.shape):
        if length > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if array.strides[axis] == 0 or (array == first).all():
                array = first
    while array.ndim and array.shape[0] == 1:
        array = array.reshape(array.shape[1:])
    return array


def with_axis(values: Shape, axis: int, value: int) -> Shape:
    """A shape, or strides or pads, with `value` at `axis`."""
    return (*values[:axis], value, *values[axis + 1 :])


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether an array of `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in pairs)


def aligned(*batches: Array) -> list[Array]:
    """Give batches one rank, so that their samples broadcast from the last axis."""
    rank = max(batch.ndim for batch in batches)
    return [x.reshape(x.shape[:1] + (1,) * (rank - x.ndim) + x.shape[1:]) for x in batches]


def along_rows(array: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """A per-channel array repeated along the rows of a tensor of `shape`.

    NumPy then runs one loop for each row, rather than a far shorter one for each pixel.
    """
    array = collapsed(array).astype(dtype)
    return np.tile(array, (*shape[-2:-1], 1)) if array.shape == shape[-1:] != () else array


def unbounded(array: ArrayLike) -> Array:
    """Python integers, which cannot overflow, in an array of at least one axis."""
    return np.atleast_1d(array).astype(object)
