"""Runs the float network and its quantized form side by side, a layer at a time on all samples.

A pass can so change each layer knowing the very input that the layers before it will give.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from qir import Reporter
from qir.data import Dataset
from qir.ir import Array, Form, Graph, Kernel, Node, ancestry, constant_reals, kernel_of
from qir.ops import Add, Div, Input, Quantize, Softmax
from qir.quantization import has_placed_weights, is_placed, original
from qir_passes.quantization.bias import shift_bias
from qir_passes.quantization.grids import rounded, value_limits

_CHUNK_ELEMENTS = 1 << 16  # samples go through a layer in groups that stay in the cache

# Called with a layer, the reals of its quantized input, and the result that it should give.
Adjust = Callable[[Node, Array, Array], None]


class Sweep:
    def __init__(
        self, graph: Graph, data: Dataset, reporter: Reporter, alone: bool = False
    ) -> None:
        """With `alone`, every layer gets the input that it has in the float network."""
        self._graph, self._reporter, self._alone = graph, reporter, alone
        batch = data.read(np.arange(len(data))).x
        self._exact: dict[Node, Array] = {}
        for node in graph.inputs:
            assert isinstance(node.op, Input)
            self._exact[node] = node.type.real(node.op.admit(node, batch[node.name]))
        self._actual = dict(self._exact)
        self._scratch: set[int] = set()  # the arrays that no other value is a view of

    def run(self, description: str, adjust: Adjust | None = None) -> None:
        """Let `adjust` change each layer's weights, and then cancel the layer's mean error."""
        nodes = [x for x in ancestry(self._graph.outputs.values()) if x.variables]
        unread = Counter(x for node in nodes for x in node.variables)
        for node in self._reporter.progress(nodes, description, len(nodes)):
            unread.subtract(node.variables)
            done = [x for x in dict.fromkeys(node.variables) if not unread[x]]
            if original(node) is not node:
                self._exact[node] = self._exact[node.inputs[0]]
                self._scratch -= set() if done else {id(self._exact[node])}
            else:
                self._exact[node] = self._apply(node, self._exact, done, original)
            if has_placed_weights(node):
                self._refine(node, adjust)
            else:
                self._actual[node] = self._apply(node, self._actual, done, lambda x: x)
            for operand in done:
                del self._exact[operand], self._actual[operand]

    def _refine(self, layer: Node, adjust: Adjust | None) -> None:
        wanted = self._exact[layer]
        reader = self._graph.sole_reader(layer)
        # A mask is clipped on its way into a softmax, which is no loss.
        masks = reader and any(isinstance(x.op, Softmax) for x in self._graph.readers(reader))
        adds = reader and isinstance(reader.op, Add) and reader.inputs[1] is layer
        if reader and adds and not (masks or self._alone):
            # The layer can also make up for what the other branch of a residual add has lost.
            other = reader.inputs[0]
            if other in self._actual and other.shape == layer.shape:
                wanted = wanted + self._exact[other]
                wanted -= self._actual[other]
        if adjust:
            adjust(layer, self._actual[layer.inputs[0]], wanted)
        result = self._actual[layer] = self._apply(layer, self._actual, [], lambda x: x)
        change = np.zeros(layer.type.channels, np.float32)
        for part in chunks(len(result), layer.type.size):
            change += np.einsum("ij->j", (wanted[part] - result[part]).reshape(-1, len(change)))
        change *= len(change) / result.size
        result += change
        if self._alone:
            result[...] = self._exact[layer]
        shift_bias(self._graph, layer, change)

    def _apply(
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
