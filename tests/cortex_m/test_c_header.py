"""The header is enough to use a model, from C and from C++."""

import platform
import re
import shutil
import subprocess
from typing import get_args

import numpy as np
import pytest

import qir
from qir import ops
from qir.data import Reading
from qir.errors import OutputError
from qir.ir import BIPOLAR, DType, Graph, Rounding
from tests.c.harness import SANITIZED, compile_and_run
from tests.c.networks import random_network
from tests.c.stateful import delay_lines, loops
from tests.cortex_m.networks import few_bit_network, mobile_network
from tests.support.random_graphs import random_integer_graph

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


def test_reals_convert_as_the_reference_converts_them(tmp_path):
    graph, u8 = Graph(), DType.parse("u8")
    kinds = [(u8, [3, 100], rounding) for rounding in get_args(Rounding)]
    kinds += [(BIPOLAR, 0, "half_even"), (DType.parse("i32"), -7, "half_up")]
    for dtype, zero, rounding in kinds:
        graph.add(ops.Input((2,), rounding=rounding), dtype=dtype, step=[0.5, 4], zero=zero)
    graph.set_outputs({x.name: x for x in graph.inputs})
    reals = np.float32([*np.arange(-24, 24) / 4, -1e30, -1e30, 1e30, 1e30, 126.2, 619, 126.3, 623])
    trips = (
        f"y = net_output{k}_to_real(net_input{k}_from_real(x, i), i); fwrite(&y, 4, 1, stdout);"
        for k in range(len(kinds))
    )
    qir.save(graph, tmp_path / "net.c")
    (tmp_path / "user.c").write_text(
        '#include <stdio.h>\n#include "net.h"\nint main(void) { float x, y;\n'
        f"for (int i = 0; fread(&x, 4, 1, stdin); i++) {{ {' '.join(trips)} }} return 0; }}\n"
    )
    flags = (*SANITIZED, "-fsanitize=float-cast-overflow", "-Wconversion")
    got = np.frombuffer(compile_and_run(tmp_path, ["user.c"], flags, reals.tobytes()), np.float32)
    wanted = qir.build(graph)(*[reals.reshape(-1, 2)] * len(kinds))
    np.testing.assert_array_equal(got.reshape(len(reals), -1).T, [y.ravel() for y in wanted])


def test_the_header_names_the_origin_and_the_classes(tmp_path, graph):
    classes = ("café", 'a "b" */ ??/', "c\\")
    Reading(classes=classes, sample_rate=16000).record(graph)
    files = qir.save(graph, tmp_path / "net.c", target="cortex-m0(ram=1.5k)")
    (tmp_path / "user.c").write_text(
        '#include <stdio.h>\n#include "net.h"\n'
        "static const char *const names[NET_CLASS_COUNT] = NET_CLASS_NAMES;\n"
        'int main(void) { printf("%s|%s|%s|%d|%s", names[0], names[1], names[2], NET_SAMPLE_RATE,'
        "NET_MODEL_HASH); return 0; }\n"
    )
    *names, rate, model = compile_and_run(tmp_path, ["user.c", "net.c"]).decode().split("|")
    assert (tuple(names), rate) == (classes, "16000")
    for text in (file.read_text() for file in files):
        assert all(x in text for x in (f"qir {qir.__version__}", model, "cortex-m0(ram=1536)"))
    qir.save(graph, tmp_path / "net.qir")
    assert model in qir.save(qir.load(tmp_path / "net.qir"), tmp_path / "again.c")[0].read_text()


def test_the_header_of_another_file_is_refused(tmp_path, graph):
    stale = (tmp_path / "net.h").read_text()
    qir.save(random_integer_graph(0), tmp_path / "net.c", format="c(self_test=true)")
    (tmp_path / "net.h").write_text(stale)
    with pytest.raises(AssertionError, match="not the one that qir wrote"):
        compile_and_run(tmp_path, ["user.c", "net.c"])


def test_a_header_that_cannot_be_included_is_refused(tmp_path, graph):
    with pytest.raises(OutputError, match="cannot include"):
        qir.save(graph, tmp_path / 'a"b.c')


def test_functions_and_constants_are_named_after_layers(tmp_path):
    graph = mobile_network(0)
    graph.rename(next(x for x in graph.nodes if isinstance(x.op, ops.Conv)), "stem/conv:0")
    text = qir.save(graph, tmp_path / "net.c")[0].read_text()
    assert "layer0_stem_conv_0(" in text
    assert "stem_conv_0_weights" in text


@pytest.mark.parametrize(
    ("target", "compiler"),
    [
        ("portable", "gcc -Wcast-align=strict"),
        ("portable", "clang"),
        ("cortex-m4", "arm-none-eabi-gcc -mcpu=cortex-m4"),
        ("cortex-m55", "arm-none-eabi-gcc -mcpu=cortex-m55 -mfloat-abi=hard"),
    ],
)
def test_the_files_pass_a_strict_review(tmp_path, target, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler.split()[0]}")
    graphs = [*(random_integer_graph(seed, 12) for seed in range(4)), random_network(1)]
    graphs += [few_bit_network(1), delay_lines(0), loops(0)]
    for i, graph in enumerate(graphs):
        qir.save(graph, tmp_path / f"m{i}.c", target=target, format="c(harness=true)")
    flags = "-std=c99 -Wall -Wextra -Wconversion -Wcast-align -Wmissing-prototypes -fsyntax-only"
    command = [*compiler.split(), *flags.split(), *tmp_path.glob("*.c")]
    assert subprocess.run(command, capture_output=True, text=True).stderr[:2000] == ""


@pytest.mark.parametrize("target", ["portable", "avx2"])
def test_the_stack_that_the_header_asks_for_is_enough(tmp_path, target):
    if target == "avx2" and platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86")
    for graph in (random_network(2), loops(0)):
        source, header = qir.save(graph, tmp_path / "m.c", target=target)
        subprocess.run(["cc", "-O2", "-fstack-usage", "-c", source], cwd=tmp_path, check=True)
        frames = [int(line.split()[-2]) for line in (tmp_path / "m.su").read_text().splitlines()]
        deepest = sum(sorted(frames)[-3:])  # an entry point, a loop and a layer
        assert deepest <= int(re.search(r"M_STACK_BYTES (\d+)", header.read_text())[1])
