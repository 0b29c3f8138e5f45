"""The graph being built, and what stands in it for each node of the program."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.ir import BIPOLAR, Array, DType, Floats, Graph, Node, Op, Trait, collapsed


@dataclass
class Total:
    """What a rescale rounds, in its own steps: `sum(values of node * gain) + offset`."""

    gains: dict[Node, Floats]
    offset: Floats


class Raising:
    """`for_kernels` gives up small fractions of a step for patterns that integer kernels match."""

    def __init__(self, source: Graph, for_kernels: bool) -> None:
        self.source, self.for_kernels = source, for_kernels
        self.slack = 1 / 16 if for_kernels else 2.0**-14  # an error, in steps, that is ignored
        self.graph = Graph(source.name)
        self.graph.meta = dict(source.meta)
        self.stand_ins: dict[Node, Node] = {}
        self.scales: dict[Node, Floats] = {}
        self.totals: dict[Node, Total] = {}
        self.summed_by: dict[Node, Node] = {}  # the rescale that alone reads a node

    def define(self, node: Node, stand_in: Node, scale: ArrayLike) -> None:
        self.stand_ins[node] = stand_in
        self.scales[node] = collapsed(np.asarray(scale, np.float64))

    def apply(self, op: Op, x: Node, constant: ArrayLike) -> Node:
        return self.graph.add(op, x, self.graph.constant(collapsed(np.asarray(constant))))

    def times(self, x: Node, factor: Array) -> Node:
        return x if np.allclose(factor, 1, 1e-7, 0) else self.apply(ops.Mul(), x, factor)

    def at(self, node: Node, scale: Array) -> Node:
        """The values of `node` times `scale`."""
        return self.times(self.stand_ins[node], scale / self.scales[node])

    def reals(self, node: Node) -> Node:
        return self.at(node, node.type.step)

    def new_scale(self, node: Node) -> Floats:
        """One scale for the whole of `node`, as other runtimes want it. Unless kernels are to
        match, it is a power of two, with which float sums are exact and ties stay ties."""
        step = node.type.step.max()
        is_kept = self.for_kernels or not (self.source.readers(node) or node.has(Trait.WEIGHTED))
        return np.asarray(step if is_kept else 2.0 ** np.rint(np.log2(step)))

    def one_scale(self, node: Node) -> Floats:
        return np.asarray(self.scales[node].max())

    def integers(self, node: Node, scale: Array) -> Node:
        """As `at`, with an integer type."""
        x, kind = self.at(node, scale), node.type
        if not x.is_float:
            return x
        dtype = DType.integer(2, signed=True) if kind.dtype == BIPOLAR else kind.dtype
        limits = {}
        if dtype.bits > 16 and not kind.zero.any():
            limits = {"lo": node.bounds.least, "hi": node.bounds.greatest}
        op = ops.Quantize("half_even", **limits)
        return self.graph.add(op, x, dtype=dtype, step=scale, zero=kind.zero)

    def copy(self, node: Node, op: Op, *operands: Node, step: Array | None = None) -> None:
        """Define `node` as `op`, with its own type but perhaps another step."""
        step, kind = node.type.step if step is None else step, node.type
        y = self.graph.add(
            op, *operands, name=node.name, dtype=kind.dtype, step=step, zero=kind.zero
        )
        self.define(node, y, step)
