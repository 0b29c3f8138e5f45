"""The integer ops of transformers: near the real functions, and the same in every backend."""

import math

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import GraphError
from qir.ir import I32, DType, Evaluator, Graph, input_values, verify
from qir_backends.c.host import Host
from qir_backends.c.vector.attention import Attention
from qir_backends.c.vector.norms import Normalization
from tests.c.harness import check_files, check_native, trying_inputs
from tests.c.machines import machine  # noqa: F401
from tests.transformers import integer_graphs
from tests.transformers.integer_graphs import MAKERS, integer_graph

each_op = pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)


def head_and_values(maker, seed):
    """The op's node, its operands' values and its own."""
    graph = integer_graph(maker, seed)
    head = next(node for node in graph.nodes if node.inputs)
    given = input_values(graph.inputs, trying_inputs(graph))
    *operands, y = Evaluator(graph.nodes).run(given, [*head.inputs, head])
    assert ((head.bounds.lo <= y) & (y <= head.bounds.hi)).all()
    return head, [x.astype(np.int64) for x in operands], y


@pytest.mark.parametrize("seed", range(30))
def test_norm_equals_its_definition_in_python_integers(seed):
    head, (x,), y = head_and_values(integer_graphs.norm, seed)
    op, count = head.op, x.shape[-1]
    for row, result in zip(
        x.reshape(-1, count)[::7].tolist(), y.reshape(-1, count)[::7], strict=True
    ):
        mean = (sum(row) + count // 2) // count if op.centered else 0
        squares = max(sum((v - mean) ** 2 for v in row) + op.epsilon, op.floor)
        reciprocal = 2 ** (op.bits + 15) // (math.isqrt(squares - 1) + 1)
        assert result.tolist() == [((v - mean) * reciprocal + 2**14) >> 15 for v in row]


@pytest.mark.parametrize("seed", range(40))
def test_attention_is_near_the_real_function(seed):
    head, operands, y = head_and_values(integer_graphs.attention, seed)
    op = head.op
    scale = op.multiplier * math.log(2) / 2 ** (26 + op.shift)
    real = ops.Attention(op.heads, op.causal, scale, op.bias * scale)
    expected = real.compute(*(x.astype(np.float64) for x in operands))
    # Gaps lose up to a multiplier's worth of an octave, and weights have 15 bits.
    share = 1e-3 + (op.multiplier / 2**26 if op.shift else 0)
    assert np.abs(y - expected).max() <= 1.5 + share * head.inputs[2].bounds.magnitude


def test_attention_over_the_most_keys_cannot_overflow(tmp_path):
    graph, i15 = Graph(), DType.parse("i15")
    q, k = (graph.input(name, (n, 1), DType.parse("i4")) for name, n in (("q", 1), ("k", 2**15)))
    y = graph.add(
        ops.IntAttention(multiplier=2**20), q, k, graph.input("v", k.shape, i15), dtype=I32
    )
    graph.set_outputs({"y": y})
    check_files({"longest": graph}, tmp_path)


def test_the_verifier_refuses_attention_that_could_overflow():
    graph = Graph()
    x = graph.input("x", (4, 64), DType.parse("i13"))
    graph.set_outputs({"y": graph.add(ops.IntAttention(), x, x, x, dtype=I32)})
    with pytest.raises(GraphError, match="scores must fit"):
        verify(graph)


@pytest.mark.parametrize("seed", range(20))
def test_rankings_equal_a_stable_sort(seed):
    head, (x,), y = head_and_values(integer_graphs.ranking, seed)
    rows = (
        np.moveaxis(a, head.op.axis + 1, -1).reshape(-1, a.shape[head.op.axis + 1]) for a in (x, y)
    )
    for row, result in zip(*(a.tolist() for a in rows), strict=True):
        places = sorted(range(len(row)), key=lambda i: -row[i])[: head.op.k]
        assert result == (places if head.op.name == "arg_top_k" else [row[i] for i in places])


@each_op
def test_portable_c_equals_the_reference(maker, tmp_path):
    check_files({f"m{seed}": integer_graph(maker, seed) for seed in range(10)}, tmp_path)


@each_op
@pytest.mark.parametrize("seed", [10, 11])
def test_native_code_on_two_threads_equals_the_reference(maker, seed):
    check_native(integer_graph(maker, seed), Host().on_host(), threads=2)


@each_op
@pytest.mark.parametrize("backend", ["onnxruntime", "torch(double=true)"])
def test_exact_onnx_and_torch_equal_the_reference(maker, backend):
    if backend != "onnxruntime":
        pytest.importorskip("torch")
    for seed in range(24):
        graph = qir.parse(qir.to_text(integer_graph(maker, seed)))
        inputs = trying_inputs(graph)
        expected = qir.build(graph, "numpy").run(inputs)
        np.testing.assert_equal(qir.build(graph, backend).run(inputs), expected, f"seed {seed}")


@pytest.mark.parametrize("seed", range(4))
def test_tuned_attention_equals_the_reference(machine, seed):  # noqa: F811
    program = machine.check(integer_graph(integer_graphs.attention_on_words, seed), 1 + seed % 2)
    assert any(isinstance(kernel, Attention) for kernel in program.plan.kernels)


@pytest.mark.parametrize("shape", [(1, 40), (11, 7), (2, 9, 75)], ids=str)
def test_tuned_norms_equal_the_reference(machine, shape):  # noqa: F811
    graph, kind = Graph(), DType.parse({7: "u8", 40: "i20", 75: "i16"}[shape[-1]])
    x = graph.input("x", shape, kind, zero=0 if kind.signed else 100)
    y = graph.add(ops.IntNormalize(centered=len(shape) == 2, epsilon=3), x, dtype=I32)
    scaled = ops.Rescale((np.arange(shape[-1]) + 100,), 14)
    graph.set_outputs({"y": graph.add(scaled, y, dtype=DType.parse("i8"))})
    program = machine.check(graph, 2)
    assert any(isinstance(kernel, Normalization) for kernel in program.plan.kernels)
