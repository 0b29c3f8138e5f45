"""What the structure of a float graph says about the precision that each tensor needs.

This is the first guess. Statistics may widen it, and so may measuring the finished program.
"""

from __future__ import annotations

import numpy as np

from qir.ir import (
    MAX_ELEMENTS,
    Form,
    Graph,
    Ints,
    Node,
    Trait,
    broadcasts_to,
    collapsed,
    constant_reals,
)
from qir.ops import (
    Abs,
    Add,
    Ceil,
    Clip,
    Concat,
    Div,
    Exp,
    Floor,
    Log,
    Move,
    Normalize,
    Power,
    Round,
    Softmax,
    Sub,
    squared,
)

FINE_BITS = 16


class Survey:
    """Sets of the graph's layers. With `plain`, none gets more precision for what reads it."""

    def __init__(self, graph: Graph, plain: bool) -> None:
        self.layers = [node for node in graph.nodes if not node.is_constant]
        self.depth: dict[Node, int] = {}  # the most layers with weights on a path from an input
        self.pooled: set[Node] = set()  # vectors that follow a global pool
        self.energies: set[Node] = set()  # squares, magnitudes and powers, and sums of them
        self._channels: dict[Node, Ints] = {}  # which filter's result each element holds
        for node in self.layers:
            self._look_back(node)

        self.tail: set[Node] = set()  # what no layer with weights follows
        self.final: set[Node] = set()  # what only moves on, to outputs and softmaxes
        self.logits: dict[Node, Node] = {}  # what moves or adds into a softmax, and its operand
        self.at_edge: set[Node] = set()  # what moves into a first or a last layer
        self.scoring: set[Node] = set()  # what the tail makes a score of, such as a squared error
        self.fine: dict[Node, int] = {}  # the most bits that a reader asks for
        self.unrounded: set[Node] = set()  # what spans many octaves, which lowering keeps wide
        self.logged: set[Node] = set()  # what of that goes into a logarithm
        self.spectral: set[Node] = set()  # what is squared on its way into a logarithm
        self.stream: set[Node] = set()  # what adds up, or moves, into a norm: the residual stream
        # What enters a layer that writes to that stream. Unlike a norm's result, nothing bounds it,
        # so outliers live here: a few tokens or channels far larger than the rest.
        self.branches: set[Node] = set()
        self._plain = plain
        for node in reversed(self.layers):
            self._look_ahead(node, graph.readers(node))

    def _look_back(self, node: Node) -> None:
        operands = node.variables
        deepest = max((self.depth[x] for x in operands), default=0)
        self.depth[node] = deepest + node.has(Trait.WEIGHTED)
        if node.type.size == node.type.channels and (
            node.has(Trait.POOLS) or self.pooled.intersection(operands)
        ):
            self.pooled.add(node)
        if (
            _is_power(node)
            or isinstance(node.op, Abs | Exp)
            or (operands and self.energies.issuperset(operands) and _keeps_octaves(node))
        ):
            self.energies.add(node)
        self._channels[node] = self._channel_numbers(node)

    def _look_ahead(self, node: Node, readers: list[Node]) -> None:
        if not any(r.has(Trait.WEIGHTED) or r not in self.tail for r in readers):
            self.tail.add(node)
        if all(isinstance(r.op, Softmax) or (moves(r) and r in self.final) for r in readers):
            self.final.add(node)
        for r in readers:
            if isinstance(r.op, Softmax):
                self.logits[node] = node
            elif r in self.logits and (moves(r) or isinstance(r.op, Add)):
                self.logits[node] = self.logits[r]
            if self.is_edge(r) or (moves(r) and r in self.at_edge):
                self.at_edge.add(node)
            if bits := self.bits_for(r, node):
                self.fine[node] = max(bits, self.fine.get(node, 0))
            if self._plain:
                continue
            if isinstance(r.op, Normalize) or (r in self.stream and _carries(r)):
                self.stream.add(node)
            if r in self.stream and r.has(Trait.WEIGHTED) and self.depth[node]:
                self.branches.add(node)
            if self.reads_unrounded(r, node):
                self.unrounded.add(node)
                if isinstance(r.op, Log) or r in self.logged:
                    self.logged.add(node)
            is_linear = r.has(Trait.AFFINE | Trait.MOVES | Trait.WEIGHTED)
            if (_is_square(r) and r in self.logged) or (is_linear and r in self.spectral):
                self.spectral.add(node)
            is_score = _is_square(r) or isinstance(r.op, Abs)
            if r in self.tail and (is_score or (r in self.scoring and _keeps_octaves(r))):
                self.scoring.add(node)

    def is_edge(self, node: Node) -> bool:
        """Whether `node` is a first or a last layer with weights."""
        return node.has(Trait.WEIGHTED) and (self.depth[node] == 1 or node in self.tail)

    def is_delicate(self, node: Node) -> bool:
        """Whether a reader wants more of `node` than the scheme's width keeps."""
        return node in self.fine or node in self.unrounded

    def bits_for(self, reader: Node, x: Node) -> int:
        """The bits that `reader`, or what it hands `x` on to, asks for; 0 if it has no wish."""
        asked = zip(reader.inputs, reader.op.operand_bits(reader), strict=True)
        own = max((bits or 0 for operand, bits in asked if operand is x), default=0)
        if own or reader.has(Trait.MOVES | Trait.AFFINE):
            return own or self.fine.get(reader, 0) or FINE_BITS * (reader in self.spectral)
        if self._plain:
            return 0
        # These make much of a small error: a difference of near values, a power, a comparison.
        amplifies = isinstance(reader.op, Sub | Power | Exp | Floor | Ceil | Round)
        # A sum that such an op reads, like the residual stream before a norm, gathers its terms'.
        hands_on = isinstance(reader.op, Add) or (
            isinstance(reader.op, Clip) and not self.depth[reader]
        )
        wide = amplifies or _is_square(reader) or reader in self.spectral
        return FINE_BITS * (wide or (hands_on and self.fine.get(reader) == FINE_BITS))

    def reads_unrounded(self, reader: Node, x: Node) -> bool:
        """Whether `reader` needs small values of `x` as accurate, for their size, as large ones."""
        op = reader.op
        if self._plain or not reader.is_float:
            return False
        if isinstance(op, Log) or (isinstance(op, Power) and op.exponent < 1):
            return True
        if isinstance(op, Div) and not reader.inputs[1].is_constant:
            return x is reader.inputs[1] or x in self.energies
        if _is_power(reader) or isinstance(op, Abs):
            return reader in self.unrounded or reader in self.tail
        if reader in self.spectral and reader.has(Trait.AFFINE | Trait.MOVES | Trait.WEIGHTED):
            return True
        if not _keeps_octaves(reader):
            return False
        if reader in self.energies and not reader.has(Trait.WEIGHTED | Trait.MOVES):
            return x in self.energies
        is_sum = len(reader.variables) > 1 and reader not in self.energies
        return reader in self.unrounded and not (is_sum and self.depth[reader])

    def has_channels(self, node: Node) -> bool:
        """Whether the last axis holds channels. Along places, such as a detector's anchors, a range
        for each would clip wherever calibration happened to see nothing."""
        numbers = np.atleast_1d(self._channels[node])
        return 2 * len(np.unique(numbers[(0,) * (numbers.ndim - 1)])) > node.type.channels > 1

    def _channel_numbers(self, node: Node) -> Ints:
        op, own = node.op, len(self._channels) * MAX_ELEMENTS + np.arange(node.type.channels)
        known = [self._channels.get(x, np.zeros((), np.int64)) for x in node.inputs]
        if not self.depth[node]:  # any axis of an input may hold features
            return own
        if isinstance(op, Move):
            return collapsed(op.carry(known[0], node.inputs[0].shape))
        if isinstance(op, Concat):
            return collapsed(op.join(known, tuple(x.type for x in node.inputs)))
        widest = max(node.variables, key=lambda x: x.type.size)
        kept = broadcasts_to(self._channels[widest].shape, node.shape)
        if kept and node.has(Trait.ELEMENTWISE | Trait.POOLS) and widest.type.channels == len(own):
            return self._channels[widest]
        return collapsed(own)


def moves(node: Node) -> bool:
    """Whether `node` hands on its operands' integers as they are."""
    return node.op.form is Form.SELECT


def _carries(node: Node) -> bool:
    return isinstance(node.op, Add) or node.has(Trait.AFFINE | Trait.MOVES | Trait.POOLS)


def _is_square(node: Node) -> bool:
    return bool(squared(node)) or (isinstance(node.op, Power) and node.op.exponent > 1)


def _is_power(node: Node) -> bool:
    return _is_square(node) or (isinstance(node.op, Power) and node.op.exponent > 0)


def _keeps_octaves(node: Node) -> bool:
    """Whether small operands give a small result, as in a sum or a bank of mel filters."""
    if node.has(Trait.WEIGHTED):
        return node.inputs[1].is_float and constant_reals(node.inputs[1], np.float32).min() >= 0
    plain = node.has(Trait.AFFINE | Trait.MOVES | Trait.POOLS)
    return plain or isinstance(node.op, Add | Sub | Clip)
