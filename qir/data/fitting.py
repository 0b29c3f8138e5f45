"""Makes the arrays that users have fit a graph's inputs, or says why they do not."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qir.errors import DataError, unknown
from qir.ir import Array, Ints, Node, Shape

_PENALTY = -1e9  # hides from a softmax as minus infinity does


def as_array(value: Any, what: str) -> Array:
    """An array of numbers from an array, a tensor of any device, or nested lists."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{what} must hold real numbers, not {array.dtype} elements")
    return array


def by_input(inputs: Sequence[Node], ordered: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One value for each of `inputs`, from those given in order and by name."""
    names = [node.name for node in inputs]
    given = dict(zip(names, ordered, strict=False))
    if strange := [name for name in named if name not in names]:
        raise DataError(unknown("input", strange[0], names))
    if len(ordered) + len(named) != len(names) or given.keys() & named.keys():
        raise DataError(f"the model takes one array for each of its inputs: {', '.join(names)}")
    return [(given | dict(named))[name] for name in names]


def fitted(array: Array, node: Node, origin: str = "the data") -> tuple[Array, bool]:
    """A view of `array` as a batch for input `node`, and whether it had a batch axis."""
    if not array.size:
        raise DataError(f"{origin} is empty, but {_wanted(node)}, with N at least 1")
    for arrange in (_as_it_is, _channels_moved, _channel_added):
        for batch in (array, array[None]):
            if batch.ndim and (arranged := arrange(batch, node.shape)) is not None:
                return arranged, batch is array
    raise DataError(f"{origin} has shape {list(array.shape)}, but {_wanted(node)}")


def _wanted(node: Node) -> str:
    return f"input {node.name!r} expects [{', '.join(['N', *map(str, node.shape)])}]"


def _as_it_is(batch: Array, shape: Shape) -> Array | None:
    return batch if batch.shape[1:] == shape else None


def _channels_moved(batch: Array, shape: Shape) -> Array | None:
    moves = (np.moveaxis(batch, -1, 1), np.moveaxis(batch, 1, -1)) if batch.ndim > 2 else ()
    return next((moved for moved in moves if moved.shape[1:] == shape), None)


def _channel_added(batch: Array, shape: Shape) -> Array | None:
    fits = shape in ((1, *batch.shape[1:]), (*batch.shape[1:], 1))
    return batch.reshape(len(batch), *shape) if fits else None


def reals(batch: Array, name: str, samples: Ints | None = None, origin: str = "the data") -> Array:
    """`batch` as contiguous, finite float32. `samples` are the numbers that its rows go by."""
    if batch.dtype == np.float32:
        x = np.ascontiguousarray(batch)
    else:
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(batch, np.float32)
    # A finite sum of squares clears every element at a fraction of the cost.
    if batch.dtype.kind == "f" and not math.isfinite(np.vdot(x, x)):
        if ((batch == 0) | np.isneginf(batch)).all():  # an additive mask, as PyTorch makes them
            return x.clip(_PENALTY)
        for row in np.flatnonzero(~np.isfinite(x.reshape(len(x), -1)).all(1)):
            raise DataError(
                f"sample {row if samples is None else samples[row]} of {origin} holds "
                f"{'NaN' if np.isnan(x[row]).any() else 'an infinity'}, but input {name!r} "
                "expects finite values; repair or remove it"
            )
    return x


def common_length(batches: Mapping[str, Array], origin: str = "the data") -> int:
    counts = {name: len(batch) for name, batch in batches.items()}
    if len(set(counts.values())) > 1:
        raise DataError(f"{origin} must have as many samples for each input, but has {counts}")
    return next(iter(counts.values()))


def by_sample(y: Array, count: int, origin: str) -> Array:
    """`y`, which must have a label for each of `count` samples."""
    y = y.reshape(1) if y.ndim == 0 else y
    if len(y) != count:
        raise DataError(f"{origin} has {count} samples but {len(y)} labels; it needs one for each")
    return y


def labels(y: Array, count: int, origin: str) -> Array:
    """`y` as one class number for each sample, if that is what it says; else as it is."""
    y = by_sample(y, count, origin)
    if not np.isfinite(y).all():
        raise DataError(f"the labels of {origin} hold NaN or an infinity; repair or remove those")
    if y.size == count:
        whole = (y % 1 == 0).all() and np.abs(y.astype(np.float64)).max() < 2**53
        return y.reshape(count).astype(np.int64) if whole else y
    if y.ndim == 2 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        return np.asarray(y.argmax(1))
    return y
