"""Using part of the calibration data."""

import numpy as np

from qir.data import Dataset
from qir.ir import Graph, Ints

_CHEAP_ELEMENTS = 1 << 22  # activations, over all layers and samples, that take next to no time


def spread(total: int, count: int) -> Ints:
    """`count` of the numbers below `total`, one from each equal stretch, in rising order.

    The place in each stretch is random, so that it cannot fall in step with the data's own order.
    """
    if count >= total:
        return np.arange(total)
    ends = np.arange(count + 1) * total // count
    return np.random.default_rng(0).integers(ends[:-1], ends[1:])


def some_samples(graph: Graph, data: Dataset, count: int | None) -> Dataset:
    """`count` of the samples, or more if the graph is so small that they cost nothing."""
    elements = sum(node.type.size for node in graph.nodes if not node.is_constant)
    if count is None or (count := max(count, _CHEAP_ELEMENTS // elements)) >= len(data):
        return data
    return data.subset(spread(len(data), count))
