"""The integer form of state."""

from dataclasses import replace

from qir import lowers
from qir.errors import UnsupportedError
from qir.integer_forms import LEAST_HEADROOM, Grid, Lowering, Operand, fixed_point
from qir.ir import Node, TensorType
from qir.ops import STATE_BITS, Quantize, State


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
        raise UnsupportedError(f"{node} has no known range; give sample inputs with --calib")
    op = replace(op, range=None)
    return out.graph.add(op, name=node.name, dtype=grid.dtype, step=grid.step, zero=grid.zero)


def next_state(out: Lowering, source: Node, state: Node) -> Node:
    """The value of `source` with the type of `state`, at whose limits it saturates."""
    return typed(out, out.value(source), out.graph.named[state.name].type, f"{state.name}.next")


def typed(out: Lowering, value: Operand, kind: TensorType, name: str) -> Node:
    term = value.proportional
    if term and value.is_meaning_of(term[0]) and term[0].type == kind.with_shape(value.shape):
        return term[0]
    return out.rescale(value, Grid(kind.dtype, kind.step, kind.zero), name)
