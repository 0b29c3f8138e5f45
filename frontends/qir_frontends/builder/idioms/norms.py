"""Norms and softmax that an exporter spells with reductions and arithmetic.

Every framework spells a norm in its own way. So only the path from the mean square to its root is
read op by op, for epsilon. The rest is told by its values on a few probes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from qir import Graph, Layer, Match, Node, Op, Trait, ops, rule
from qir.ir import Array, Evaluator, collapsed

_LONGEST = 32  # ops in one spelling
_TOLERANCE = 1e-4  # on results near 1; it lets `x / (norm + 1e-5)` pass for a norm
_ALGEBRA = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Power | ops.Abs | ops.Mean | ops.Sum


@dataclass(frozen=True)
class _Divisor:
    """The root of `max(mean square + epsilon, floor)`, up to a factor."""

    epsilon: float = 0.0
    floor: float = 0.0
    clips: tuple[Node, ...] = ()  # those that make the floor
    exact: bool = True  # false where a number is added after the root, and stands as a floor


def _under_layout(node: Node) -> list[Node]:
    """The value whose layout `node` changes, and then each of the changes."""
    chain = [node]
    while chain[0].has(Trait.LAYOUT):
        chain.insert(0, chain[0].inputs[0])
    return chain


def _squared(node: Node) -> Node | None:
    """As `ops.squared`, and looking through the `abs` of `abs(x) ** 2`."""
    base = ops.squared(node)
    return base.inputs[0] if base and isinstance(base.op, ops.Abs) else base


def _divisor(graph: Graph, reduction: Node) -> _Divisor | None:
    """Follow a sum of squares to its root, and on to whatever keeps that away from zero."""
    count = reduction.inputs[0].type.size // reduction.type.size
    scale = count if isinstance(reduction.op, ops.Sum) else 1.0  # of the node, in mean squares
    found, power, node = _Divisor(), 1, reduction
    for _ in range(_LONGEST):
        if not (reader := graph.sole_reader(node)):
            break
        op = reader.op
        if reader.has(Trait.AFFINE):
            factor, shift = op.affine(reader)
            if factor.size > 1 or shift.size > 1 or factor <= 0 or shift < 0:
                break
            scale *= factor.item() ** power
            if power == 1:
                found = replace(found, epsilon=found.epsilon + shift.item() / scale)
            elif shift:
                found = replace(found, floor=shift.item() ** 2 / scale, exact=False)
        elif isinstance(op, ops.Clip) and op.hi == np.inf:
            floor = max(found.floor, max(op.lo, 0) ** power / scale)
            found = replace(found, floor=floor, clips=(*found.clips, reader))
        elif isinstance(op, ops.Power) and power == 1 and abs(op.exponent) == 0.5:
            power = 2
            if op.exponent < 0:
                break
        elif not (reader.has(Trait.MOVES) or (isinstance(op, ops.Sub) and power == 1)):
            break  # the subtraction is that of the squared mean
        node = reader
    return found if power == 2 else None


def _functions_of(graph: Graph, source: Node, clips: tuple[Node, ...]) -> Iterator[Node]:
    """The nodes that are algebra on `source` alone, operands first."""
    found, pending = {source}, [source]
    while pending:
        for node in graph.readers(pending.pop(0)):
            plain = isinstance(node.op, _ALGEBRA) or node.has(Trait.MOVES) or node in clips
            if plain and node not in found and found.issuperset(node.variables):
                found.add(node)
                pending.append(node)
                yield node


def _nearly_collapsed(array: Array) -> Array:
    """As `collapsed`, for an array whose equal elements differ by rounding."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if np.abs(array - first).max() <= 1e-7 * max(np.abs(array).max(), 1):
            array = first
    return collapsed(array)


def _probes(shape: tuple[int, ...], divisor: _Divisor) -> Array:
    """A large sample and its negative, then ordinary ones, and ones that epsilon matters to."""
    small = max(divisor.epsilon, divisor.floor) ** 0.5
    scales = [1e3, 1e3, 1, *([small / 2] if small and divisor.exact else [])]
    noise = np.random.default_rng(0).uniform(-1, 2, (len(scales), *shape))
    probes = noise * np.reshape(scales, (-1, *[1] * len(shape)))
    return np.concatenate([-probes[:1], probes])


