"""Activations that exporters spell out. Spellings are many, so they are told by their values."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from qir import ops
from qir.ir import Array, Graph, Node, Op
from qir.ir.evaluate import Evaluator
from qir_frontends.builder.idioms.matching import TOLERANCE, affine_step, close, substitute
from qir_frontends.builder.idioms.staircases import Stairs

_LONGEST = 12  # ops from the start of a spelling to its end
_EARLIER = 3  # how many values a quantizer's source is looked for among
_FAR = 4.0 ** np.arange(2, 20)
_PROBES = np.concatenate(
    [[-1.0, -1e30, 1e30, 0.0], np.linspace(-9, 9, 146), _FAR, -_FAR, 1 / _FAR, -1 / _FAR]
)


def _is_uniform(node: Node) -> bool:
    """Whether `node` treats every element of its variables alike."""
    if not isinstance(node.op, ops.Pointwise | ops.Binary | ops.Threshold) or node.is_constant:
        return False
    if isinstance(node.op, ops.Threshold):
        return node.op.at.ndim == 1 and node.op.sign.size == node.type.step.size == 1
    if isinstance(node.op, ops.LeakyRelu) and node.op.slope.ndim:
        return False
    return all(x.shape == (() if x.is_constant else node.shape) for x in node.inputs)


def _lineage(node: Node | None, sources: dict[Node, Node]) -> Iterator[Node]:
    for _ in range(_LONGEST):
        if node is None:
            return
        yield node
        node = sources.get(node)


def _spelling(node: Node, source: Node) -> list[Node]:
    """The nodes after `source` up to `node`, in order, unless probes could miss what they do."""
    order: list[Node] = []
    pending = [node]
    while pending and len(order) + len(pending) < 4 * _LONGEST:
        if missing := [x for x in pending[-1].variables if x is not source and x not in order]:
            pending.append(missing[0])
        else:
            order.append(pending.pop())
    rounds = any(type(x.op) in (ops.Round, ops.Floor, ops.Ceil) for x in order)
    return [] if pending or rounds else order


def _sampled(spelling: list[Node], source: Node) -> tuple[Array, Array, Array]:
    """The thresholds; probes, on each side of those too; and what the spelling makes of them."""
    edges = np.concatenate([[], *_thresholds(spelling).values()])
    probes = np.concatenate([_PROBES, edges, *(np.nextafter(edges, s * np.inf) for s in (-1, 1))])
    return edges, probes, Evaluator(spelling, np.float64).run({source: probes}, spelling[-1:])[0]


def _clip(lo: float, hi: float) -> ops.Clip:
    return ops.Relu() if (lo, hi) == (0, np.inf) else ops.Clip(lo, hi)


def _identify(probes: Array, values: Array) -> Op | None:
    at_minus_one, ends = values[0], values[1:3]
    candidates = (
        _clip(*np.where(np.abs(ends) < _FAR[-1], ends, probes[1:3] * np.inf)),
        ops.Silu(),
        ops.HardSwish(),
        ops.Gelu(),
        ops.Gelu(approximate=True),
        ops.LeakyRelu(-at_minus_one),
        ops.Elu(at_minus_one / np.expm1(-1)),
    )
    slack = TOLERANCE * (np.abs(values) + np.minimum(np.abs(probes), 1) + 1e-9)
    fits = (op for op in candidates if (np.abs(values - op.compute(probes)) <= slack).all())
    return next(fits, None) if np.isfinite(values).all() else None


def merge_activations(graph: Graph) -> None:
    sources: dict[Node, Node] = {}  # the nearest value of which each node is a function
    for node in graph.nodes:
        if node not in graph or not _is_uniform(node):
            continue
        first, *others = node.variables
        common = set(_lineage(others[0] if others else first, sources))
        if source := next((x for x in _lineage(first, sources) if x in common), None):
            sources[node] = source
            earlier = islice(_lineage(source, sources), _EARLIER)
            if others and source.is_float:
                new = _as_staircase(graph, node, earlier) or _as_activation(graph, node, source)
                sources.update({new: new.inputs[0]} if new else {})


def _thresholds(spelling: list[Node]) -> dict[Node, Array]:
    return {x: x.op.at * x.op.sign for x in spelling if isinstance(x.op, ops.Threshold)}


def _as_staircase(graph: Graph, node: Node, sources: Iterable[Node]) -> Node | None:
    """A float that is overwritten on every side of its comparisons leaves a quantizer."""
    for source in sources:
        spelling = _spelling(node, source)
        if not (steps := _thresholds(spelling)) or not source.is_float:
            break
        if not any(source in x.inputs for x in spelling if x not in steps):
            break  # it is made of comparisons alone, which are merged exactly
        stairs = Stairs.from_samples(source, *_sampled(spelling, source))
        if stairs and (new := stairs.build(graph)):
            return substitute(graph, node, new)
    return None


def _as_activation(graph: Graph, node: Node, source: Node) -> Node | None:
    spelling = _spelling(node, source)
    if not spelling or any(x.inputs[0] is not source for x in _thresholds(spelling)):
        return None  # it may jump between the probes
    _, probes, values = _sampled(spelling, source)
    reader = graph.sole_reader(node)
    scaling = affine_step(reader) if reader else None
    if not (op := _identify(probes, values)) and reader and scaling and not scaling[1].ndim:
        # A last factor, as in `x * relu6(x + 3) / 6`.
        node, op = (
            reader,
            _identify(probes, values * scaling[1]) if close(scaling[2], 0.0) else None,
        )
    return substitute(graph, node, graph.add(op, source)) if op else None


def merge_clips(graph: Graph) -> None:
    """Two clips are one, and a clip does nothing to thresholds that lie inside it."""
    for node in graph.nodes:
        inner = node.inputs[0].op if node.inputs and node in graph else None
        if not isinstance(inner, ops.Clip):
            continue
        op, source = node.op, node.inputs[0].inputs
        if isinstance(op, ops.Clip) and graph.sole_reader(node.inputs[0]):
            lo, hi = op.function(np.array([inner.lo, inner.hi]))
            graph.update(node, _clip(lo, hi), source)
        elif isinstance(op, ops.Threshold):
            at = op.at * op.sign[..., None]
            if inner.lo < at.min() and at.max() < inner.hi:
                graph.update(node, inputs=source)
