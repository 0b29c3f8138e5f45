"""A whole program in C: the functions of its layers, their constants and their calls."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qir import Cost, LayerCost
from qir.ir import Array, Graph, Node, Trait
from qir_backends.c.code import (
    CONTENT_NAME,
    Code,
    Unit,
    c_type,
    comment,
    content_name,
    identifier,
    literal,
)
from qir_backends.c.delays import make_rings
from qir_backends.c.kernel import Kernel
from qir_backends.c.layer_code import write_layer
from qir_backends.c.loops import Loop, make_loops
from qir_backends.c.planner import Plan
from qir_backends.c.schedule import Layer, Schedule, lowered, schedule
from qir_backends.c.state import StateLayout

if TYPE_CHECKING:
    from qir_backends.c.target import CTarget

_LIBRARY_BYTES = 1024  # memcpy, memset, 64-bit arithmetic and the entry points
_LABEL_LETTERS = 32
_LOCAL_ARRAY = re.compile(r"int(\d+)_t \w+((?:\[\d+\])+)")
_SMALL_ARRAY_BYTES = 256  # that a target's `stack_bytes` allows for
_INSTRUCTION_BYTES = 4  # of a line of assembly

_PRELUDE = """\
#include <stdint.h>
#include <string.h>

/* Define QIR_TAP(layer, index, stored) to see each layer's integers as they are computed. */
#ifdef QIR_TAP
#define QIR_TAPPED 1
#else
#define QIR_TAPPED 0
#define QIR_TAP(layer, index, stored) (void)0
#endif

/* Whether to write loops for a vector unit. */
#ifndef QIR_VECTORS
#if defined(__SSE2__) || defined(__ARM_NEON) || defined(__ARM_FEATURE_MVE) || defined(_M_X64) || \\
    defined(_M_ARM64) || defined(__riscv_vector) || defined(__VSX__) || defined(__wasm_simd128__)
#define QIR_VECTORS 1
#else
#define QIR_VECTORS 0
#endif
#endif

/* Attributes of constant arrays and of layers' functions, such as their linker sections. */
#ifndef QIR_CONSTANT
#define QIR_CONSTANT
#endif
#ifndef QIR_FUNCTION
#define QIR_FUNCTION
#endif

/* Layers stay separate. GCC must not look into them either: version 12 can mistake a loop that it
 * has rewritten for one that stores nothing, and drop the call. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
#define QIR_SEPARATE __attribute__((noipa))
#elif defined(__GNUC__)
#define QIR_SEPARATE __attribute__((noinline))
#else
#define QIR_SEPARATE
#endif
#define QIR_LAYER static QIR_SEPARATE QIR_FUNCTION void

#ifdef __GNUC__
#define QIR_ALIGNED __attribute__((aligned({alignment})))
#define QIR_SCALAR_LOOP __asm__ volatile("") /* keeps the loop around it from being vectorised */
#else
#define QIR_ALIGNED
#define QIR_SCALAR_LOOP (void)0
#endif"""
_NEEDS_WIDE_INT = "typedef char this_model_is_too_large_for_a_16_bit_int[sizeof(int) > 2 ? 1 : -1];"


