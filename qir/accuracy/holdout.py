"""Keeps some calibration samples from the passes, to measure their result on."""

import numpy as np

from qir.data import Dataset
from qir.ir import Array, Graph, Ints
from qir.quantization import spread
from qir.summary import operations

FEWEST_TO_SPLIT = 16
_STRETCH = 64  # consecutive steps of a recording, where it has that many
_SHARE = 5  # at most one sample in this many is held out
_WORK = 5e7  # operations for measuring, which keeps it to a small part of compiling
# However large the model, the samples give this many output elements, within these counts.
_ELEMENTS, _FEWEST, _ENOUGH, _MOST = 8000, 4, 16, 256


def affordable(graph: Graph) -> int:
    """How many samples a check of `graph` takes, if there are plenty."""
    elements = sum(node.type.size for node in graph.outputs.values())
    least = np.clip(_ELEMENTS // elements, _FEWEST, _ENOUGH)
    return int(np.clip(_WORK // (sum(map(operations, graph.live_nodes)) + 1), least, _MOST))


def chosen(data: Dataset, count: int) -> Ints:
    """At most `count` samples from all over `data`. Of recordings they are the ends of some, so
    that errors have time to build up in the state, and what is left has no gaps."""
    if data.steps is None or count >= len(data):
        return spread(len(data), count)
    ends = np.flatnonzero(np.diff(data.steps, append=-1) != 1) + 1
    starts = np.concatenate([[0], ends[:-1]])
    picked = spread(len(ends), max(1, count // min(len(data) // len(ends), _STRETCH)))
    length = count // len(picked)
    return np.concatenate([np.arange(max(starts[i], ends[i] - length), ends[i]) for i in picked])


def split(graph: Graph, data: Dataset) -> tuple[Dataset, Dataset]:
    """Samples to fit and samples to measure on. With too few, the same ones do for both."""
    if len(data) < FEWEST_TO_SPLIT:
        return data, data
    count = min(affordable(graph), len(data) // _SHARE)
    if data.steps is not None:
        held = chosen(data, count)
    else:  # the samples that reach farthest set the ranges, so they are worth more to the fit
        candidates = chosen(data, count + -(-count // 8))
        reach = np.max([_reach(x) for x in data.read(candidates).x.values()], 0)
        held = np.sort(candidates[np.argsort(reach, kind="stable")[:count]])
    return data.subset(np.setdiff1d(np.arange(len(data)), held)), data.subset(held)


def _reach(x: Array) -> Array:
    """For each sample, the most standard deviations by which an element is off its mean."""
    x = x.reshape(len(x), -1)
    deviations = np.abs(x - x.mean(0, dtype=np.float64))
    scale = np.sqrt(np.square(deviations).mean(0))
    return np.asarray((deviations / np.where(scale > 0, scale, 1)).max(1))
