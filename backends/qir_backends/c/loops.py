"""Layers over a sequence: a loop that calls the program of one step.

The scans that share a body and operands become one `Loop`, whose bytes hold all their results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qir import lowers, ops
from qir.ir import DType, Form, Graph, Op, TensorType
from qir_backends.c.code import Code, round_up
from qir_backends.c.portable.statements import Statements
from qir_backends.c.schedule import Layer, Part

if TYPE_CHECKING:
    from qir_backends.c.program import Program
else:
    Program = object  # an op's annotations are evaluated, and that module imports this one

_BYTES = DType("u", 8)
_ALIGNMENT = 8  # of each result


@dataclass(frozen=True, eq=False)
class Loop(Op):
    name = "loop"
    form = Form.INTEGER

    scan: ops.Scan
    steps: int
    step: Program
    results: dict[str, int]  # where the body's outputs go, by name
    size: int

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(_BYTES, (self.size,))


def make_loops(graph: Graph, program_of: Callable[[Graph], Program]) -> None:
    while scans := [node for node in graph.nodes if isinstance(node.op, ops.IntScan)]:
        first, op = scans[0], scans[0].op
        assert isinstance(op, ops.IntScan)
        together = {x: x.op for x in scans if isinstance(x.op, ops.IntScan)}
        together = {x: y for x, y in together.items() if y.loop_of(x) == op.loop_of(first)}
        results, size = dict[str, int](), 0
        for node, scan in together.items():
            if scan.result not in results:
                results[scan.result] = size
                size += round_up(node.type.size * node.type.dtype.storage.itemsize, _ALIGNMENT)
        body, kept = op.body.copy(), {*results, *op.body.outputs} - {*op.body.data_outputs}
        if any(name in op.body.data_outputs for name in results):  # a graph needs one such output
            body.set_outputs({k: x for k, x in body.outputs.items() if k in kept or k in results})
        step = program_of(body)
        loop = graph.add(
            Loop(op, op.steps(first), step, results, size), *first.inputs, dtype=_BYTES
        )
        for node, scan in together.items():
            type, part = node.type, Part(results[scan.result], node.shape, node.bounds)
            view = graph.add(part, loop, dtype=type.dtype, step=type.step, zero=type.zero)
            graph.replace(node, view)
        graph.rename(loop, first.name)


@lowers(ops.IntScan, Loop, to="c")
class Looping(Statements):
    """The scratch space holds the step's arena, and then its state."""

    is_tapped = False

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert isinstance(layer.result.op, Loop)
        self.op, self.step = layer.result.op, layer.result.op.step
        self.scratch_bytes = self.step.plan.arena_bytes + self.step.state.bytes

    def write(self, code: Code) -> None:
        op, step, schedule = self.op, self.step, self.step.schedule
        out, *operands = self.tensors(code)
        sources = dict(
            zip((schedule.buffers[x] for x in schedule.graph.inputs), operands, strict=True)
        )
        results = {name: schedule.buffers[schedule.graph.outputs[name]] for name in op.results}
        functions = step.define_helpers(code)
        with code.block():
            code.line("uint8_t *const arena = scratch;")
            code.line(f"uint8_t *const state = scratch + {step.plan.arena_bytes};")
            code.line("(void)state;")
            for x in schedule.state:
                code.line(f"memcpy({x.row('0')}, {sources[x]}, {x.bytes});")
            with code.loop("step", op.steps):
                now = f"({op.steps - 1} - step)" if op.scan.reverse else "step"
                for x in schedule.inputs.values():
                    row = f"{sources[x]} + {now} * {x.node.type.size}"
                    code.line(f"memcpy({x.row('0')}, {row}, {x.bytes});")
                step.write_calls(code, functions, hooked=False)
                for name, y in results.items():
                    if name in schedule.outputs:
                        row = f"{out} + {op.results[name]} + {now} * {y.bytes}"
                        code.line(f"memcpy({row}, {y.row('0')}, {y.bytes});")
            for x in schedule.state:
                assert isinstance(x.node.op, ops.State)
                if (name := x.node.op.next) in results:
                    code.line(f"memcpy({out} + {op.results[name]}, {x.row('0')}, {x.bytes});")