def _gain_and_offset(values: Array, normal: Array) -> tuple[Array, Array] | None:
    """The arrays that make `values` of `normal` on every probe, if there are any."""
    offset = _nearly_collapsed((values[0] + values[1]) / 2)
    gain = _nearly_collapsed(
        ((values - offset) * normal)[1:3].sum(0) / np.square(normal[1:3]).sum(0)
    )
    misfit = np.abs(normal * gain + offset - values).max()
    return (gain, offset) if misfit <= _TOLERANCE * np.abs(gain).max() else None


@rule(Layer(ops.Mean | ops.Sum, where=lambda x: _squared(_under_layout(x.inputs[0])[0])))
def merge_norm(graph: Graph, match: Match) -> Node | None:
    """Layer, instance, group, RMS and L2 norm, with the scale and shift that are mixed in."""
    reduction = match.root
    square, *moves = _under_layout(reduction.inputs[0])
    base, divisor = _squared(square), _divisor(graph, reduction)
    if not base or not divisor or not reduction.is_float:
        return None
    deviates = isinstance(base.op, ops.Sub) and base.inputs[0].shape == base.shape
    for x in (base.inputs[0], base) if deviates else (base,):
        source, *before = _under_layout(x)
        spelling = list(islice(_functions_of(graph, source, divisor.clips), _LONGEST))
        if source.is_constant or reduction not in spelling:
            continue
        probes = arranged = _probes(source.shape, divisor)
        for move in (*before, *moves):
            arranged = move.op.compute(arranged)
        norms = [
            ops.Normalize(reduction.op.axes, centered, divisor.epsilon, divisor.floor)
            for centered in (True, False)
        ]
        normals, after = [op.compute(arranged) for op in norms], {reduction}
        for node, values in Evaluator(spelling, np.float64).walk({source: probes}):
            if after.isdisjoint(node.inputs):
                continue
            after.add(node)
            for op, normal in zip(norms, normals, strict=True):
                whole = values.size == normal.size and len(node.variables) == 2
                if whole and (found := _gain_and_offset(values.reshape(normal.shape), normal)):
                    _replace(graph, node, x, [*(move.op for move in moves), op], *found)
                    return reduction
    return None


def _replace(
    graph: Graph, node: Node, x: Node, steps: list[Op], gain: Array, offset: Array
) -> None:
    for op in steps:
        x = graph.add(op, x, name=f"{node.name}.{op.name}")
    if not np.allclose(gain, 1, 0, 1e-6):
        scale = graph.constant(gain, f"{node.name}.gain")
        x = graph.add(ops.Mul(), x, scale, name=f"{node.name}.scaled")
    if np.abs(offset).max() > 1e-7 * np.abs(gain).max():
        shift = graph.constant(offset, f"{node.name}.offset")
        x = graph.add(ops.Add(), x, shift, name=f"{node.name}.shifted")
    graph.substitute(node, ops.reshaped(graph, x, node.shape))


_EXPONENTIALS = Layer(ops.Exp, "logits", name="powers")


@rule(Layer(ops.Div, _EXPONENTIALS, Layer(ops.Sum, "powers", name="sum")))
def merge_softmax(graph: Graph, match: Match) -> Node | None:
    logits, axes = match["logits"], match["sum"].op.axes
    return graph.add(ops.Softmax(axes[0]), logits) if len(axes) == 1 else None


@rule(Layer(ops.Softmax, Layer(ops.Sub, "x", Layer(ops.Max, "x", name="peak"))))
def drop_peak(graph: Graph, match: Match) -> Node | None:
    """Taking off the maximum only keeps a float exponential finite."""
    covers = match.root.op.axis in match["peak"].op.axes
    return graph.add(match.root.op, match["x"]) if covers else None
