"""QDQ and QOperator as ONNX Runtime writes them, and QONNX's ops against its own functions."""

import numpy as np
import onnx
import pytest

import qir
from qir.ir import Stage
from tests.support.onnx_models import QONNX, Model, checked_import, layer_ops, onnxruntime_outputs

GRID = np.arange(-160, 160, dtype=np.float32).reshape(-1, 1).repeat(2, 1) / 8


def float_model(folder):
    m = Model()
    y = m.Relu(m.Conv(m.input("n", 3, 8, 8), m.random(4, 3, 3, 3) / 4, m.random(4), pads=[1] * 4))
    y = m.MaxPool(m.Pad(y, [0, 0, 1, 1] * 2), kernel_shape=[2, 2], strides=[2, 2])
    y = m.Add(y, m.LeakyRelu(m.Conv(y, m.random(4, 1, 3, 3) / 3, group=4, pads=[1] * 4)))
    y = m.Concat(y, m.Mul(y, m.Sigmoid(m.GlobalAveragePool(y))), axis=1)
    y = m.AveragePool(m.Resize(y, "", [1.0, 1, 2, 2]), kernel_shape=[3, 3], strides=[3, 3])
    y = m.Gemm(m.Reshape(y, [0, -1]), m.random(9, 72) / 8, m.random(9), transB=1)
    y = m.Softmax(m.Add(m.MatMul(y, m.random(9, 5) / 6), m.random(5)))
    onnx.save(onnx.shape_inference.infer_shapes(m.proto(y)), folder / "float.onnx")
    return folder / "float.onnx", m.random(32, 3, 8, 8)


