"""Runs the float network and its quantized form side by side, a layer at a time on many samples.

A pass can so change each layer knowing the very input that the layers before it will give. Large
tensors have many places to learn from and fill memory, so the first layers see few samples; the
others catch up where the tensors have shrunk.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from qir import Reporter
from qir.data import Dataset
from qir.ir import (
    Array,
    Bools,
    Form,
    Graph,
    Ints,
    Kernel,
    Node,
    Trait,
    ancestry,
    constant_reals,
    kernel_of,
)
from qir.ops import Add, Div, Input, Quantize
from qir.quantization import has_placed_weights, is_placed, original, spread
from qir_passes.quantization.bias import shift_bias
from qir_passes.quantization.grids import rounded, value_limits
from qir_passes.quantization.refinement.padding import real_tokens

_CHUNK_ELEMENTS = 1 << 16  # samples go through a layer in groups that stay in the cache
_HELD_ELEMENTS = 3 << 23  # of each network, over the samples: 200 MB for the two
_FEWEST_SAMPLES = 8  # however large the tensors
_VARIED_SAMPLES, _PLACES = 32, 1 << 14  # a layer has enough once it has both of these
_MOST_LOST = 256  # steps
_CATCHING_UP = 6  # samples catch up in groups of this share of those that the first layer had

# Called with a layer, the reals of its quantized input, and the result that it should give.
Adjust = Callable[[Node, Array, Array], None]


class Sweep:
    def __init__(
        self, graph: Graph, data: Dataset, reporter: Reporter, alone: bool = False, room: int = 1
    ) -> None:
        """With `alone`, every layer gets the input that it has in the float network. `room` is a
        factor on the memory."""
        self._graph, self.data, self._reporter, self._alone = graph, data, reporter, alone
        self._held = room * _HELD_ELEMENTS
        # Each node in turn, with the operands that no later one reads.
        nodes = [x for x in ancestry(graph.outputs.values()) if x.variables]
        unread = Counter(x for node in nodes for x in node.variables)
        self._steps: list[tuple[Node, list[Node]]] = []
        for node in nodes:
            unread.subtract(node.variables)
            self._steps.append((node, [x for x in dict.fromkeys(node.variables) if not unread[x]]))
        self.samples: Ints = np.zeros(0, np.int64)  # those that the current layer sees
        self._real_tokens: dict[int, Bools] = {}

    def run(self, description: str, adjust: Adjust | None = None) -> None:
        """Let `adjust` change each layer's weights, and then cancel the layer's mean error."""
        counts = self._counts()
        if not counts:
            return
        first = next(iter(counts.values()))
        self._take(spread(len(self.data), first))
        values = _Values(self._graph, self.data, self.samples, self._alone)
        steps = self._reporter.progress(self._steps, description, len(self._steps))
        for position, (node, done) in enumerate(steps):
            count, held = counts.get(node, 0), len(self.samples)
            if count >= 1.5 * held or held < count == len(self.data):
                self._catch_up(values, position, count, max(first // _CATCHING_UP, 1))
            values.advance(node, done)
            if node in counts:
                self._refine(node, values, adjust)
            values.drop(done)

    def counted(self, layer: Node) -> Bools:
        """[samples, places]: where the layer's result matters."""
        places = layer.type.size // layer.type.channels
        is_sequence = places in self._real_tokens and places in layer.shape[:-1]
        if is_sequence and (real := self._real_tokens[places]).any():
            return real
        return np.ones((len(self.samples), places), bool)

    def _take(self, samples: Ints) -> None:
        self.samples = samples
        self._real_tokens = real_tokens(self._graph, self.data, samples)

    def _counts(self) -> dict[Node, int]:
        """How many samples each layer is worth, as far as they will fit from there on."""
        live, sizes = sum(x.type.size for x in self._graph.inputs), []
        for node, done in self._steps:
            freed = sum(x.type.size for x in done)
            in_place = node.has(Trait.ELEMENTWISE) and freed >= node.type.size
            sizes.append(live + node.type.size * (not in_place))
            live += node.type.size - freed
        ahead, total = np.maximum.accumulate(sizes[::-1])[::-1], len(self.data)
        counts = {}
        for (node, _), size in zip(self._steps, ahead, strict=True):
            if has_placed_weights(node):
                places = node.type.size // node.type.channels
                worth = max(_VARIED_SAMPLES, total // 4, _PLACES // places)
                counts[node] = int(min(worth, max(self._held // size, _FEWEST_SAMPLES), total))
        return counts

    def _catch_up(self, values: _Values, position: int, count: int, group: int) -> None:
        """Bring more samples through the finished layers, until there are `count`."""
        held = len(self.samples)
        others = np.setdiff1d(np.arange(len(self.data)), self.samples)
        self._take(np.concatenate([self.samples, others[spread(len(others), count - held)]]))
        values.lengthen(count)
        group = max(group, _CHUNK_ELEMENTS * 16 // max(x.type.size for x, _ in self._steps))
        for start in range(held, count, group):
            late = _Values(self._graph, self.data, self.samples[start:][:group], self._alone)
            for node, done in self._steps[:position]:
                late.advance(node, done)
                if has_placed_weights(node):
                    late.compute_layer(node)
                late.drop(done)
            values.take(late, start)

    def _refine(self, layer: Node, values: _Values, adjust: Adjust | None) -> None:
        wanted = values.exact[layer]
        reader = self._graph.sole_reader(layer)
        if reader and isinstance(reader.op, Add) and reader.inputs[1] is layer and not self._alone:
            # The layer can also make up for what the other branch of a residual add has lost.
            other = reader.inputs[0]
            if other in values.exact and other.shape == layer.shape:
                lost = values.exact[other] - values.actual[other]
                if not other.is_float:  # but not for much clipping: that is a mask or an outlier
                    most = (_MOST_LOST * other.type.step).astype(np.float32)
                    lost *= np.abs(lost) <= most
                wanted = np.add(lost, wanted, out=lost)
        if adjust:
            adjust(layer, values.actual[layer.inputs[0]], wanted)
        result = values.actual[layer] = values.apply(layer, values.actual, [], lambda x: x)
        change, counted = np.zeros(layer.type.channels, np.float32), self.counted(layer)
        for part in chunks(len(result), layer.type.size):
            errors = (wanted[part] - result[part]).reshape(-1, len(change))
            errors[~counted[part].ravel()] = 0
            change += np.einsum("ij->j", errors)
        change *= 1 / int(np.count_nonzero(counted))
        result += change
        if self._alone:
            result[...] = values.exact[layer]
        shift_bias(self._graph, layer, change)


class _Values:
    """The reals of the tensors that are still to be read, in the float network and as quantized."""

    def __init__(self, graph: Graph, data: Dataset, samples: Ints, alone: bool) -> None:
        batch, self._alone = data.read(samples).x, alone
        self.exact: dict[Node, Array] = {}
        for node in graph.inputs:
            assert isinstance(node.op, Input)
            self.exact[node] = node.type.real(node.op.admit(node, batch[node.name]))
        self.actual = dict(self.exact)
        self._scratch: set[int] = set()  # the arrays that no other value is a view of

    def advance(self, node: Node, done: list[Node]) -> None:
        """Compute `node`, but for the quantized result of a layer that may still be refined."""
        if original(node) is not node:
            self.exact[node] = self.exact[node.inputs[0]]
            self._scratch -= set() if done else {id(self.exact[node])}
        else:
            self.exact[node] = self.apply(node, self.exact, done, original)
        for x in done:
            del self.exact[x]
        if not has_placed_weights(node):
            self.actual[node] = self.apply(node, self.actual, done, lambda x: x)

    def compute_layer(self, layer: Node) -> None:
        self.actual[layer] = (
            self.exact[layer].copy()
            if self._alone
            else self.apply(layer, self.actual, [], lambda x: x)
        )

    def drop(self, done: list[Node]) -> None:
        for node in done:
            del self.actual[node]

    def lengthen(self, count: int) -> None:
        """Make room for `count` samples."""
        for values in (self.exact, self.actual):
            for node, old in values.items():
                values[node] = np.empty((count, *node.shape), np.float32)
                values[node][: len(old)] = old
                self._scratch.add(id(values[node]))

    def take(self, late: _Values, start: int) -> None:
        for values, more in ((self.exact, late.exact), (self.actual, late.actual)):
            for node, array in more.items():
                values[node][start : start + len(array)] = array

    def apply(
        self, node: Node, values: dict[Node, Array], done: list[Node], pick: Callable[[Node], Node]
    ) -> Array:
        """The reals of `node`, written over those of an operand that is `done` with, if any."""
        operands = [
            constant_reals(pick(x), np.float32)[None] if x.is_constant else values[x]
            for x in node.inputs
        ]
        spare = (
            values[x] for x in done if x.shape == node.shape and id(values[x]) in self._scratch
        )
        if (out := next(spare, None)) is None:
            out = np.empty((len(values[node.variables[0]]), *node.shape), np.float32)
            self._scratch.add(id(out))
        kernel = _on_reals(node)
        size = max(x.type.size for x in (node, *node.variables))
        with np.errstate(all="ignore"):
            for part in chunks(len(out), size):
                pairs = zip(node.inputs, operands, strict=True)
                out[part] = kernel(*(x if n.is_constant else x[part] for n, x in pairs))
        return out


def chunks(samples: int, sample_size: int) -> Iterator[slice]:
    count = max(_CHUNK_ELEMENTS // sample_size, 1)
    return (slice(start, start + count) for start in range(0, samples, count))


def _on_reals(node: Node) -> Kernel:
    """The function of `node` from reals to reals, whatever its type."""
    if isinstance(node.op, Div):  # a divisor can round to zero, which in integers gives zero
        return lambda a, b: np.nan_to_num(node.op.compute(a, b), posinf=0, neginf=0)
    if node.is_float or node.op.form is Form.SELECT:
        return node.op.compute
    if is_placed(node) and isinstance(node.op, Quantize) and node.op.rounding != "floor":
        # Whole rows at a time, since NumPy is slow to broadcast over a few channels.
        step, lo, hi = (
            np.broadcast_to(a, node.shape[-2:]).astype(np.float32)
            for a in (node.type.step, *value_limits(node))
        )
        inverse = 1 / step
        return lambda x: rounded(x * inverse, lo, hi) * step
    kernel = kernel_of(node)

    def through_integers(*operands: Array) -> Array:
        values = (
            x if n.is_float else np.rint(x / n.type.step).astype(np.int64)
            for n, x in zip(node.inputs, operands, strict=True)
        )
        return node.type.real(kernel(*values))

    return through_integers
