"""What `qir bench` shows for Arm64 on another machine: instructions, in all and by layer."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qir.errors import ToolError
from qir.ir import Graph
from qir_backends.c.component.entry_points import source_file
from qir_backends.c.neon.emulator import COMPILER, count_instructions, missing_tools, run_tool
from qir_backends.c.program import Program, multiply_accumulates
from qir_backends.c.target import CTarget
from qir_backends.c.vectors import random_vector

# A mark makes QEMU's plugin write its count twice, so that the mark's own work is left out.
_HEAD = """\
#include <stdio.h>
#include <unistd.h>

static FILE *steps;

static void mark(int step)
{
    if (!steps)
        return;
    getppid();
    fprintf(steps, "%d\\n", step);
    getppid();
}

#define QIR_BEFORE_LAYER(step) mark(step)
"""
_MAIN = """
static uint8_t arena[{arena}] QIR_ALIGNED, state[{state} + 1] QIR_ALIGNED;

int main(void)
{{
    puts(model_self_test({memories}) ? "exact" : "wrong");
    steps = fopen("steps.txt", "w");
    model_invoke({memories});
    mark(-1);
    return fclose(steps);
}}
"""


def bench(graph: Graph, target: CTarget, cpu: str) -> dict[str, Any]:
    if missing := missing_tools():
        raise ToolError(missing)
    program = Program.of(graph, target)
    kernels, state = program.plan.kernels, program.state.bytes
    memories = "state, arena" if state else "arena"
    main = _MAIN.format(arena=program.plan.arena_bytes, state=state, memories=memories)
    counts = [0] * len(kernels)
    with TemporaryDirectory(prefix="qir-") as name:
        folder = Path(name)
        source = source_file(program, "model", random_vector(graph))
        (folder / "model.c").write_text(_HEAD + source + main)
        run_tool([COMPILER, *target.compiler_flags, "-static", "model.c", "-o", "model"], folder)
        verdict, marks = count_instructions(cpu, ["./model"], folder)
        for step, count in zip(
            (folder / "steps.txt").read_text().split(), marks[2::2], strict=False
        ):
            counts[int(step)] += count
    if verdict.strip() != "exact":
        raise ToolError(
            "on the emulated core, the outputs differ from the NumPy backend's: this is a bug in "
            "qir or in the compiler"
        )
    macs = [multiply_accumulates(kernel.layer) for kernel in kernels]
    layers = [
        {
            **kernel.describe(),
            "instructions": count,
            "per_mac": round(count / own, 3) if own else None,
        }
        for kernel, count, own in zip(kernels, counts, macs, strict=True)
    ]
    return {
        "target": target.name,
        "emulated": cpu,
        "exact": True,
        "instructions": sum(counts),
        "macs": sum(macs),
        "per_mac": round(sum(counts) / sum(macs), 3) if any(macs) else None,
        "layers": layers,
    }
