"""The walk over the graph, which calls each node's integer rule."""

from qir.errors import UnsupportedError
from qir.integer_forms import Affine, Lowering, Operand, Precision
from qir.ir import Form, Graph, Node, Role, Trait, ancestry, decompose
from qir.ops import State
from qir_passes.lowering import (  # noqa: F401  (each registers its rules)
    arithmetic,
    functions,
    inputs,
    layers,
    movement,
    octaves,
    quantizers,
    spectra,
    transformers,
)
from qir_passes.lowering.state import next_state


def lower_graph(source: Graph, precision: Precision) -> Lowering:
    """Build the integer program for `source`, which is left with its unknown ops decomposed."""
    if stuck := decompose(source, has_integer_form):
        before = set(ancestry(x for x in source.live_nodes if x.has(Trait.WEIGHTED)))
        come_last = before and before.isdisjoint(stuck)
        raise UnsupportedError(
            f"no integer form for {', '.join(map(str, stuck))}: give the op a decomposition or a "
            'rule (`qir.lowers(Op, to="integer")`)'
            + (", or cut the graph before it with --outputs" if come_last else "")
        )
    out = Lowering(source, precision)
    for node in source.live_nodes:
        if not node.is_constant:
            with out.graph.parts_of(node), out.graph.recording() as added:
                out.define(node, _lowered(node, out))
                _mark_result(node, out, added)
    outputs, tied = {}, {x.op.next: x for x in source.inputs if isinstance(x.op, State)}
    for name, node in source.outputs.items():
        with out.graph.parts_of(node):
            if name in tied:
                outputs[name] = next_state(out, node, tied[name])
                continue
            outputs[name] = out.stored(out.value(node)) if node.is_float else out.twin(node)
    out.graph.set_outputs(outputs)
    out.graph.remove_dead()
    return out


def has_integer_form(node: Node) -> bool:
    return (
        node.is_constant
        or _is_integer(node)
        or bool(node.op.lowering("integer") or node.has(Trait.AFFINE))
    )


def _is_integer(node: Node) -> bool:
    return not node.is_float and node.op.form is not Form.QUANTIZER


def _lowered(node: Node, out: Lowering) -> Affine | Node:
    if _is_integer(node):
        kind, operands = node.type, map(out.twin, node.inputs)
        return out.graph.add(
            node.op, *operands, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
    if rule := node.op.lowering("integer"):
        # Weights are read from the node: as reals they would take eight bytes each.
        sources = node.inputs[:1] if node.has(Trait.WEIGHTED) else node.inputs
        result: Affine | Node = rule(node, out, *map(out.value, sources))
        return result
    scale, shift = node.op.affine(node)
    return out.value(node.variables[0]).scaled(scale).shifted(shift)


def _mark_result(node: Node, out: Lowering, added: list[Node]) -> None:
    """A new tensor that holds the whole value of `node` stands for it; the rest are its parts."""
    value: Operand = out.value(node)
    if (term := value.single) and term[0] in added and value.is_meaning_of(term[0]):
        is_part = node.role is Role.PART or (node.is_float and node.has(Trait.WEIGHTED))
        out.graph.mark(term[0], node.origin, Role.PART if is_part else Role.LAYER)
