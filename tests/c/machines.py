"""Every vector target, as something that can run a program here: natively, or under QEMU."""

import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from qir_backends.c.neon.emulator import COMPILER, EMULATOR, missing_tools
from qir_backends.c.neon.target import Neon, NeonDotProd
from qir_backends.c.program import Program
from qir_backends.c.vector.target import VectorTarget
from qir_backends.c.x86.target import Avx2, Avx2Vnni, Avx512, Avx512Zen
from tests.c.harness import check_files, check_native

GCC, CLANG = (COMPILER,), ("clang", "--target=aarch64-linux-gnu")


@dataclass
class Machine:
    target: VectorTarget
    folder: Path
    compiler: tuple[str, ...] = GCC

    def check(self, graph, threads=1):
        """Compare with the NumPy backend on random and worst-case inputs, and give the program."""
        if self.target.runs_here:
            return check_native(graph, self.target, threads).program
        tools = self.compiler, (EMULATOR, "-cpu", self.target.cpu)
        check_files({"m": graph}, self.folder, self.target, ("-O1", "-static"), *tools)
        return Program.of(graph, self.target)


TARGETS = Avx2(), Avx2Vnni(), Avx512(), Avx512Zen(), Neon(), NeonDotProd()


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def machine(request, tmp_path):
    """Building every test with both compilers would take twice as long, so each gets half."""
    target = request.param
    if target.runs_here:
        return Machine(target, tmp_path)
    if not isinstance(target, Neon):
        pytest.skip(f"this processor cannot run {target.name} code")
    if missing := missing_tools():
        pytest.skip(missing)
    with_clang = zlib.crc32(request.node.name.encode()) % 2 and shutil.which("clang")
    return Machine(target, tmp_path, CLANG if with_clang else GCC)
