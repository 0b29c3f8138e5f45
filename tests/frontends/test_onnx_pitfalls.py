"""Cases that importers are known to get wrong, and what exporters really write."""

import numpy as np
import onnx
import pytest
from onnx import helper

import qir
from qir.errors import ModelError, UnsupportedError
from tests.support.onnx_models import QONNX, Model, checked_import, layer_ops, letters


def run(path, x):
    return qir.build(qir.load(path))(np.asarray(x, np.float32))


def test_bipolar_input_is_padded_with_zeros(tmp_path):
    m = Model()
    signs = m.BipolarQuant(m.input("n", 1, 3, 3), 1.0, domain=QONNX)
    path = m.save(tmp_path, m.Conv(signs, np.ones((1, 1, 3, 3)), pads=[1] * 4))
    assert run(path, np.ones((1, 1, 3, 3)))[0, 0].tolist() == [[4, 6, 4], [6, 9, 6], [4, 6, 4]]


def test_padding_is_the_zero_point(tmp_path):
    m = Model()
    x = m.DequantizeLinear(m.input("n", 1, 3, 3, dtype=np.uint8), 0.5, np.uint8(128))
    path = m.save(tmp_path, m.Conv(x, m.random(1, 1, 3, 3), [2.5], pads=[1] * 4))
    assert str(qir.load(path).inputs[0].type.dtype) == "u8"
    assert (run(path, np.full((1, 1, 3, 3), 128)) == 2.5).all()


def test_an_explicit_pad_is_not_the_pools_own(tmp_path):
    m = Model()
    x = m.input("n", 1, 3, 3)
    explicit = m.MaxPool(m.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3])
    own = m.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    first, second = run(m.save(tmp_path, explicit, own), -np.ones((1, 1, 3, 3)))
    assert first[0, 0].tolist() == [[0, 0, 0], [0, -1, 0], [0, 0, 0]]
    assert (second == -1).all()


def test_an_explicit_pad_joins_a_convolution_after_the_input_mean(tmp_path):
    m = Model()
    x = m.Pad(m.Sub(m.input("n", 3, 5, 4), m.random(3, 1, 1)), [0, 0, 0, 1, 0, 0, 2, 1])
    path = m.save(tmp_path, m.Conv(x, m.random(2, 3, 3, 3), pads=[1, 0, 0, 0]))
    assert layer_ops(checked_import(path, m.random(2, 3, 5, 4)))[:3] == ["transpose", "sub", "conv"]


@pytest.mark.parametrize(("mode", "expected"), [("SAME_UPPER", [6, 7]), ("SAME_LOWER", [3, 9])])
def test_same_padding_puts_the_odd_element_on_the_stated_side(tmp_path, mode, expected):
    m = Model()
    path = m.save(
        tmp_path, m.Conv(m.input(1, 1, 4), np.ones((1, 1, 3)), strides=[2], auto_pad=mode)
    )
    assert run(path, [[[1, 2, 3, 4]]]).ravel().tolist() == expected


def test_global_average(tmp_path):
    m = Model()
    path = m.save(tmp_path, m.GlobalAveragePool(m.input("n", 1, 7, 7)))
    x = np.stack([np.full(49, 127), np.eye(49)[5] * 10]).reshape(2, 1, 7, 7)
    np.testing.assert_allclose(run(path, x).ravel(), [127, 10 / 49], 1e-6)


@pytest.mark.parametrize(("counted", "corner"), [(1, 4), (0, 9)])
def test_average_pool_counts_padding_only_if_asked(tmp_path, counted, corner):
    m = Model()
    x = m.input("n", 1, 4, 4)
    y = m.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counted)
    assert run(m.save(tmp_path, y), np.full((1, 1, 4, 4), 9))[0, 0, 0, 0] == corner


@pytest.mark.parametrize(
    ("x", "window", "expected"), [([2, 4, 6], 2, [3, 6]), (range(12), 1, range(0, 12, 2))]
)
def test_ceil_mode(tmp_path, x, window, expected):
    m = Model()
    y = m.AveragePool(m.input("n", 1, len(x)), kernel_shape=[window], strides=[2], ceil_mode=1)
    assert run(m.save(tmp_path, y), [[x]]).ravel().tolist() == list(expected)


def test_max_pool_indices(tmp_path):
    m = Model()
    window = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "dilations": [2, 1], "strides": [1, 2]}
    outputs = m.MaxPool(m.input(1, 2, 4, 5), outputs=2, storage_order=1, **window)
    checked_import(m.save(tmp_path, *outputs), m.random(1, 2, 4, 5).round())


def test_gemm_scales_and_transposes(tmp_path):
    m = Model()
    path = m.save(tmp_path, m.Gemm(m.input(1, 1), [[3.0]], [1.0], alpha=2.0, beta=0.5))
    assert run(path, [[1]]).item() == 6.5
    m = Model()
    a, b = m.random(3, 3), m.random(3, 3)
    path = m.save(tmp_path, m.Gemm(m.input(3, 3), b, transA=1, transB=1))
    np.testing.assert_allclose(run(path, a[None])[0], a.T @ b.T, 1e-5)


def flattening_model(batch, shape):
    m = Model()
    y = m.Conv(
        m.input(batch, 3, 3, 4), m.constant(m.random(2, 3, 1, 1), "conv.weight"), name="conv"
    )
    y = m.BatchNormalization(m.Reshape(y, shape), *np.abs(m.random(4, 24)), name="norm")
    return m, m.Add(m.MatMul(y, m.constant(m.random(24, 5), "fc.weight"), name="fc"), m.random(5))


