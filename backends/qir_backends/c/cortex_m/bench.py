"""What `qir bench` shows for a Cortex-M: instructions, flash and RAM, in all and by layer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from qir.errors import ToolError
from qir.ir import Graph
from qir_backends.c.component.entry_points import source_file
from qir_backends.c.cortex_m.emulator import GCC, Core, Firmware, Run, Stream, missing_tools
from qir_backends.c.program import Program, multiply_accumulates
from qir_backends.c.target import CTarget
from qir_backends.c.vectors import Vector, random_vector

FLAGS = ("-O2", "-ffunction-sections", "-fdata-sections")
_PROFILE = "-DQIR_BEFORE_LAYER(step)={ void harness_enter(int); harness_enter(step); }"
_SAMPLES = 3
_STEPS = 20  # of a program with state


def compile_firmware(
    program: Program, core: Core, folder: Path, flags: Sequence[str] = FLAGS, compiler: str = GCC
) -> Firmware:
    source = folder / "model.c"
    source.write_text(source_file(program, "model"))
    stream = Stream("model_reset", program.state.bytes) if program.state.bytes else None
    return Firmware(source, "model_invoke", core, flags, compiler, stream)


def run_checked(firmware: Firmware, program: Program, vectors: Sequence[Vector]) -> list[Run]:
    """Run each step of `vectors` in an arena that is otherwise noise, and compare the outputs.
    A program with state is reset only once, so it takes one vector."""
    schedule, arenas = program.schedule, []
    steps = [(vector, step) for vector in vectors for step in range(vector.steps)]
    for vector, step in steps:
        arena = bytearray(np.random.default_rng(0).bytes(program.plan.arena_bytes))
        for name, x in schedule.inputs.items():
            arena[x.start : x.start + x.bytes] = vector.inputs[name][step].tobytes()
        arenas.append(bytes(arena))
    runs = firmware.run(arenas, max(len(program.bodies), 1))
    for run, (vector, step) in zip(runs, steps, strict=True):
        for name, buffer in schedule.outputs.items():
            expected = vector.outputs[name][step].ravel()
            found = np.frombuffer(run.arena, buffer.dtype, expected.size, buffer.start)
            if wrong := np.count_nonzero(found != expected):
                raise ToolError(
                    f"on the emulated core, {wrong} of {expected.size} elements of {name!r} differ "
                    "from the NumPy backend's: this is a bug in qir or in the compiler"
                )
    return runs


def bench(graph: Graph, target: CTarget, core: Core) -> dict[str, Any]:
    """Totals come from the file as it ships; layers' counts, from a second build with timers."""
    if missing := missing_tools():
        raise ToolError(missing)
    program = Program.of(graph, target)
    vectors = [random_vector(graph, seed) for seed in range(_SAMPLES)]
    if graph.state:
        vectors = [random_vector(graph, steps=_STEPS)]
    with TemporaryDirectory(prefix="qir-") as folder:
        firmware = compile_firmware(program, core, Path(folder))
        (flash, static), symbols = firmware.sizes(), firmware.symbols()
        runs = run_checked(firmware, program, vectors)
        profiled = compile_firmware(program, core, Path(folder), (*FLAGS, _PROFILE))
        profile = run_checked(profiled, program, vectors[:1])[-1]
    instructions = max(run.instructions for run in runs)
    stack = max(run.stack_bytes for run in runs)
    kernels, layers = program.plan.kernels, []
    macs = [multiply_accumulates(kernel.layer) for kernel in kernels]
    fixed = program.state.bytes + static + stack
    sizes = {name.partition(".")[0]: size for name, size in symbols.items()}  # clones end in .N
    for step, kernel in enumerate(kernels):
        # What layers share counts for the first of them.
        names = [program.functions[step], *re.findall(r"\w+", " ".join(program.bodies[step].lines))]
        layers.append(
            {
                **kernel.describe(),
                "instructions": profile.by_step[step],
                "per_mac": round(profile.by_step[step] / macs[step], 3) if macs[step] else None,
                "flash_bytes": sum(sizes.pop(name, 0) for name in names),
                "ram_bytes": program.plan.live_bytes[step] + fixed,
            }
        )
    return {
        "target": target.name,
        "exact": True,
        "instructions": instructions,
        "macs": sum(macs),
        "per_mac": round(instructions / sum(macs), 3) if any(macs) else None,
        "flash_bytes": flash,
        "ram_bytes": program.plan.arena_bytes + fixed,
        "arena_bytes": program.plan.arena_bytes,
        **({"state_bytes": program.state.bytes} if graph.state else {}),
        "stack_bytes": stack,
        "library_calls": " ".join(sorted(name for name, size in symbols.items() if not size)),
        "layers": layers,
    }
