"""The header is enough to use a model, from C and from C++."""

import shutil
import subprocess

import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import DType, Graph
from tests.c.harness import compile_and_run

USER = """\
#include <stdio.h>
#define NET_ARENA_ATTRIBUTES __attribute__((section(".bss.model")))
#include "net.h"

static NET_ARENA(arena);

int main(void)
{
    static const double steps[] = NET_INPUT_STEPS, reals[] = {1.5, -2.0, 0.5, 6.0};
    static const int zeros[] = NET_INPUT_ZERO_POINTS;
    if (!net_self_test(arena)) return puts("self-test failed") < 0;
    for (int i = 0; i < NET_INPUT_DIM0 * NET_INPUT_DIM1; i++)
        NET_INPUT_DATA(arena)[i] = (net_input_t)(reals[i] / steps[i % 2] + zeros[i % 2]);
    net_invoke(arena);
    for (int i = 0; i < NET_OUTPUT_SIZE; i++)
        printf("%g ", (NET_OUTPUT_DATA(arena)[i] - NET_OUTPUT_ZERO_POINT) * NET_OUTPUT_STEP);
    return 0;
}
"""


@pytest.fixture
def graph(tmp_path):
    graph = Graph()
    x = graph.input("x */ 1", (2, 2), DType.parse("u8"), step=[0.5, 0.25], zero=[3, 100])
    y = graph.add(ops.Rescale(([6, 5],)), x, dtype=DType.parse("i16"), step=0.125, zero=-7)
    graph.set_outputs({"y": y})
    qir.save(graph, tmp_path / "net.c", format="c(self_test=true)")
    (tmp_path / "user.c").write_text(USER)
    return graph


def expected(graph):
    return qir.build(graph, backend="numpy")(np.float32([[[1.5, -2], [0.5, 6]]])).ravel().tolist()


def test_from_c(tmp_path, graph):
    attributes = '-DQIR_CONSTANT=__attribute__((section(".rodata.model")))'
    printed = compile_and_run(tmp_path, ["user.c", "net.c"], [attributes, "-Wmissing-prototypes"])
    assert list(map(float, printed.split())) == expected(graph)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_from_cpp(tmp_path, graph):
    script = "cc -c net.c && c++ -Wall -Wextra -Werror net.o -x c++ user.c -o user && ./user"
    printed = subprocess.run(script, shell=True, cwd=tmp_path, check=True, capture_output=True)
    assert list(map(float, printed.stdout.split())) == expected(graph)


def test_the_self_test_notices_a_damaged_constant(tmp_path, graph):
    source = (tmp_path / "net.c").read_text()
    assert "6,5}" in source
    (tmp_path / "net.c").write_text(source.replace("6,5}", "6,4}"))
    assert b"self-test failed" in compile_and_run(tmp_path, ["user.c", "net.c"])


def test_there_is_no_self_test_unless_asked_for(tmp_path, graph):
    assert not any("self_test" in path.read_text() for path in qir.save(graph, tmp_path / "bare.c"))