@pytest.mark.parametrize(("batch", "shape"), [(1, [1, -1]), ("n", [1, -1]), (4, [4, 24])])
def test_a_flatten_moves_no_data_and_any_batch_size_runs(tmp_path, batch, shape):
    m, y = flattening_model("n", [0, -1])
    x = m.random(3, 3, 3, 4)
    expected = qir.build(checked_import(m.save(tmp_path, y), x))(x)
    m, y = flattening_model(batch, shape)
    graph = qir.load(m.save(tmp_path, y))
    np.testing.assert_array_equal(qir.build(graph)(x), expected)
    assert layer_ops(graph) == ["transpose", "conv", "reshape", "batch_norm", "dense"]
    assert [x.name for x in graph["fc"].inputs[:2]] == ["norm", "fc.weight"]


def test_mixing_a_dynamic_batch_is_refused(tmp_path):
    m = Model()
    path = m.save(tmp_path, m.Softmax(m.input("n", 3), axis=0))
    with pytest.raises(UnsupportedError, match="mixes the samples"):
        qir.load(path)
    assert qir.load(path, dims={"n": 2}).inputs[0].shape == (2, 3)


def test_dynamic_sizes_are_fixed_by_name(tmp_path):
    m = Model()
    path = m.save(tmp_path, m.Relu(m.input("n", 3, "height", None)))
    with pytest.raises(ModelError, match=r'"height": SIZE, "x\.3": SIZE'):
        qir.load(path)
    with pytest.raises(ModelError, match="did you mean 'height'"):
        qir.load(path, dims={"hieght": 4})
    assert qir.load(path, dims={"height": 4, "x.3": 5}).inputs[0].shape == (3, 4, 5)


def test_a_cut_leaves_unsupported_ops_behind_and_keeps_the_source_layout(tmp_path):
    m = Model()
    y = m.Relu(m.Conv(m.input("n", 3, 4, 5), m.random(2, 3, 1, 1), name="conv"))
    x = m.random(2, 3, 4, 5)
    expected = qir.build(checked_import(m.save(tmp_path, y), x))(x)
    path = m.save(tmp_path, m.NonMaxSuppression(y, m.input(1, 4, name="boxes")))
    graph = qir.load(path, outputs=[y, "conv"])
    assert list(graph.outputs) == [y, "conv"]
    after, before = qir.build(graph)(x)
    np.testing.assert_array_equal([after, before.clip(0)], [expected, expected])


def test_tf2onnx_transposes_cancel(tmp_path):
    m = Model()
    y = m.input("n", 6, 5, 3)
    for _ in range(2):
        y = m.Conv(m.Transpose(y, perm=[0, 3, 1, 2]), m.random(3, 3, 3, 3), pads=[1] * 4)
        y = m.Relu(m.Mul(m.Transpose(y, perm=[0, 2, 3, 1]), m.random(3)))
    graph = checked_import(m.save(tmp_path, y), m.random(2, 6, 5, 3))
    assert layer_ops(graph) == ["conv", "mul", "relu"] * 2


def test_float16_weights_and_unsorted_nodes(tmp_path):
    m = Model()
    weights = m.Cast(m.random(4, 3).astype(np.float16), to=onnx.TensorProto.FLOAT)
    y = m.Relu(m.MatMul(m.input("n", 4), weights))
    m.nodes.reverse()
    assert letters(checked_import(m.save(tmp_path, y), m.random(2, 4))) == "FA"


def test_a_branch_on_a_shape_and_a_local_function_are_inlined(tmp_path):
    m = Model()
    x = m.input("n", 4, 1)
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op, [x], [side])], side, [], [onnx.ValueInfoProto(name=side)]
        )
        for side, op in (("then", "Neg"), ("else", "Exp"))
    }
    model = m.proto(m.Block(m.If(m.Equal(m.Gather(m.Shape(x), 2), 1), **branches), domain="own"))
    body = [helper.make_node("Relu", ["a"], ["b"])]
    opsets = model.opset_import[:1]
    model.functions.append(helper.make_function("own", "Block", ["a"], ["b"], body, opsets))
    onnx.save(model, tmp_path / "model.onnx")
    assert layer_ops(checked_import(tmp_path / "model.onnx", m.random(2, 4, 1))) == ["mul", "relu"]


@pytest.mark.parametrize("opset", [11, 12, 13])
def test_older_opsets(tmp_path, opset):
    m = Model(opset)
    empty = np.zeros(0, np.float32)
    y = m.Resize(m.input("n", 2, 3, 4), empty, [1.0, 1, 2, 1.5], mode="linear")
    y = m.Softmax(m.Clip(y, "", 1.0), axis=2)
    y = m.Unsqueeze(y, axes=[1]) if opset < 13 else m.Unsqueeze(y, [1])
    checked_import(m.save(tmp_path, m.ReduceMean(y, axes=[3])), m.random(2, 2, 3, 4))


def test_ten_thousand_layers_need_no_recursion(tmp_path):
    m = Model()
    y = m.input("n", 2)
    for _ in range(5000):
        y = m.Add(m.Tanh(y), y)
    assert len(qir.load(m.save(tmp_path, y)).nodes) == 10_001
