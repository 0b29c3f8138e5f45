"""The `.c` file, under strict warnings and sanitizers."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import UnsupportedError
from qir.ir import I32, DType, Form, Graph, Op
from qir_backends.c.program import Program
from qir_backends.c.target import Portable
from qir_backends.reference import NumpyRunner
from tests.c.harness import SANITIZED, check_files, compile_and_run, export, trying_inputs
from tests.c.networks import U2, U8, Network, random_network
from tests.support.random_graphs import random_integer_graph


@pytest.mark.parametrize(
    ("first", "flags"),
    [(0, ("-O0", *SANITIZED)), (8, ("-O0", "-DQIR_VECTORS=0", *SANITIZED)), (16, ("-O2",))],
)
def test_random_programs_equal_the_reference(tmp_path, first, flags):
    graphs = {f"m{seed}": random_integer_graph(seed, 12) for seed in range(first, first + 8)}
    check_files(graphs, tmp_path, flags=flags)


def test_gcc_keeps_every_layer(tmp_path):
    """Allowed to analyse the first layer of this one, GCC 12 drops its call."""
    check_files({"m": random_integer_graph(14, 12)}, tmp_path, flags=("-O2",))


def test_x86_files_stay_within_their_arena(tmp_path, x86):
    graphs = {f"m{seed}": random_integer_graph(seed, 8) for seed in range(3)}
    check_files(graphs | {"n": random_network(3, 2)}, tmp_path, x86, ("-O0", *SANITIZED))


def test_odd_channel_counts_on_a_wide_image(tmp_path):
    net = Network(0)
    x = net.input((5, 9, 1), zero=128)
    for channels in (5, 13, 33, 1):
        x = net.rescale(net.conv(x, channels, kind="i8" if channels < 20 else "i3"))
    check_files({"m": net.finish(x)}, tmp_path)


def test_any_names_stay_text_and_models_link_together(tmp_path):
    graph = Graph("*/ main")
    x = graph.input("int", (3,), U8)
    names = ("a.b", "a/b", "a_b", "1", "*/ x", "/* y", '"\\', "??/", "é\n#error")
    outputs = {}
    for name in names:
        x = outputs[name] = graph.add(ops.Rescale((3,), 1), x, name=name, dtype=U8)
    graph.set_outputs(outputs)
    check_files({"main": graph, "other": random_integer_graph(1)}, tmp_path)


def test_the_file_needs_no_float_heap_or_library(tmp_path):
    export(random_network(1), tmp_path / "m.c")
    text = re.sub(r"/\*.*?\*/", "", (tmp_path / "m.c").read_text(), flags=re.DOTALL)
    assert not re.search(r"\b(float|double|malloc)\b", text)
    assert set(re.findall(r"#include <(.*)>", text)) == {"stdint.h", "string.h"}


def test_taps_show_every_layer(tmp_path):
    net = Network(0)
    x = net.input((4, 6, 3))
    pooled = net.graph.add(ops.MaxPool((2, 2), strides=(2, 2)), net.conv(x, 5))
    graph = net.finish(net.hard_swish(net.thresholds(pooled, U2)))
    export(graph, tmp_path / "m.c")
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\n"
        '#define QIR_TAP(name, i, v) printf("%s %d %ld\\n", name, (int)(i), (long)(v))\n'
        '#include "m.c"\n'
        "static int64_t arena[4096], out[512]; static uint8_t in[72];\n"
        "int main(void) { if (fread(in, 72, 1, stdin)) m_run(in, (void *)out, arena); return 0; }\n"
    )
    trace = NumpyRunner(graph).trace({"x": trying_inputs(graph)["x"][:1]})
    printed = compile_and_run(tmp_path, ["main.c"], given=trace.pop("x").tobytes())
    seen = {name: {} for name in trace}
    for name, index, value in map(str.split, printed.decode().splitlines()):
        seen[name][int(index)] = int(value)
    assert seen == {name: dict(enumerate(x.ravel().tolist())) for name, x in trace.items()}


@pytest.mark.parametrize("kind", ["bipolar", "i2", "i3", "i4", "i5", "i6", "i7", "i8", "i16"])
def test_weights_take_their_own_width(kind):
    net = Network(0)
    graph = net.finish(net.dense(net.input((64,)), 10, kind))
    assert Portable().cost(graph).weight_bytes == 640 * DType.parse(kind).bits // 8


@dataclass(frozen=True, eq=False)
class Reversed(Op):
    name = "reversed"
    form = Form.INTEGER
    lowerings: ClassVar = {
        "c": lambda node, y, x: (
            f"for (int i = 0; i < {node.type.size}; i++) {y}[i] = {x}[{node.type.size - 1} - i];"
        )
    }

    def kernel(self, node):
        return lambda x: x.reshape(len(x), -1)[:, ::-1].reshape(x.shape)

    def bounds(self, node):
        x = node.inputs[0].bounds
        return qir.Bounds(x.lo.min(), x.hi.max())


@dataclass(frozen=True, eq=False)
class Squared(Op):
    name = "squared"
    form = Form.INTEGER

    def kernel(self, node):
        return lambda x: x.astype(np.int32) ** 2

    def bounds(self, node):
        return node.inputs[0].bounds.exact() * node.inputs[0].bounds.exact()

    def decompose(self, graph, node):
        return graph.add(ops.Mul(), *node.inputs * 2, dtype=I32)


def with_plugins():
    net = Network(0)
    x = net.graph.add(ops.Rescale((1,), 9), net.conv(net.input((3, 5, 9)), 13), dtype=U8)
    x = net.graph.add(Reversed(), x, dtype=U8)
    return net.finish(net.graph.add(Squared(), net.rescale(net.conv(x, 9)), dtype=I32))


def test_plugin_ops_lower_or_decompose(tmp_path):
    check_files({"m": with_plugins()}, tmp_path)


def test_plugin_ops_get_dense_arrays_on_x86(tmp_path, x86):
    check_files({"m": with_plugins()}, tmp_path, x86, ("-O0",))


def test_an_op_without_either_is_named(monkeypatch):
    monkeypatch.setattr(Reversed, "lowerings", {})
    with pytest.raises(UnsupportedError, match=r"reversed.*lowers"):
        Program.of(with_plugins(), Portable())


def test_a_float_layer_is_named_and_nothing_is_written(tmp_path):
    graph = qir.parse("qir 1  x = input() : f32[2]  head = dense(x, [[1, 2]])  output head")
    with pytest.raises(UnsupportedError, match="dense 'head' computes in float"):
        qir.save(graph, tmp_path / "m.c")
    assert not list(tmp_path.glob("m.*"))
