import shutil
import subprocess
from pathlib import Path

import pytest

from qir_backends.c.cortex_m.bench import FLAGS, compile_firmware, run_checked
from qir_backends.c.cortex_m.emulator import GCC, missing_tools
from qir_backends.c.program import Program
from qir_backends.c.vectors import random_vector, vector_of
from tests.support.random_graphs import worst_case_inputs

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Werror")


def clang_flags():
    """Clang borrows the C library's headers from the GCC toolchain."""
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    listed = subprocess.check_output([GCC, "-M", "-xc", "-"], input=b"#include <string.h>")
    header = next(name for name in listed.decode().split() if name.endswith("/string.h"))
    return "--target=arm-none-eabi", "-fshort-enums", "-isystem", str(Path(header).parent)


@pytest.fixture(scope="session")
def arm_tools():
    if missing := missing_tools():
        pytest.skip(missing)


@pytest.fixture
def emulate(arm_tools, tmp_path):
    """Runs a graph under QEMU, which must give NumPy's integers. Returns the program and the run.

    The samples are a random one and, on request, extremes with the signs of a filter.
    """

    def run(graph, target, flags=FLAGS, extremes=False, compiler=GCC):
        program, vectors = Program.of(graph, target), [random_vector(graph)]
        reals = worst_case_inputs(graph)
        for i in (1, 2, 3) * extremes:
            values = {x: x.op.admit(x, reals[x.name][i : i + 1]) for x in graph.inputs}
            vectors.append(vector_of(graph, values))
        flags = *STRICT, *flags, *(clang_flags() if compiler == "clang" else ())
        firmware = compile_firmware(program, target.core, tmp_path, flags, compiler)
        return program, run_checked(firmware, program, vectors)[0]

    return run
