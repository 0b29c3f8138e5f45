"""The `fold` pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qir import Context, Layer, Match, Pass, Role, Rule, Trait, rewrite, rule
from qir.ir import BIPOLAR, Bounds, Form, Graph, Ints, Node, constant_reals, constant_values
from qir.ops import Constant, Div, Mul, Rescale, Reshape, Threshold
from qir_passes.accumulators import accumulator_step
from qir_passes.folding.bisection import Domain, foldable, staircase
from qir_passes.folding.chains import chain_function, is_monotone, picks_within_channels


@dataclass(frozen=True)
class Fold(Pass):
    """Move everything between a layer's accumulator and its quantizer into thresholds.

    Bias, scales, batch norm and monotone activations all go. Each threshold is found by bisection
    on the original chain in float64, so every accumulator value keeps its level. A layer with
    float weights or a float input gets real thresholds, until `fixpoint`.
    """

    name = "fold"

    pattern: str = field(
        default="[CF][^CFQ]*Q",
        metadata={"help": "the substructures to fold, as a regular expression of layer letters"},
    )

    def run(self, graph: Graph, context: Context) -> None:
        rewrite(graph, _absorb_output_scale, Rule((self.pattern,), _fold_match), repeat=False)


@rule(Layer(Mul | Div, Layer(Threshold, name="levels"), where=lambda node: node.is_float))
def _absorb_output_scale(graph: Graph, match: Match) -> Node | None:
    """A quantizer that emits `scale * level` hands `scale` on as its step."""
    levels, root = match["levels"], match.root
    if levels.is_constant or not root.has(Trait.AFFINE):
        return None
    scale, _ = root.op.affine(root)
    if not (np.isfinite(scale) & (scale > 0)).all():
        return None
    graph.update(levels, step=levels.type.step * scale)
    graph.mark(levels, root.origin)
    return levels


def _fold_match(graph: Graph, match: Match) -> Node:
    """Fold the layers in front of each quantizer that the pattern covers."""
    start = 0
    for end, node in enumerate(match.layers, 1):
        if node.op.form is Form.QUANTIZER:
            if foldable(node):
                _fold(graph, match.layers[start:end])
            start = end
    return match.root


def _fold(graph: Graph, layers: Sequence[Node]) -> None:
    *before, quantizer = layers
    chain: list[Node] = []
    while before and before[-1].is_float:
        if not (is_monotone(before[-1]) or picks_within_channels(before[-1])):
            break
        chain.insert(0, before.pop())
    (source,) = (chain[0] if chain else quantizer).variables
    is_layer = bool(before) and source.is_float and source.has(Trait.WEIGHTED)

    step = None
    if is_layer and not source.inputs[0].is_float:
        step = accumulator_step(source, source.inputs[0].type.step)
    has_bias = is_layer and len(source.inputs) > 2
    if source.type.step.ndim > 1 or not (
        has_bias or step is not None or any(map(is_monotone, chain))
    ):
        return

    bias = constant_reals(source.inputs[2]) if has_bias else np.zeros(())
    if is_layer:
        _drop_bias(graph, source, step)
        graph.mark(source, role=Role.PART if has_bias else None)
    _to_thresholds(graph, source, bias, chain, quantizer, owns_source=is_layer)


def _drop_bias(graph: Graph, layer: Node, step: np.ndarray | None) -> None:
    """Leave only the sum of products: in integers, if they have a `step`."""
    x, weights = layer.inputs[:2]
    if step is None:
        graph.update(layer, inputs=(x, weights))
    else:
        exact = graph.add_exact(layer.op, x, weights, step=step)
        graph.update(layer, inputs=(x, weights), dtype=exact.type.dtype, step=step)
        graph.replace(exact, layer)


def _to_thresholds(
    graph: Graph,
    source: Node,
    bias: np.ndarray,
    chain: list[Node],
    quantizer: Node,
    *,
    owns_source: bool,
) -> None:
    domain, step = Domain.of(source), source.type.step
    # `carried` is `sign` times the source, pooled. The greatest f(a) is f of the greatest a only
    # where f rises, so channels in which it falls go through a pool negated.
    carried, sign = source, np.ones(source.type.channels, np.int64)
    functions, names = [], []
    for node in chain:
        if is_monotone(node):
            functions.append(node)
            continue
        if not isinstance(node.op, Reshape):
            wanted = domain.direction(chain_function(functions, step, bias))
            in_weights = owns_source and carried is source
            carried, sign = _signed(graph, carried, wanted * sign, in_weights), wanted
        carried = graph.add(node.op, carried)
        names.append((carried, node))
    function = chain_function([*functions, quantizer], step, bias)
    graph.update(quantizer, staircase(function, domain, quantizer, sign), [carried])
    for node, old in names:
        graph.rename(node, old.name)
        graph.mark(node, old.origin, Role.PART)


def _signed(graph: Graph, node: Node, signs: Ints, in_weights: bool) -> Node:
    """`node` times `signs`: for free in a layer's weights, where they can take it."""
    if (signs > 0).all():
        return node
    if in_weights and isinstance((weights := node.inputs[1]).op, Constant):
        dtype, zero = weights.type.dtype, weights.type.zero
        flipped = constant_values(weights) * signs.reshape(-1, *(1,) * (len(weights.shape) - 1))
        stored = Bounds(flipped + zero, flipped + zero)
        fits = dtype.is_float or dtype == BIPOLAR or dtype.holds(stored.least, stored.greatest)
        if fits and (node.is_float or node.bounds.magnitude <= node.type.dtype.hi):
            new = graph.constant(stored.lo, weights.name, dtype, weights.type.step, zero)
            graph.update(node, inputs=(node.inputs[0], new))
            graph.mark(node, role=Role.PART)
            graph.rename(new, weights.name)
            return node
    if node.is_float:
        return graph.add(Mul(), node, graph.constant(signs, f"{node.name}.signs"))
    return graph.add_exact(Rescale((signs,)), node, name=f"{node.name}.signed", step=node.type.step)