@dataclass
class Program:
    target: CTarget
    schedule: Schedule
    plan: Plan
    unit: Unit
    bodies: list[Code]  # of each kernel's function
    state: StateLayout

    @staticmethod
    def of(
        graph: Graph, target: CTarget, *, whole_layers: bool = False, within: Unit | None = None
    ) -> Program:
        """`within` is the file that it belongs to, if it is the body of a loop."""
        graph, unit = lowered(graph), within or Unit()
        make_loops(
            graph, partial(Program.of, target=target, whole_layers=whole_layers, within=unit)
        )
        if not within:  # a loop's first state is an operand, which has no phase
            make_rings(graph)
        fused = schedule(graph, target.prepare(graph) or ())
        kernels = target.kernels(fused)
        state = StateLayout.of(fused, kernels, target.alignment)
        plan = target.plan(fused, kernels, whole_layers=whole_layers)
        bodies = [_body(kernel, unit, bool(state.bytes)) for kernel in plan.kernels]
        return Program(target, fused, plan, unit, bodies, state)

    @property
    def parameters(self) -> str:
        """Of the function of a layer."""
        state = ", uint8_t *state" * bool(self.state.bytes)
        return f"(uint8_t *arena, uint8_t *scratch, int begin, int end{state})"

    def write_calls(self, code: Code, functions: list[str], *, hooked: bool = True) -> None:
        """Write the statements that run the program once, on `arena` and perhaps `state`."""

        def write_call(step: int, scratch: int, span: str) -> None:
            if hooked:
                code.line(f"QIR_BEFORE_LAYER({step});")
            state = ", state" * bool(self.state.bytes)
            code.line(f"{functions[step]}(arena, arena + {scratch}, {span}{state});")

        self.plan.write_calls(code, write_call)

    def define_helpers(self, code: Code) -> list[str]:
        """Make the layers helpers of `code`, which their constants count for, and name them."""
        names = [content_name("step", body.lines) for body in self.bodies]
        for name, body in zip(names, self.bodies, strict=True):
            code.helper(body.function(f"QIR_LAYER {name}{self.parameters}"))
            code.weight_bytes += body.weight_bytes
            code.constant_bytes += body.constant_bytes
        return names

    @property
    def functions(self) -> list[str]:
        return [f"layer{i}_{_label(kernel)}" for i, kernel in enumerate(self.plan.kernels)]

    @property
    def _longest(self) -> int:
        """How far an index of type `int` can count: bytes, elements, or the bits of a row."""
        buffers = self.schedule.buffers.values()
        counts = (max(x.node.type.size, 8 * x.row_bytes * x.packed) for x in buffers)
        return max(self.plan.arena_bytes, self.state.bytes, self.unit.longest, *counts)

    @property
    def stack_bytes(self) -> int:
        """The target's allowance, and what the largest local arrays of a function add to that."""
        functions = [*self.unit.helpers, *("\n".join(body.lines) for body in self.bodies)]
        sizes = [_SMALL_ARRAY_BYTES]
        for text in functions:  # blocks that follow each other declare the same ones
            arrays = {found[0]: found for found in _LOCAL_ARRAY.finditer(text)}.values()
            lengths = ((int(x[1]) // 8, *map(int, x[2][1:-1].split("]["))) for x in arrays)
            sizes.append(sum(map(math.prod, lengths)))
        return self.target.stack_bytes + max(sizes) - _SMALL_ARRAY_BYTES

    def cost(self) -> Cost:
        layers = {}
        for kernel, code, size, live in zip(
            self.plan.kernels, self.bodies, self._code_bytes(), self.plan.live_bytes, strict=True
        ):
            live += self.state.bytes
            first = kernel.layer.nodes[0]
            for node, weights in _divided(code.weight_bytes, kernel.layer).items():
                rest = (code.constant_bytes - code.weight_bytes + size) * (node is first)
                layers[node.name] = LayerCost(weights, weights + rest, live, operations(node))
        return Cost(layers, self.plan.arena_bytes + self.state.bytes)

    def _code_bytes(self) -> list[int]:
        """An estimate of each layer's code. A shared helper counts for the first that calls it."""
        helpers = {name[0]: x for x in self.unit.helpers if (name := CONTENT_NAME.search(x))}
        sizes: list[int] = []
        for body in self.bodies:
            text, more = "", "\n".join(body.lines)
            while more:
                text += more
                more = "".join(helpers.pop(name, "") for name in CONTENT_NAME.findall(more))
            size = _INSTRUCTION_BYTES * text.count('\\n"') + _LIBRARY_BYTES * (not sizes)
            sizes.append(size + self.target.statement_bytes * text.count(";"))
        return sizes

    def layers_text(self, constants: str | None = None) -> str:
        """Everything but the entry points. `constants` may define the arrays in another way."""
        if constants is None:
            constants = "\n".join(array_definition(*item) for item in self.unit.constants.items())
        parts = [_PRELUDE.format(alignment=self.target.alignment), self.target.prelude]
        parts += [_NEEDS_WIDE_INT] * (self._longest >= 2**15)
        parts = [*filter(None, parts), constants, *self.unit.helpers]
        for name, kernel, code in zip(self.functions, self.plan.kernels, self.bodies, strict=True):
            title = comment(", ".join(f"{x.op.name} {x.name}" for x in kernel.layer.nodes))
            parts.append(f"{title}\n{code.function(f'QIR_LAYER {name}{self.parameters}')}")
        return "\n\n".join(parts) + "\n"


def _divided(weight_bytes: int, layer: Layer) -> dict[Node, int]:
    """Among the nodes of a layer, by how many weights each has. The first takes what is left."""
    counts = {x: x.inputs[1].type.size for x in layer.nodes if x.has(Trait.WEIGHTED)}
    total = sum(counts.values()) or 1
    shares = {x: weight_bytes * counts.get(x, 0) // total for x in layer.nodes}
    shares[layer.nodes[0]] += weight_bytes - sum(shares.values())
    return shares


def operations(node: Node) -> int:
    """Multiply-accumulates, or elements for a node without weights."""
    if isinstance(node.op, Loop):
        return node.op.steps * sum(map(layer_operations, node.op.step.schedule.layers))
    depth = math.prod(node.inputs[1].shape[1:]) if node.has(Trait.WEIGHTED) else 1
    return node.type.size * depth


def layer_operations(layer: Layer) -> int:
    return max(operations(layer.nodes[0]), multiply_accumulates(layer))


def multiply_accumulates(layer: Layer) -> int:
    if isinstance(loop := layer.nodes[0].op, Loop):
        return loop.steps * sum(map(multiply_accumulates, loop.step.schedule.layers))
    return sum(operations(node) for node in layer.nodes if node.has(Trait.WEIGHTED))


def _label(kernel: Kernel) -> str:
    """A layer's name in C. Long names differ at their ends."""
    return identifier(identifier(kernel.layer.name)[-_LABEL_LETTERS:])


def _body(kernel: Kernel, unit: Unit, has_state: bool) -> Code:
    code = Code(unit, _label(kernel))
    code.line(f"(void)arena, (void)scratch, (void)begin, (void)end{', (void)state' * has_state};")
    for x in dict.fromkeys(x.owner or x for x in (kernel.layer.output, *kernel.layer.inputs)):
        if x.phase is not None:
            code.line(f"int {x.phase_name} = (int)*(const int32_t *)(void *)(state + {x.phase});")
    write_layer(code, kernel)
    return code


def array_definition(name: str, array: Array) -> str:
    if array.itemsize < 4:  # looking up the text is several times faster than formatting it
        least = int(array.min())
        texts = np.array([str(v) for v in range(least, int(array.max()) + 1)], object)
        items = texts[array.astype(np.int32) - least].tolist()
    else:
        items = [literal(v).strip("()") for v in array.tolist()]
    lines = ",\n".join(",".join(items[i : i + 24]) for i in range(0, len(items), 24))
    type = c_type(array.dtype)
    return f"static const {type} {name}[{array.size}] QIR_ALIGNED QIR_CONSTANT = {{\n{lines}}};"
