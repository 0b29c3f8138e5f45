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
from qir.integer_forms.affine import Affine
from qir.integer_forms.spans import spanning_octaves
from qir.ir import Array, Graph, Node, Trait, ancestry
from qir.ir.evaluate import Evaluator, input_values
from qir.ops import Input, Quantize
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
        self._known: dict[Node, Magnitudes] = {}

    def __getitem__(self, node: Node) -> Magnitudes:
        if node not in self._known:
            # Often only a model's front end has values without quantizers, so that runs first.
            first = () if self._known else ancestry([node, *spanning_octaves(self._graph)])
            layers = [x for x in first or self._graph.live_nodes if not x.is_constant]
            self._known = self._magnitudes(layers) | self._known
        return self._known[node]

    def inside(self, loop: Node, body: Graph) -> "Ranges":
        """The ranges of `body`, which stands for that of `loop`."""
        return Ranges(body, self._loop_data.get(loop))

    @cached_property
    def _loop_data(self) -> dict[Node, Dataset]:
        return {} if self._data is None else loop_data(self._graph, self._data)

    def _magnitudes(self, layers: list[Node]) -> dict[Node, Magnitudes]:
        if self._data is not None:
            peaks = self._peaks(layers, (x.x for x in self._data.batches(self._batch_size)))
            return {node: Magnitudes(*[float(p.max())] * 2) for node, p in peaks.items()}
        # An input with no range must be right for standardised data and for the largest it takes.
        usual = extreme = self._peaks(layers, self._probes(1.0))
        if not self.is_declared:
            extreme = self._peaks(layers, self._probes(UNDECLARED_MAGNITUDE))
        return {
            node: Magnitudes(
                float(np.median(ordinary)) if (ordinary := p[(p > 0) & (p < np.inf)]).size else 0.0,
                float(max(p.max(), extreme[node].max())),
            )
            for node, p in usual.items()
        }

    @cached_property
    def _largest_tensor(self) -> int:
        return max(node.type.size for node in self._graph.live_nodes if not node.is_constant)

    @property
    def _batch_size(self) -> int:
        return max(1, _BATCH_ELEMENTS // self._largest_tensor)

    @staticmethod
    def _peaks(layers: list[Node], batches: Iterable[dict[str, Array]]) -> dict[Node, Array]:
        """The greatest magnitude of each value in each sample.

        Infinity counts where it arises, as in a division by zero, and not in what follows from it.
        """
        peaks: dict[Node, list[Array]] = {node: [] for node in layers}
        evaluator = Evaluator(layers)
        for batch in batches:
            given, spoilt = input_values(layers, batch), set[Node]()
            for node, values in itertools.chain(given.items(), evaluator.walk(given)):
                sizes = np.abs(node.type.real(values)).reshape(len(values), -1)
                counts = ~np.isnan(sizes) if spoilt.isdisjoint(node.inputs) else np.isfinite(sizes)
                if not np.isfinite(sizes).all():
                    spoilt.add(node)
                peaks[node].append(sizes.max(1, where=counts, initial=0))
        return {node: np.concatenate(parts).astype(np.float64) for node, parts in peaks.items()}

    def _quantized_range(self, x: Node) -> tuple[float, float] | None:
        """The range of a quantizer that is the input's only reader, whose type it then takes."""
        reader = self._graph.sole_reader(x)
        while reader and reader.has(Trait.LAYOUT):
            reader = self._graph.sole_reader(reader)
        return Affine.of(reader).extremes() if reader and isinstance(reader.op, Quantize) else None

    def _probes(self, undeclared: float) -> Iterator[dict[str, Array]]:
        """Batches of inputs that fill their ranges, which are `±undeclared` where none is known."""
        rng = np.random.default_rng(0)
        rounds = min(_PROBE_ELEMENTS // (self._largest_tensor * _PROBE_PATTERNS), _MAX_PROBE_ROUNDS)
        samples = {}
        for x in self._graph.inputs:
            lo, hi = declared_range(x) or self._quantized_range(x) or (-undeclared, undeclared)
            samples[x.name] = lo + (hi - lo) * _patterns(rng, max(rounds, 1), x.shape)
        for start in range(0, max(rounds, 1) * _PROBE_PATTERNS, self._batch_size):
            yield {name: x[start : start + self._batch_size] for name, x in samples.items()}


def declared_range(node: Node) -> tuple[float, float] | None:
    """The reals that an input can take, if its type or its op says."""
    assert isinstance(node.op, Input)
    if node.is_float:
        return node.op.range
    return Affine.of(node).extremes()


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
