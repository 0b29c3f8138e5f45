"""The integer form of state and of loops."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from qir import lowers
from qir.errors import UnsupportedError
from qir.integer_forms import LEAST_HEADROOM, Affine, Grid, Lowering, Operand, fixed_point
from qir.ir import Graph, Node, TensorType
from qir.ops import STATE_BITS, IntScan, Quantize, Scan, State

# For each program that is being built: the integer body and the operands of each of its loops.
_LOOPS: WeakKeyDictionary[Lowering, dict[object, tuple[Graph, list[Node]]]] = WeakKeyDictionary()


@lowers(State, to="integer")
def _state(node: Node[State], out: Lowering) -> Node:
    """A float state takes the type of the quantizer that reads it, or else a fixed-point one."""
    ranges, reader = out.precision.ranges, out.source.sole_reader(node)
    if reader and isinstance(reader.op, Quantize):
        op, grid = replace(node.op, rounding=reader.op.rounding), Grid.of(reader)
    elif node.op.range or ranges.is_calibrated:
        seen = 0.0 if node.op.range else ranges[node].greatest
        reach = max(map(abs, node.op.range or [LEAST_HEADROOM * seen or 1.0]))
        op, grid = node.op, fixed_point(reach, STATE_BITS)
    else:
        raise UnsupportedError(f"{node} has no known range; give recordings with --calib")
    op = replace(op, range=None)
    return out.graph.add(op, name=node.name, dtype=grid.dtype, step=grid.step, zero=grid.zero)


def next_state(out: Lowering, source: Node, state: Node) -> Node:
    """The value of `source` with the type of `state`, at whose limits it saturates."""
    return _typed(out, out.value(source), out.graph.named[state.name].type, f"{state.name}.next")


def _typed(out: Lowering, value: Operand, kind: TensorType, name: str) -> Node:
    term = value.proportional
    if term and value.is_meaning_of(term[0]) and term[0].type == kind.with_shape(value.shape):
        return term[0]
    return out.rescale(value, Grid(kind.dtype, kind.step, kind.zero), name)


@lowers(Scan, to="integer")
def _scan(node: Node[Scan], out: Lowering, *values: Operand) -> Affine:
    from qir_passes.lowering.walk import lower_graph  # a body is lowered as any graph is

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
            [_typed(out, out.value(y), x.type, f"{node.name}.{x.name}") for x, y in pairs],
        )
    body, operands = loops[key]
    op, kind = IntScan(body, node.op.result, node.op.reverse), body.outputs[node.op.result].type
    return Affine.of(
        out.graph.add(
            op, *operands, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
    )
