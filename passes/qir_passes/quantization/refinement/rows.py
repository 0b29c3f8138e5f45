"""A sample of the sums of products that a layer computes, as rows of a matrix."""

import math

import numpy as np

from qir.ir import Array, Floats, Ints, Node
from qir.ops import Conv, Linear
from qir.quantization import spread
from qir_passes.quantization.refinement.sweep import chunks

_DRAWS = 3  # for each place at most, which leaves out few of even the lightest


class Rows:
    """The sums at some `places`, numbered in order over all the samples."""

    coupling: Array | None = None  # [filters, filters]: how their errors add up, if that is known

    def __init__(self, layer: Node, places: Ints) -> None:
        self._layer, self.places = layer, places

    def inputs(self, x: Array) -> Array:
        return input_rows(self._layer, x, self.places)

    def results(self, y: Array) -> Array:
        return output_rows(self._layer, y, self.places)


def chosen_rows(layer: Node, samples: int, count: int) -> Ints:
    """Up to `count` of the layer's places in all the samples, numbered in order."""
    return spread(samples * layer.type.size // layer.type.channels, count)


def weighted_rows(weights: Floats, count: int) -> Ints:
    """As `chosen_rows`, but each place is drawn in proportion to its weight, perhaps repeatedly."""
    count, totals = min(count, _DRAWS * weights.size), np.cumsum(weights)
    return np.asarray(np.searchsorted(totals, (np.arange(count) + 0.5) * (totals[-1] / count)))


def input_rows(layer: Node, x: Array, rows: Ints) -> Array:
    """What the filters multiply at each of `rows`: [groups, rows, filter elements]."""
    op = layer.op
    assert isinstance(op, Linear)
    if not isinstance(op, Conv):
        return np.asarray(x.reshape(-1, x.shape[-1])[rows][None])
    window, groups = layer.inputs[1].shape[1:3], op.groups
    sample, down, across = np.unravel_index(rows, (len(x), *layer.shape[:2]))
    out = np.empty((groups, len(rows), *window, x.shape[-1] // groups), x.dtype)
    for part in chunks(len(x), x[0].size // 8 + 1):
        here = slice(*np.searchsorted(sample, (part.start, part.stop)))
        if here.start == here.stop:
            continue
        first, last = sample[here][[0, -1]]
        patches = op.patches(x[first : last + 1], window)
        patches = patches[sample[here] - first, down[here], across[here]]
        out[:, here] = np.moveaxis(patches.reshape(*patches.shape[:3], groups, out.shape[-1]), 3, 0)
    return out.reshape(groups, len(rows), math.prod(out.shape[2:]))


def output_rows(layer: Node, y: Array, rows: Ints) -> Array:
    """The layer's result `y` at each of `rows`: [groups, rows, filters of a group]."""
    assert isinstance(layer.op, Linear)
    picked = y.reshape(-1, layer.type.channels)[rows]
    return np.ascontiguousarray(picked.reshape(len(rows), layer.op.group_count, -1).swapaxes(0, 1))


def by_group(layer: Node, filters: Array) -> Array:
    """From [filters, elements] to [groups, elements, filters of a group]."""
    assert isinstance(layer.op, Linear)
    return filters.reshape(layer.op.group_count, -1, filters.shape[-1]).swapaxes(1, 2)
