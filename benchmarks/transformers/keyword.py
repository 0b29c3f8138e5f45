"""A keyword transformer on the emulated Cortex-M4: `python -m benchmarks.transformers.keyword`.

Its weights are random, which changes neither its sizes nor much its instructions.
"""

import tempfile
from pathlib import Path

import qir
from benchmarks.tables import print_header, print_row
from qir_backends.c.cortex_m.bench import FLAGS, compile_firmware, run_checked
from qir_backends.c.cortex_m.target import CortexM4
from qir_backends.c.program import Program
from qir_backends.c.vectors import random_vector
from tests.support.random_graphs import random_inputs
from tests.transformers.networks import keyword_transformer


def main() -> None:
    source, target = keyword_transformer(frames=49, features=10, width=32, blocks=2), CortexM4()
    graph = qir.compile(source, calib=random_inputs(source, 64), target=target.name, goal=0)
    program = Program.of(graph, target)
    with tempfile.TemporaryDirectory() as folder:
        firmware = compile_firmware(program, target.core, Path(folder), FLAGS)
        (run,) = run_checked(firmware, program, [random_vector(graph)])
    stored = (layer.result.type for layer in program.schedule.layers)
    largest = max(x.size * x.dtype.storage.itemsize for x in stored)
    print_header("Instructions", "Arena, B", "Largest activation, B")
    print_row(*(f"{n:,}" for n in (run.instructions, program.cost().arena_bytes, largest)))


if __name__ == "__main__":
    main()
