"""A program beside its source, tensor by tensor, on one batch at a time.

Each stored tensor is compared with its *ideal*: what the source's layers give on the program's own
inputs. The difference is the tensor's own error. It splits into clipping, rounding, and what came
before them, which is rounded weights or integer arithmetic.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum

import numpy as np

from qir.accuracy.pairing import Twin, pair, stored_tensors
from qir.accuracy.running import inputs_for
from qir.accuracy.tracing import Tracer, as_values
from qir.ir import Array, Floats, Graph, Node, Trait, aligned
from qir.ops import Quantize, Rescale


class Kind(StrEnum):
    """Of error."""

    WEIGHTS = "weights"  # their rounding
    ROUNDING = "rounding"  # of an activation or an input
    CLIPPING = "clipping"  # values beyond the range
    ARITHMETIC = "arithmetic"  # tables, and intermediate results


class Comparison:
    def __init__(self, program: Graph, source: Graph) -> None:
        self.ours, self.theirs = Tracer(program), Tracer(source)
        self.batch_size = min(self.ours.batch_size, self.theirs.batch_size)
        self.stored = stored_tensors(program)
        self.ideal: dict[Node, Array] = {}  # of each stored tensor that the source has too
        self._twins: dict[Node, Twin] = {}

    def feed(self, x: Mapping[str, Array]) -> None:
        for tracer in (self.ours, self.theirs):
            tracer.feed(inputs_for(tracer.graph, x))
        self._twins = self._twins or pair(self.ours, self.theirs)
        paired = {twin.node: (node, twin) for node, twin in self._twins.items()}
        theirs = self.theirs
        values = {node: theirs.values[node] for node in theirs.graph.inputs}
        for layer in (*theirs.graph.inputs, *theirs.layers):
            if layer.inputs:
                values[layer] = theirs.apply(layer, values)
            if layer in paired:
                node, twin = paired[layer]
                actual, wanted = self.ours.reals(node), twin.kept(layer.type.real(values[layer]))
                # If the source fails on what it is given, the fault lies with what gave it that.
                self.ideal[node] = np.where(np.isfinite(wanted), wanted, actual)
                values[layer] = as_values(layer, twin.filled(actual, theirs.reals(layer)))

    def truth(self, node: Node) -> Array:
        """What the source, left to itself, has for a tensor of the program."""
        twin = self._twins[node]
        return twin.kept(self.theirs.reals(twin.node))

    def block(self, node: Node) -> list[Node]:
        """`node`, and the program's layers back to the tensors that have an ideal."""
        block, pending = {node: None}, [node]
        while pending:
            fresh = [x for x in pending.pop().variables if x not in self._twins and x not in block]
            block |= dict.fromkeys(fresh)
            pending += fresh
        return list(block)

    def own_errors(self, node: Node) -> Iterator[tuple[Kind, Array]]:
        """They sum to the tensor's own error, but for what weights do on purpose."""
        ideal, actual = self.ideal[node], self.ours.reals(node)
        inside, unrounded = ideal, actual
        if not node.is_float:
            inside = np.where(self.is_clipped(node), np.clip(ideal, *limits(node)), ideal)
            unrounded = self._unrounded(node, inside)
            yield Kind.CLIPPING, inside - ideal
            yield Kind.ROUNDING, actual - unrounded
        error = unrounded - inside
        if not any(x.has(Trait.WEIGHTED) for x in self.block(node)):
            yield Kind.ARITHMETIC, error
        elif size := power(error):
            # Weights may be fitted to undo the error of their input. That part does no harm.
            undone = -np.nan_to_num((error * (ideal - self.truth(node))).sum(dtype=np.float64))
            yield Kind.WEIGHTS, error * np.sqrt(1 - np.clip(undone / size, 0, 1))

    def is_clipped(self, node: Node) -> Array:
        """Where the ideal of an integer tensor does not even round to an end of its range."""
        (lo, hi), half = limits(node), node.type.step / 2
        return (self.ideal[node] < lo - half) | (self.ideal[node] > hi + half)

    def _unrounded(self, node: Node, inside: Array) -> Array:
        """The reals that the program rounded to `node`. `inside` is their ideal."""
        op, values, step = node.op, self.ours.values, node.type.step
        if isinstance(op, Quantize):
            exact = self.ours.reals(node.inputs[0])
        elif isinstance(op, Rescale):
            *operands, _ = aligned(*(values[x] for x in node.inputs), values[node])
            terms = (x * m.astype(float) for x, m in zip(operands, op.multipliers, strict=True))
            exact = (sum(terms) + op.bias) * (step / 2.0**op.shift)
        elif node.inputs:  # such as a table: as if it had rounded the ideal, and then gone wrong
            return np.asarray(inside + (self.ours.reals(node) - np.rint(inside / step) * step))
        else:
            return inside
        lo, hi = limits(node)
        return np.asarray(np.clip(exact, np.minimum(lo, inside), np.maximum(hi, inside)))

    def follow(self, errors: Iterable[tuple[Node, Array]]) -> dict[str, Array]:
        """The error of each output of the source, if these `errors` were the only ones."""
        placed: dict[Node, Array] = {}
        for node, error in errors:
            twin = self._twins[node]
            nothing = np.zeros((len(error), *twin.node.shape), np.float32)
            placed[twin.node] = twin.filled(error, nothing) + placed.get(twin.node, 0)
        return self.theirs.follow(placed)


def power(x: Array) -> float:
    return float(np.nan_to_num(np.square(x, dtype=np.float64).sum(), nan=1e300, posinf=1e300))


def limits(node: Node) -> tuple[Floats, Floats]:
    """The least and the greatest real that an integer tensor can hold."""
    kind = node.type
    lo, hi = kind.dtype.lo, kind.dtype.hi
    if isinstance(node.op, Quantize | Rescale):
        lo, hi = node.op.stored_limits(node)
    return (float(lo) - kind.zero) * kind.step, (float(hi) - kind.zero) * kind.step
