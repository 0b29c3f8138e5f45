"""The portable C on an AVR, whose `int` has 16 bits."""

import shutil
import subprocess

import pytest

import qir
from qir import ops
from qir.ir import I32, DType
from tests.c.harness import STRICT
from tests.cortex_m.networks import Network
from tests.support.random_graphs import random_integer_graph

PART = "atmega1284p"  # the AVR with the most RAM that simavr has
MAIN = """
#include <avr/io.h>
#include "m.h"

static M_ARENA(arena);

int main(void)
{
    UCSR0B = 1 << TXEN0;
    for (const char *c = m_self_test(arena) ? "equal\\n" : "wrong\\n"; *c; UDR0 = *c++)
        while (!(UCSR0A & 1 << UDRE0)) {}
    __asm__ volatile("cli\\nsleep"); /* ends the simulation */
}
"""

pytestmark = pytest.mark.skipif(
    not (shutil.which("avr-gcc") and shutil.which("simavr")),
    reason="needs the packages gcc-avr, avr-libc and simavr",
)


def build(graph, folder):
    qir.save(graph, folder / "m.c", format="c(self_test=true)")
    (folder / "main.c").write_text(MAIN)
    command = ["avr-gcc", f"-mmcu={PART}", *STRICT, "-O1", "main.c", "m.c", "-o", "m.elf"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def check(graph, folder):
    built = build(graph, folder)
    assert built.returncode == 0, built.stderr[:3000]
    command = ["simavr", "-m", PART, "-f", "16000000", "m.elf"]
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
    assert b"equal" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("dtype", "zero"), [("u12", 2000), ("u16", 30000), ("i16", -20000), ("u16", (9, 40000, 65535))]
)
def test_wide_activations(tmp_path, dtype, zero):
    net = Network(0, (4, 4, 3), dtype, zero)
    x = net.rescale(net.linear(net.x, 3, (3, 3), "i7", pads=(1, 1, 1, 1)), dtype=dtype, zero=zero)
    x = net.rescale(net.linear(x, 3, (2, 2), "i5", groups=3), dtype=dtype, zero=zero)
    table = ops.Table(net.rng.integers(0, 2**16, 257), start=-(2**15), shift=8)
    looked_up = net.graph.add(table, x, dtype=DType.parse("u16"))
    difference = net.graph.add(ops.Sub(), x, looked_up, dtype=I32)
    check(net.finish(difference, net.graph.add(ops.MaxPool((2, 2)), x)), tmp_path)


@pytest.mark.parametrize("seed", [0, 1, 2, 4])  # others need more RAM than it has
def test_random_programs(tmp_path, seed):
    check(random_integer_graph(seed, 8), tmp_path)


def test_a_model_whose_indices_would_overflow_does_not_compile(tmp_path):
    net = Network(0, (1, 1, 1))
    padded = net.graph.add(ops.Pad((0, 0, 0), (0, 8200, 0)), net.rescale(net.x, dtype="u4"))
    graph = net.finish(net.graph.add(ops.Max((1,)), padded))
    assert "too_large_for_a_16_bit_int" in build(graph, tmp_path).stderr
