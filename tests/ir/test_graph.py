import numpy as np
import pytest

from qir import ops
from qir.errors import GraphError
from qir.ir import I32, DType, Graph, Stage
from qir.ir.verify import verify

T = DType.parse


def finished(graph, node):
    graph.set_outputs({"y": node})
    return graph


def test_an_operand_used_twice_is_replaced_twice():
    graph = Graph()
    x = graph.input("x", (3,))
    old = graph.add(ops.Relu(), x)
    finished(graph, total := graph.add(ops.Add(), old, old))
    graph.replace(old, new := graph.add(ops.Tanh(), x))
    assert total.inputs == (new, new)
    assert graph.nodes == (x, new, total)


def test_a_copied_name_never_takes_another_value_s():
    graph = Graph()
    names = [graph.constant(0, name).name for name in ("b", "b_1", "b0", "b", "b")]
    assert len(set(names)) == 5


def test_constants_cannot_change_after_the_fact():
    graph, array = Graph(), np.zeros(3, np.float32)
    stored = graph.constant(array).op.stored
    array[0] = 1
    assert not stored.any()
    assert not stored.flags.writeable


def test_a_copy_is_independent():
    graph = Graph()
    finished(graph, graph.add(ops.Relu(), graph.input("x", (3,)), name="act"))
    twin = graph.copy()
    twin.update(twin["act"], ops.Tanh())
    assert graph["act"].op.name == "relu"


def test_types_and_ranges_follow_an_edit():
    graph = Graph()
    x = graph.input("x", (2, 3), T("u4"))
    finished(graph, flat := graph.add(ops.Reshape((6,)), x))
    assert flat.bounds.greatest == 15
    graph.update(x, dtype=T("i8"), step=[1, 2, 3])
    assert flat.bounds.greatest == 127
    assert flat.type.step.tolist() == [1, 2, 3, 1, 2, 3]


def test_a_cycle_is_an_error():
    graph = Graph()
    first = graph.add(ops.Relu(), graph.input("x", (3,)))
    finished(graph, second := graph.add(ops.Relu(), first))
    graph.update(first, inputs=[second])
    with pytest.raises(GraphError, match="depends on itself"):
        verify(graph)


def test_stages():
    graph = Graph()
    x = graph.input("x", (3,), T("u8"))
    assert finished(graph, relu := graph.add(ops.Relu(), x)).stage == Stage.FLOAT
    assert finished(graph, graph.add(ops.Quantize(), relu, dtype=T("u2"))).stage == Stage.QUANTIZED
    assert finished(graph, graph.add_exact(ops.Add(), x, x)).stage == Stage.INTEGER


def test_a_long_graph_needs_no_recursion():
    graph = Graph()
    node = graph.input("x", (1,), T("u8"))
    for _ in range(3000):
        node = graph.add(ops.Reshape((1,)), node)
    assert finished(graph, node).copy().outputs["y"].bounds.greatest == 255


def test_the_narrowest_type():
    assert DType.holding(-1, 128).bits == 9
    assert str(DType.holding(0, 255)) == "u8"
    assert str(DType.holding(-128, 127)) == "i8"


@pytest.mark.parametrize("peak, dtype", [(2**24 + 1, "i32"), (2**31 - 1, "i32"), (2**31, "i64")])
def test_bounds_are_exact(peak, dtype):
    graph = Graph()
    weights = graph.constant([[peak - 1, 1]], dtype=T("i33"))
    total = graph.add_exact(ops.Dense(), graph.input("x", (2,), T("u1")), weights)
    assert total.bounds.greatest == peak
    assert str(total.type.dtype) == dtype


def test_a_partial_sum_may_not_overflow_even_if_the_bias_undoes_it():
    graph = Graph()
    x = graph.input("x", (2,), T("u8"))
    weights, bias = graph.constant([[127, 127]], dtype=T("i8")), graph.constant([-32500], dtype=I32)
    finished(graph, graph.add(ops.Dense(), x, weights, bias, name="fc", dtype=T("i16")))
    with pytest.raises(GraphError, match=r"'fc'.*64770.*i16"):
        verify(graph)


def test_a_rescale_past_64_bits_is_refused():
    graph = Graph()
    x = graph.input("x", (1,), T("i40"))
    finished(graph, graph.add(ops.Rescale((2**30,), 60), x, dtype=T("i8")))
    with pytest.raises(GraphError, match="64 is the most"):
        verify(graph)


def test_an_integer_op_cannot_read_floats():
    graph = Graph()
    x = graph.input("x", (1,))
    finished(graph, graph.add(ops.Add(), x, x, dtype=I32))
    with pytest.raises(GraphError, match="is float"):
        verify(graph)


def test_a_huge_tensor_is_refused():
    with pytest.raises(GraphError, match="limits"):
        Graph().input("x", (10**6, 10**6))


def test_a_graph_displays_in_a_notebook_with_its_names_as_text():
    graph = Graph("<b>")
    graph.set_outputs({"y": graph.add(ops.Relu(), graph.input("<script>", (2,)))})
    html = graph._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<b>" not in html
    assert "1 layers, float stage" in html and "f32[2]" in html
