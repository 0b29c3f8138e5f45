"""How large values are in practice, for where range analysis proves too little.

Proven ranges grow with every layer, far past what any input reaches. So the float graph is run:
on the calibration samples or, with none, on probes that fill each input's range.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qir.data import Dataset
from qir.ir import Array, Graph, Node
from qir.ir.evaluate import Evaluator, input_values
from qir.ops import Input
from qir.state import loop_data

UNDECLARED_MAGNITUDE = 2.0**15 - 1  # of an input that nothing is known of: 16-bit samples fit
_BATCH_ELEMENTS = 1 << 20
_PROBE_ELEMENTS = 1 << 16  # small graphs get more probes, up to this many elements of a tensor
_PROBE_PATTERNS = 6
_MAX_PROBE_ROUNDS = 16


class Magnitudes(NamedTuple):
    usual: float  # the peak of an ordinary sample: precision is measured against it
    greatest: float  # over all samples


class Ranges:
    """The magnitudes of the values of `graph`, which runs only when one is first asked for."""

    def __init__(self, graph: Graph, data: Dataset | None = None) -> None:
        self._graph, self._data = graph, data
        self.is_calibrated = data is not None
        self.is_declared = all(map(declared_range, graph.inputs))

    def __getitem__(self, node: Node) -> Magnitudes:
        return self._magnitudes[node]

    def inside(self, loop: Node, body: Graph) -> "Ranges":
        """The ranges of `body`, which stands for that of `loop`."""
        return Ranges(body, self._loop_data.get(loop))

    @cached_property
    def _loop_data(self) -> dict[Node, Dataset]:
        return {} if self._data is None else loop_data(self._graph, self._data)

    @cached_property
    def _magnitudes(self) -> dict[Node, Magnitudes]:
        if self._data is not None:
            peaks = self._peaks(batch.x for batch in self._data.batches(self._batch_size))
            return {node: Magnitudes(*[float(p.max())] * 2) for node, p in peaks.items()}
        # An input with no range must be right for standardised data and for the largest it takes.
        usual = extreme = self._peaks(self._probes(1.0))
        if not self.is_declared:
            extreme = self._peaks(self._probes(UNDECLARED_MAGNITUDE))
        return {
            node: Magnitudes(
                float(np.median(ordinary)) if (ordinary := p[(p > 0) & (p < np.inf)]).size else 0.0,
                float(max(p.max(), extreme[node].max())),
            )
            for node, p in usual.items()
        }

    @cached_property
    def _layers(self) -> list[Node]:
        return [node for node in self._graph.live_nodes if not node.is_constant]

    @cached_property
    def _largest_tensor(self) -> int:
        return max(node.type.size for node in self._layers)

    @property
    def _batch_size(self) -> int:
        return max(1, _BATCH_ELEMENTS // self._largest_tensor)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._layers)

    def _peaks(self, batches: Iterable[dict[str, Array]]) -> dict[Node, Array]:
        """The greatest magnitude of each value in each sample.

        Infinity counts where it arises, as in a division by zero, and not in what follows from it.
        """
        peaks: dict[Node, list[Array]] = {node: [] for node in self._layers}
        for batch in batches:
            given, spoilt = input_values(self._graph.inputs, batch), set[Node]()
            for node, values in itertools.chain(given.items(), self._evaluator.walk(given)):
                sizes = np.abs(node.type.real(values)).reshape(len(values), -1)
                counts = ~np.isnan(sizes) if spoilt.isdisjoint(node.inputs) else np.isfinite(sizes)
                if not np.isfinite(sizes).all():
                    spoilt.add(node)
                peaks[node].append(sizes.max(1, where=counts, initial=0))
        return {node: np.concatenate(parts).astype(np.float64) for node, parts in peaks.items()}

    def _probes(self, undeclared: float) -> Iterator[dict[str, Array]]:
        """Batches of inputs that fill their ranges, which are `±undeclared` where none is known."""
        rng = np.random.default_rng(0)
        rounds = min(_PROBE_ELEMENTS // (self._largest_tensor * _PROBE_PATTERNS), _MAX_PROBE_ROUNDS)
        samples = {}
        for x in self._graph.inputs:
            lo, hi = declared_range(x) or (-undeclared, undeclared)
            samples[x.name] = lo + (hi - lo) * _patterns(rng, max(rounds, 1), x.shape)
        for start in range(0, max(rounds, 1) * _PROBE_PATTERNS, self._batch_size):
            yield {name: x[start : start + self._batch_size] for name, x in samples.items()}


def declared_range(node: Node) -> tuple[float, float] | None:
    """The reals that an input can take, if its type or its op says."""
    assert isinstance(node.op, Input)
    if node.is_float:
        return node.op.range
    ends = node.type.real(np.stack(np.broadcast_arrays(node.bounds.lo, node.bounds.hi)), np.float64)
    return float(ends.min()), float(ends.max())


def _patterns(rng: np.random.Generator, rounds: int, shape: tuple[int, ...]) -> Array:
    """Samples from 0 to 1: noise, corners, and corners that stay the same along some axes, which
    is what filters with weights of one sign respond to most."""

    def corners(kept: Iterable[bool]) -> Array:
        lengths = [length if keep else 1 for length, keep in zip(shape, kept, strict=True)]
        return np.broadcast_to(rng.integers(0, 2, lengths), shape)

    samples: list[Array] = []
    for _ in range(rounds):
        samples += [rng.random(shape), rng.random(shape), corners([True] * len(shape))]
        samples += [corners(rng.random(len(shape)) < 0.5) for _ in range(_PROBE_PATTERNS - 3)]
    samples[-2:] = np.zeros(shape), np.ones(shape)
    return np.stack(samples).astype(np.float32)