def with_unsigned_weights(path):
    """The same QOperator model for kernels that never saturate, as uint8 by int8 can."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:  # weights, and their zero points
            moved = onnx.numpy_helper.to_array(tensor).astype(int) + 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(moved, np.uint8), tensor.name))
    return model.SerializeToString()


@pytest.mark.processor
@pytest.mark.parametrize(
    ("form", "kind", "per_channel"),
    [
        ("QDQ", "QInt8", True),
        ("QDQ", "QUInt8", False),
        ("QDQ", "QInt16", False),
        ("QOperator", "QUInt8", True),
        ("QOperator", "QUInt8", False),
    ],
)
def test_models_from_onnxruntime_keep_their_scales(tmp_path, form, kind, per_channel):
    from onnxruntime import quantization

    source, x = float_model(tmp_path)
    batches, path = iter([{"x": x}]), tmp_path / "quantized.onnx"
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    types = {"activation_type": quantization.QuantType[kind]}
    types["weight_type"] = quantization.QuantType["QUInt8" if kind == "QUInt8" else "QInt8"]
    layout = quantization.QuantFormat[form]
    quantization.quantize_static(source, path, reader, layout, per_channel=per_channel, **types)
    oracle = with_unsigned_weights(path) if form == "QOperator" else path
    graph, (expected,) = qir.load(path), onnxruntime_outputs(oracle, {"x": x})
    program = qir.compile(graph)
    assert (graph.stage, program.stage) == (Stage.QUANTIZED, Stage.INTEGER)
    assert all(x.inputs[1].type.dtype.bits == 8 for x in graph.nodes if x.letter in ("C", "F"))
    for runnable in (graph, program):
        errors = np.abs(qir.build(runnable)(x) - expected) * 255
        assert errors.mean() < 0.2
        assert errors.max() < 6


def test_a_clip_between_q_and_dq_narrows_the_quantizer(tmp_path):
    m = Model()
    codes = m.Clip(m.QuantizeLinear(m.input("n", 2), 0.5, np.int8(0)), np.int8(-7), np.int8(7))
    graph = checked_import(m.save(tmp_path, m.DequantizeLinear(codes, 0.5, np.int8(0))), GRID)
    assert layer_ops(graph) == ["quantize"]
    assert str(graph.nodes[-1].type.dtype) == "i4"


def test_codes_can_be_outputs_and_be_read_with_another_scale(tmp_path):
    m = Model()
    codes = m.QuantizeLinear(m.input("n", 2), [0.3, 0.7], np.uint8([9, 100]))
    outputs = codes, m.DequantizeLinear(codes, 0.1, np.uint8(3)), m.Cast(codes, to=1)
    checked_import(m.save(tmp_path, *outputs), GRID, 1e-6)


def test_weights_in_blocks_of_four_bits_compile(tmp_path):
    m = Model(opset=21)
    stored = onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [4, 3], np.arange(-6, 6))
    m.initializers.append(stored)
    weights = m.DequantizeLinear("w", np.abs(m.random(2, 3)), axis=0, block_size=2)
    x = m.DequantizeLinear(m.QuantizeLinear(m.input("n", 4), 0.5), 0.5)
    graph, data = (
        checked_import(m.save(tmp_path, m.MatMul(x, weights)), GRID.repeat(2, 1)),
        GRID.repeat(2, 1),
    )
    np.testing.assert_allclose(
        qir.build(qir.compile(graph))(data), qir.build(graph)(data), atol=0.05
    )


def run_qonnx_op(folder, op, *operands, **attributes):
    m = Model()
    y = getattr(m, op)(m.input(1, 2), *operands, domain=QONNX, **attributes)
    graph = qir.load(m.save(folder, y))
    return qir.build(graph)(GRID), layer_ops(graph)


@pytest.mark.parametrize("mode", ["ROUND", "HALF_UP", "HALF_DOWN", "CEIL", "floor", "UP", "DOWN"])
@pytest.mark.parametrize("zero", [0.0, 2.0, 3.0, 0.5])
def test_quant_keeps_its_tie_rule(tmp_path, mode, zero):
    from qonnx.custom_op.general.intquant import int_quant

    for bits, signed, narrow in [(4, 1, 1), (3, 0, 0), (3, 0, 1), (1, 1, 0), (10, 1, 0)]:
        operands = np.float32([0.25, 0.5]), np.float32(zero), np.float32(bits)
        options = {"signed": signed, "narrow": narrow, "rounding_mode": mode}
        result, ops = run_qonnx_op(tmp_path, "IntQuant", *operands, **options)
        np.testing.assert_array_equal(result, int_quant(GRID, *operands, signed, narrow, mode))
        assert len(ops) == 1 or zero == 0.5 or (zero and bits in (1, 10))


@pytest.mark.parametrize("mode", ["FLOOR", "ROUND", "CEIL"])
@pytest.mark.parametrize("zero", [0, 4])
def test_both_versions_of_trunc(tmp_path, mode, zero):
    from qonnx.custom_op.general.trunc import trunc_v1, trunc_v2

    scale, zero, wide, step, narrow = np.float32([0.25, zero, 8, 1, 6])
    result, _ = run_qonnx_op(tmp_path, "Trunc", scale, zero, wide, narrow, rounding_mode=mode)
    np.testing.assert_array_equal(result, trunc_v1(GRID, scale, zero, wide, narrow, mode))
    bits = np.float32(4)
    result, ops = run_qonnx_op(tmp_path, "Trunc", scale, zero, wide, step, bits, rounding_mode=mode)
    np.testing.assert_array_equal(result, trunc_v2(GRID, scale, zero, wide, 0, 1, step, bits, mode))
    assert ops == ["threshold"]


@pytest.mark.parametrize(
    ("at", "scale", "bias"), [([[0.5]], 2.0, -1.0), ([[-1, 0, 2.5], [3, 1, 1]], 0.5, -1.0)]
)
def test_multi_threshold(tmp_path, at, scale, bias):
    from qonnx.custom_op.general.multithreshold import multithreshold

    at = np.float32(at)
    result, ops = run_qonnx_op(tmp_path, "MultiThreshold", at, out_scale=scale, out_bias=bias)
    np.testing.assert_array_equal(result, multithreshold(GRID, at, scale, bias))
    assert ops == ["threshold"]
