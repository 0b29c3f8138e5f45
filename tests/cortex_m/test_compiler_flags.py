"""The generated assembly survives whatever a firmware's build adds to its functions."""

import pytest

from qir_backends.c.cortex_m.bench import compile_firmware, run_checked
from qir_backends.c.cortex_m.emulator import GCC, M4
from qir_backends.c.cortex_m.target import CortexM4
from qir_backends.c.program import Program
from qir_backends.c.vectors import random_vector
from tests.cortex_m.conftest import STRICT, clang_flags
from tests.cortex_m.networks import Network

# What instrumented code calls. The hooks spoil every register that a function may.
RUNTIME = """
#define HOOK __attribute__((no_instrument_function, used)) void
#define SPOIL __asm__ volatile("mov r0, #1\\nmov r1, #1\\nmov r2, #1\\nmov r3, #1\\nmov r12, #1" \\
                               ::: "r0", "r1", "r2", "r3", "r12")
__attribute__((used)) unsigned __stack_chk_guard = 0x1234abcd;
HOOK __stack_chk_fail(void) { __builtin_trap(); }
HOOK __cyg_profile_func_enter(void *f, void *site) { (void)f, (void)site; SPOIL; }
HOOK __cyg_profile_func_exit(void *f, void *site) { (void)f, (void)site; SPOIL; }
"""
COMMON = [
    "-O0 -fstack-protector-all -finstrument-functions",
    "-O2 -fstack-protector-all",
    "-Os -finstrument-functions -fno-omit-frame-pointer",
    "-O3 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -fstack-protector-strong",
]
MATRIX = [
    *((compiler, flags) for compiler in (GCC, "clang") for flags in COMMON),
    # GCC 7 lacks `noipa`, and keeps values in the registers that a callee seems to leave alone.
    (GCC, "-O2 -fipa-ra -Dnoipa=noinline"),
    # Inlined, a routine works only if it declares all that it changes, which is what that needs.
    (GCC, "-O2 -Dnoipa=always_inline -Wno-attributes"),
    (GCC, "-O2 -flto"),
    ("clang", "-Oz"),
]


@pytest.fixture(scope="module")
def network():
    """A small one with every kind of routine."""
    net = Network(0, (3, 4, 12))
    x = net.rescale(net.linear(net.x, 12, (3, 3), pads=(1, 1, 1, 1)))
    x = net.rescale(net.linear(x, 12, (3, 3), groups=12, pads=(1, 1, 1, 1)))
    x = net.rescale(net.linear(x, 12, (1, 2), groups=12))
    y = net.linear(net.rescale(net.linear(x, 8), dtype="u2"), 16, weights="bipolar")
    graph = net.finish(x, y)
    program = Program.of(graph, CortexM4(favor="speed"))
    kernels = {type(kernel).__name__ for kernel in program.plan.kernels}
    assert kernels == {"Winograd", "SlidingDepthwise", "TapsDepthwise", "Dot", "Lookup"}
    return program, random_vector(graph)


@pytest.mark.parametrize(("compiler", "flags"), MATRIX)
def test_the_integers_do_not_depend_on_flags(arm_tools, tmp_path, network, compiler, flags):
    program, vector = network
    (tmp_path / "runtime.h").write_text(RUNTIME)
    options = [*STRICT, *flags.split(), "-include", "runtime.h"]
    options += clang_flags() if compiler == "clang" else ()
    run_checked(compile_firmware(program, M4, tmp_path, options, compiler), program, [vector])
