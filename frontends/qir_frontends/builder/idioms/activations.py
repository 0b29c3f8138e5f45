"""Activations that exporters spell out, recognised by evaluating them at a set of test points."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from qir import Layer, Match, Rule, ops, rule
from qir.ir import Array, Evaluator, Graph, Node, Op
from qir_frontends.builder.idioms.matching import TOLERANCE, close, scaling
from qir_frontends.builder.idioms.staircases import Stairs

_LONGEST = 12  # ops from the start of a spelling to its end
_EARLIER = 3  # how many values a quantizer's source is looked for among
_FAR = 4.0 ** np.arange(2, 20)
_PROBES = np.concatenate(
    [[-1.0, -1e30, 1e30, 0.0], np.linspace(-9, 9, 146), _FAR, -_FAR, 1 / _FAR, -1 / _FAR]
)
_Swap = tuple[Node, Node]  # a node, and the new one that takes its place


def _is_uniform(node: Node) -> bool:
    """Whether `node` treats every element of its variables alike."""
    if node.is_constant:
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
    """The spelling's thresholds; test points, some on each side of those; and its values there."""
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


def activation_rule() -> Rule:
    """A rule for one sweep: it learns on its way what each node is a function of."""
    sources: dict[Node, Node] = {}  # the nearest value that each node depends on alone

    @rule(Layer(ops.Pointwise | ops.Binary | ops.Threshold, where=_is_uniform))
    def merge_activation(graph: Graph, match: Match) -> Node | None:
        node, (first, *others) = match.root, match.root.variables
        common = set(_lineage(others[0] if others else first, sources))
        if not (source := next((x for x in _lineage(first, sources) if x in common), None)):
            return None
        sources[node] = source
        if not others or not source.is_float:
            return None
        earlier = islice(_lineage(source, sources), _EARLIER)
        found = _as_staircase(graph, node, earlier) or _as_activation(graph, node, source)
        if found:
            graph.substitute(*found)
            sources[found[1]] = found[1].inputs[0]
        return node if found else None

    return merge_activation


def _thresholds(spelling: list[Node]) -> dict[Node, Array]:
    return {x: x.op.at * x.op.sign for x in spelling if isinstance(x.op, ops.Threshold)}


def _as_staircase(graph: Graph, node: Node, sources: Iterable[Node]) -> _Swap | None:
    """`y[y >= 0] = 1; y[y < 0] = -1` reads the float `y`, but is constant between thresholds."""
    for source in sources:
        spelling = _spelling(node, source)
        if not (steps := _thresholds(spelling)) or not source.is_float:
            break
        if not any(source in x.inputs for x in spelling if x not in steps):
            break  # it is made of comparisons alone, which are merged exactly
        stairs = Stairs.from_samples(source, *_sampled(spelling, source))
        if stairs and (new := stairs.build(graph)):
            return node, new
    return None


def _as_activation(graph: Graph, node: Node, source: Node) -> _Swap | None:
    spelling = _spelling(node, source)
    if not spelling or any(x.inputs[0] is not source for x in _thresholds(spelling)):
        return None  # it may jump between the probes
    _, probes, values = _sampled(spelling, source)
    reader = graph.sole_reader(node)
    factor = scaling(reader) if reader else None
    op = _identify(probes, values)
    if not op and reader and factor and not factor[0].ndim and close(factor[1], 0.0):
        node, op = reader, _identify(probes, values * factor[0])  # as in `x * relu6(x + 3) / 6`
    return (node, graph.add(op, source)) if op else None


@rule(Layer(ops.Clip, Layer(ops.Clip, "x", name="inner")))
def merge_clips(graph: Graph, match: Match) -> Node:
    lo, hi = match.root.op.function(np.array([match["inner"].op.lo, match["inner"].op.hi]))
    graph.update(match.root, _clip(lo, hi), [match["x"]])
    return match.root


@rule(Layer(ops.Threshold, Layer(ops.Clip, "x", name="clip", shared=True)))
def skip_clip(graph: Graph, match: Match) -> Node | None:
    """A clip does nothing to thresholds that lie inside it."""
    clip, at = match["clip"].op, match.root.op.at * match.root.op.sign[..., None]
    if at.min() <= clip.lo or at.max() >= clip.hi:
        return None
    graph.update(match.root, inputs=[match["x"]])
    return match.root
