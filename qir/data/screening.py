"""Finds what would mislead calibration in real data: glitches, and samples that repeat others."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from qir.data.dataset import Dataset
from qir.ir import Array, Evaluator, Graph, Ints, Node, Trait, input_values

_BATCH_ELEMENTS = 1 << 19
_KEPT = 16  # the farthest samples of each channel, which show what its tail is like
_SAMPLES_PER_GLITCH, _MOST_GLITCHES = 50, 4  # any more are part of the distribution
# A glitch lies this many times as far out as the next sample, and farther than a heavy tail
# explains: the gap is over the cube of the ratio that the others span, which a Pareto tail of any
# index gives one time in 200.
_GAP, _TAIL_POWER = 4, 3
_MOST_CHANNELS = 128  # more, such as a waveform's instants, are judged as one, or some would be odd
_NEAR = 0.02  # the squared distance of near copies, as a share of the variance within one
_FEWEST_PLACES, _SKETCH_CHANNELS, _SKETCH = 16, 8, 256  # near copies are compared on a sketch
_REMEMBERED = 256  # the latest distinct samples, with which a new one is compared


class Screened(NamedTuple):
    data: Dataset  # without glitches and exact copies; its `scenes` say which are near copies
    glitches: list[int]
    distinct: int


def screened(data: Dataset, graph: Graph) -> Screened:
    if data.steps is not None:  # a recording's steps depend on each other
        return Screened(data, [], len(data))
    inputs = [_Input(graph, node) for node in graph.inputs]
    first_copies: dict[bytes, int] = {}
    size, done = max(_BATCH_ELEMENTS // sum(node.type.size for node in graph.inputs), _KEPT // 4), 0
    for batch in data.batches(size):
        arrays = [np.ascontiguousarray(batch.x[each.node.name]) for each in inputs]
        new = []
        for i, sample in enumerate(zip(*arrays, strict=True)):
            digest = b"".join(hashlib.sha1(x.tobytes()).digest() for x in sample)
            new.append(first_copies.setdefault(digest, done + i) == done + i)
        for each, x in zip(inputs, arrays, strict=True) if any(new) else ():
            each.add(x[new], done + np.flatnonzero(new))
        done += len(new)

    unique = np.array(list(first_copies.values()))
    most = min(max(len(unique) // _SAMPLES_PER_GLITCH, 1), _MOST_GLITCHES)
    suspects = sorted({i for each in inputs for i in each.outliers(most)})
    # One on which the model overflows is a sign of worse, so it stays for calibration to refuse.
    glitches = suspects if 0 < len(suspects) <= most and _is_finite(graph, data, suspects) else []
    kept = ~np.isin(unique, glitches)
    scenes = _scenes([each.sketches()[kept] for each in inputs])
    distinct = len(np.unique(scenes))
    if distinct < len(data):
        data = data.subset(unique[kept])
        data.scenes = scenes
    return Screened(data, glitches, distinct)


class _Input:
    """How far each channel of an input reaches in its farthest samples, and a sketch of each."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.node, self._layouts = node, list[Node]()
        while (reader := graph.sole_reader(node)) and reader.has(Trait.LAYOUT | Trait.AFFINE):
            self._layouts += [reader] * reader.has(Trait.LAYOUT)
            node = reader
        channels, places = node.type.channels, node.type.size // node.type.channels
        self._centre: Array | None = None
        groups = 1 if channels > _MOST_CHANNELS else channels
        self._reach: Array = np.zeros((0, groups), np.float32)
        self._samples: Array = np.zeros((0, groups), np.int64)
        random, count = np.random.default_rng(0), min(channels, _SKETCH_CHANNELS)
        some = random.permutation(places)[: _SKETCH // count * (places >= _FEWEST_PLACES)]
        flat = some[:, None] * channels + random.permutation(channels)[:count]
        self._sketched: Any = (slice(None), *np.unravel_index(flat, node.shape or (1,)))
        self._sketches: list[Array] = []

    def add(self, x: Array, samples: Ints) -> None:
        for layout in self._layouts:
            x = layout.op.compute(x)
        lo = hi = x = x.reshape(len(x), -1) if x.ndim < 2 else x
        self._sketches.append(x[self._sketched])
        while lo.ndim > 2:
            lo, hi = lo.min(1), hi.max(1)
        if lo.shape[1] > _MOST_CHANNELS:
            lo, hi = lo.min(1, keepdims=True), hi.max(1, keepdims=True)
        if self._centre is None:
            self._centre = np.median(lo / 2 + hi / 2, 0)
        reach = np.concatenate([self._reach, np.maximum(hi - self._centre, self._centre - lo)])
        owners = np.concatenate([self._samples, np.broadcast_to(samples[:, None], lo.shape)])
        order = np.argsort(-reach, 0, kind="stable")[: 2 * _KEPT]
        self._reach, self._samples = (np.take_along_axis(a, order, 0) for a in (reach, owners))

    def outliers(self, most: int) -> set[int]:
        """The samples that stand apart in some channel, up to `most` for each."""
        if not self.node.is_float or len(self._reach) < _KEPT:
            return set()
        found: set[int] = set()
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = np.log(self._reach[: len(self._reach) // 2])
            for count in range(1, most + 1):
                gap, span = reach[count - 1] - reach[count], reach[count] - reach[-1]
                apart = gap > np.maximum(np.log(_GAP), _TAIL_POWER * span)
                found.update(self._samples[:count, apart].ravel().tolist())
        return found

    def sketches(self) -> Array:
        """[samples, places, channels], each channel of unit variance."""
        x = np.concatenate(self._sketches).astype(np.float64)
        return np.asarray(x / np.maximum(x.std((0, 1)), 1e-300)) if x.size else x


def _is_finite(graph: Graph, data: Dataset, samples: list[int]) -> bool:
    given = input_values(graph.inputs, data.read(np.array(samples)).x)
    results = Evaluator(graph.live_nodes).run(given, graph.outputs.values())
    return all(np.isfinite(y).all() for y in results)


def _scenes(sketches: list[Array]) -> Ints:
    """For each sample, the first one that it nearly repeats in every input."""
    scenes = np.arange(len(sketches[0]))
    if not all(x.size for x in sketches):  # rows of a table have no variance of their own
        return scenes
    limits = [_NEAR * x.var(1).sum(1) * x.shape[1] for x in sketches]
    firsts: list[int] = []
    for i in range(len(scenes)):
        known = np.array(firsts[-_REMEMBERED:], np.int64)
        for x, limit in zip(sketches, limits, strict=True):
            known = known[np.square(x[known] - x[i]).sum((1, 2)) < limit[i]]
        if len(known):
            scenes[i] = known[0]
        else:
            firsts.append(i)
    return scenes
