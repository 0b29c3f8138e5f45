"""The integer form of loops, whose body is lowered as any graph is."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from qir import lowers
from qir.integer_forms import Affine, Lowering, Operand
from qir.ir import Graph, Node
from qir.ops import IntScan, Scan, State
from qir_passes.lowering.state import typed
from qir_passes.lowering.walk import lower_graph

# For each program that is being built: the integer body and the operands of each of its loops.
_LOOPS: WeakKeyDictionary[Lowering, dict[object, tuple[Graph, list[Node]]]] = WeakKeyDictionary()


@lowers(Scan, to="integer")
def _scan(node: Node[Scan], out: Lowering, *values: Operand) -> Affine:
    loops, key = _LOOPS.setdefault(out, {}), node.op.loop_of(node)
    if key not in loops:
        body = node.op.body.copy()
        for x, value in zip(body.inputs, values, strict=True):
            if x.is_float and not isinstance(x.op, State):
                kind = out.stored(value, 32).type
                body.update(x, dtype=kind.dtype, step=kind.step, zero=kind.zero)
        precision = replace(out.precision, ranges=out.precision.ranges.inside(node, body))
        body = lower_graph(body, precision).graph
        pairs = zip(body.inputs, node.inputs, strict=True)
        loops[key] = (
            body,
            [typed(out, out.value(y), x.type, f"{node.name}.{x.name}") for x, y in pairs],
        )
    body, operands = loops[key]
    op, kind = IntScan(body, node.op.result, node.op.reverse), body.outputs[node.op.result].type
    return Affine.of(
        out.graph.add(
            op, *operands, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
    )
