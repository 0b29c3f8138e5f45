"""Keeps some calibration samples from the passes, to measure their result on."""

import numpy as np

from qir.data import Dataset
from qir.ir import Array, Graph
from qir.quantization import spread
from qir.summary import operations

FEWEST_TO_SPLIT = 16
_SHARE = 5  # at most one sample in this many is held out
_WORK = 1e8  # operations for measuring, which keeps it to a small part of compiling
# However large the model, the samples give this many output elements, within these counts.
_ELEMENTS, _FEWEST, _ENOUGH, _MOST = 8000, 4, 16, 256


def affordable(graph: Graph) -> int:
    """How many samples a check of `graph` takes, if there are plenty."""
    elements = sum(node.type.size for node in graph.outputs.values())
    least = np.clip(_ELEMENTS // elements, _FEWEST, _ENOUGH)
    return int(np.clip(_WORK // (sum(map(operations, graph.live_nodes)) + 1), least, _MOST))


def split(graph: Graph, data: Dataset) -> tuple[Dataset, Dataset]:
    """Samples to fit and samples to measure on. With too few, the same ones do for both."""
    if len(data) < FEWEST_TO_SPLIT:
        return data, data
    count = min(affordable(graph), len(data) // _SHARE)
    # The samples that reach farthest set the ranges, so they are worth more to the fit.
    candidates = spread(len(data), count + -(-count // 8))
    reach = np.max([_reach(x) for x in data.read(candidates).x.values()], 0)
    held = np.sort(candidates[np.argsort(reach, kind="stable")[:count]])
    return data.subset(np.setdiff1d(np.arange(len(data)), held)), data.subset(held)


def _reach(x: Array) -> Array:
    """For each sample, the most standard deviations by which an element is off its mean."""
    x = x.reshape(len(x), -1)
    deviations = np.abs(x - x.mean(0, dtype=np.float64))
    scale = np.sqrt(np.square(deviations).mean(0))
    return np.asarray((deviations / np.where(scale > 0, scale, 1)).max(1))
