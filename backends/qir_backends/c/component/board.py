"""What `qir board` does: run samples on a real board, and hold every layer to the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import serial

import qir
from qir.errors import ToolError
from qir.ir import Array, Graph, Node, input_values
from qir_backends.c.component.harness import RESET, SAMPLE, checked_results, checksum, layout_digest
from qir_backends.c.component.link import Link
from qir_backends.c.identity import model_hash
from qir_backends.c.program import Program, multiply_accumulates
from qir_backends.c.schedule import lowered
from qir_backends.c.target import c_target
from qir_backends.c.vectors import random_values, stored_steps


def check_board(
    graph: Graph,
    port: str,
    target_of: Callable[[str], qir.Target],
    samples: Mapping[str, Array] | int,
    baud: int,
    timeout: float,
) -> dict[str, Any]:
    """Figures as a target's `bench` gives them. `samples` are reals, or a number of random ones.
    The firmware says which target it was generated for, and `target_of` makes that."""
    reference = lowered(graph)
    if isinstance(samples, int):
        values = random_values(reference, samples)
    else:
        values = input_values(reference.data_inputs, samples)
    try:
        with serial.Serial(port, baud) as line:
            link = Link(line, timeout)
            program = _program_on(link, graph, reference, target_of)
            link.request(RESET)
            cycles = _run(link, program, reference, values)
    except (OSError, ValueError) as error:  # pyserial's errors are of these kinds
        raise ToolError(f"cannot use the serial port {port}: {error}") from None
    return _figures(program, cycles)


def _program_on(
    link: Link, graph: Graph, reference: Graph, target_of: Callable[[str], qir.Target]
) -> Program:
    version, model, target, layout, *_ = [*link.greet().split("\n"), "", "", ""]
    if model != model_hash(graph):
        raise ToolError(
            f"the board runs a model with the hash {model}, and this one has {model_hash(graph)}. "
            "Name the .qir file that its C was generated from, or load the board again"
        )
    program = Program.of(graph, c_target(target_of(target)))
    if layout != layout_digest(program, checked_results(program, reference)):
        raise ToolError(
            f"the board's C is from qir {version}, whose layers are not those of this one, "
            f"{qir.__version__}; generate it again"
        )
    return program


def _run(link: Link, program: Program, reference: Graph, values: dict[Node, Array]) -> Array:
    """The cycles of each layer for each sample, if all of them are right."""
    kernels, checked = program.plan.kernels, checked_results(program, reference)
    results = {k.layer.result.name for k, x in zip(kernels, checked, strict=True) if x}
    outputs, inputs = reference.data_outputs, reference.data_inputs
    wanted = [*inputs, *outputs.values(), *(reference[name] for name in results)]
    cycles = []
    for number, stored in enumerate(stored_steps(reference, values, wanted)):
        sizes = [stored[x].nbytes for x in outputs.values()]
        sample = b"".join(stored[x].tobytes() for x in inputs)
        answer = link.request(SAMPLE, sample, sum(sizes) + 8 * len(kernels))
        layers = np.frombuffer(answer, "<u4", offset=sum(sizes)).reshape(-1, 2)
        cycles.append(layers[:, 0])
        faults, start = [], 0
        for step, (kernel, found) in enumerate(zip(kernels, layers[:, 1], strict=True)):
            name = kernel.layer.result.name
            if name in results and found != checksum(stored[reference[name]]):
                function = program.functions[step]
                faults.append(f"the first layer that differs is {kernel.layer.name!r} ({function})")
                break
        for (name, x), size in zip(outputs.items(), sizes, strict=True):
            expected = stored[x].ravel()
            found = np.frombuffer(answer, expected.dtype, expected.size, start)
            if wrong := np.count_nonzero(found != expected):
                faults.append(f"{wrong:,} of {expected.size:,} elements of {name!r} are wrong")
            start += size
        if faults:
            raise ToolError(
                f"on sample {number}, the board differs from the reference: {'; '.join(faults)}. "
                "Check that the constants were loaded whole, and that nothing else, such as the "
                "stack, reaches into the arena"
            )
    return np.array(cycles, np.int64)


def _figures(program: Program, cycles: Array) -> dict[str, Any]:
    """A layer's cycles are the median of the samples, which passes over interrupts."""
    typical = np.sort(cycles, 0)[(len(cycles) - 1) // 2].tolist()
    macs = [multiply_accumulates(kernel.layer) for kernel in program.plan.kernels]
    layers = [
        {
            **kernel.describe(),
            "cycles": own,
            "per_mac": round(own / count, 3) if count else None,
        }
        for kernel, own, count in zip(program.plan.kernels, typical, macs, strict=True)
    ]
    return {
        "target": program.target.name,
        "exact": True,
        "samples": len(cycles),
        "cycles": sum(typical),
        "slowest_cycles": int(cycles.sum(1).max()),
        "macs": sum(macs),
        "layers": layers,
    }
