"""State and loops on the emulated cores."""

import pytest

from qir_backends.c.cortex_m.bench import compile_firmware, run_checked
from qir_backends.c.cortex_m.target import CortexM4, CortexM55
from qir_backends.c.program import Program
from qir_backends.c.vectors import random_vector
from tests.c.stateful import PROGRAMS, cell
from tests.cortex_m.conftest import STRICT


@pytest.mark.parametrize("target", [CortexM4(), CortexM55()], ids=lambda target: target.name)
@pytest.mark.parametrize(("make", "seed"), PROGRAMS)
def test_streams_equal_the_reference(arm_tools, tmp_path, make, seed, target):
    graph = make(seed)
    program = Program.of(graph, target)
    firmware = compile_firmware(program, target.core, tmp_path, (*STRICT, "-O1"))
    assert len(run_checked(firmware, program, [random_vector(graph, steps=25)])) == 25


def test_the_bench_counts_a_step_and_its_state(arm_tools):
    found = CortexM4().bench(cell(0, 128, 256), 1)
    assert found["state_bytes"] == 3 * 128
    assert found["ram_bytes"] == sum(found[f"{x}_bytes"] for x in ("arena", "state", "stack"))
    assert found["per_mac"] <= 1.2
