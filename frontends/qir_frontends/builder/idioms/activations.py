"""Activations that exporters spell out. Spellings are many, so they are told by their values."""

from collections.abc import Iterator

import numpy as np

from qir import ops
from qir.ir import Array, Form, Graph, Node, Op
from qir.ir.evaluate import constant_values, kernel_of
from qir_frontends.builder.idioms.matching import affine_step, close, substitute

_LONGEST = 12  # ops from the start of a spelling to its end
_FAR = 4.0 ** np.arange(2, 20)
_PROBES = np.concatenate(
    [[-1.0, 1.0, 0.0, -1e30, 1e30], np.linspace(-9, 9, 146), _FAR, -_FAR, 1 / _FAR, -1 / _FAR]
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


def _probe(node: Node, known: dict[Node, Array]) -> Array:
    if node not in known:
        if node.is_constant:
            return np.asarray(constant_values(node))[None]
        if len(known) > 4 * _LONGEST:
            return np.full(_PROBES.shape, np.nan)
        known[node] = _PROBES  # counts it, so that the recursion is bounded
        known[node] = kernel_of(node, np.float64)(*(_probe(x, known) for x in node.inputs))
    return known[node]


def _identify(values: Array) -> Op | None:
    candidates = (
        ops.Relu(),
        ops.Clip(*np.where(np.abs(ends := values[3:5]) < _FAR[-1], ends, _PROBES[3:5] * np.inf)),
        ops.Silu(),
        ops.HardSwish(),
        ops.Gelu(),
        ops.Gelu(approximate=True),
        ops.LeakyRelu(-values[0]),
        ops.Elu(values[0] / np.expm1(-1)),
    )
    fits = (op for op in candidates if np.allclose(values, op.compute(_PROBES), 1e-6, 1e-6))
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
            if others and source.is_float and (new := _replace(graph, node, source)):
                sources[new] = source


def _replace(graph: Graph, node: Node, source: Node) -> Node | None:
    values = _probe(node, {source: _PROBES})
    reader = graph.sole_reader(node)
    scaling = affine_step(reader) if reader else None
    if not (op := _identify(values)) and reader and scaling and not scaling[1].ndim:
        # A last factor, as in `x * relu6(x + 3) / 6`.
        node, op = reader, _identify(values * scaling[1]) if close(scaling[2], 0.0) else None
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
            graph.update(node, ops.Relu() if (lo, hi) == (0, np.inf) else ops.Clip(lo, hi), source)
        elif isinstance(op, ops.Threshold):
            at = op.at * op.sign[..., None]
            if inner.lo < at.min() and at.max() < inner.hi:
                graph.update(node, inputs=source)


def _gates(graph: Graph, node: Node) -> bool:
    """Whether `node` does nothing but switch floats on and off."""
    return not graph.is_output(node) and all(
        isinstance(reader.op, ops.Mul) and any(x.is_float for x in reader.variables)
        for reader in graph.readers(node)
    )


def soften_gates(graph: Graph) -> None:
    """In a float model, a comparison that selects between floats is no quantizer."""
    quantizers = [node for node in graph.nodes if node.op.form is Form.QUANTIZER]
    if not all(isinstance(x.op, ops.Threshold) and x.op.at.shape[-1] == 1 for x in quantizers):
        return
    if not all(_gates(graph, x) for x in quantizers):
        return
    for node in quantizers:
        op = node.op
        assert isinstance(op, ops.Threshold)
        if op.strict.size > 1:
            continue
        low, high = (level * node.type.step for level in op.levels(node, np.arange(2)))
        # From the side on which a tie falls, `ceil(clip(distance, 0, 1))` is the exact step.
        sign, start, end = (op.sign, low, high) if op.strict.all() else (-op.sign, high, low)
        x = graph.add(ops.Sub(), node.inputs[0], graph.constant(op.at[..., 0] * op.sign))
        x = graph.add(ops.Clip(0, 1), graph.add(ops.Mul(), x, graph.constant(sign)))
        x = graph.add(ops.Mul(), graph.add(ops.Ceil(), x), graph.constant(end - start))
        substitute(graph, node, graph.add(ops.Add(), x, graph.constant(start)))
