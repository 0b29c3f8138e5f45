"""Corners of ONNX and QONNX in which a reader can silently differ from their runtimes."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qir
from qir.errors import ModelError, UnsupportedError
from tests.support.onnx_models import QONNX, Model, checked_import, layer_ops
from tests.support.onnx_models import onnxruntime_outputs as runtime
from tests.support.qonnx_executor import qonnx_outputs

NARROW = [np.uint8, np.int8, np.uint16, np.int16]


def kind(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def whole_range(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x.flat[:2] = limits.min, limits.max
    return x


def for_qonnx(m, folder, y, shape):
    """A file in which every value has `shape`: qonnx needs to be told."""
    model = m.proto(y)
    for entry in model.opset_import:
        entry.version = 14 if "channels_last" in entry.domain else entry.version
    for node in m.nodes[:-1]:
        model.graph.value_info.append(helper.make_tensor_value_info(node.output[0], 1, shape))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, shape))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("size", [(4,), (4, 4)])
def test_qonnx_layers_with_channels_last(tmp_path, size):
    m, rank, last = Model(13), len(size), {"domain": "qonnx.custom_op.channels_last"}
    window = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank, "strides": [1] * rank}
    y = m.Conv(
        m.input(1, *size, 4),
        m.random(4, *[3] * rank, 4),
        dilations=[1] * rank,
        group=1,
        **window,
        **last,
    )
    y = m.BatchNormalization(y, *np.abs(m.random(4, 4)), epsilon=1e-5, momentum=0.9, **last)
    y = m.MaxPool(y, **window, **last)
    y = m.MaxPoolNHWC(y, **window, domain=QONNX) if rank == 2 else y
    path, x = for_qonnx(m, tmp_path, y, (1, *size, 4)), m.random(2, *size, 4)
    graph = qir.load(path)
    np.testing.assert_allclose(qir.build(graph)(x), qonnx_outputs(path, x), atol=1e-4)
    assert "transpose" not in layer_ops(graph)


@pytest.mark.parametrize(("rank", "layout"), [(2, ""), (3, ""), (4, ""), (3, "NCW"), (4, "NHWC")])
def test_multi_threshold_finds_its_channels_as_qonnx_does(tmp_path, rank, layout):
    m, shape = Model(13), [1] + [3] * (rank - 1)
    given = {"data_layout": layout} if layout else {}
    at = np.sort(m.random(3, 7))
    y = m.MultiThreshold(m.input(*shape), at, out_dtype="UINT3", domain=QONNX, **given)
    path, x = for_qonnx(m, tmp_path, y, shape), m.random(2, *shape[1:])
    np.testing.assert_array_equal(qir.build(qir.load(path))(x), qonnx_outputs(path, x))


@pytest.mark.parametrize("dtype", NARROW)
def test_integer_arithmetic_wraps(tmp_path, dtype):
    m = Model()
    x, c = m.input("n", 64, dtype=dtype), whole_range(m.rng, dtype, 64)
    results = [m.Add(x, c), m.Sub(c, x), m.Mul(x, c), m.Mul(x, x), m.Abs(x), m.Mod(x, dtype(7))]
    results += [m.Div(m.Add(x, x), dtype(3)), m.Greater(m.Add(x, dtype(100)), x)]
    checked_import(m.save(tmp_path, *results), whole_range(m.rng, dtype, 20, 64), tolerance=0)


@pytest.mark.parametrize("source", [*NARROW, np.int32, np.int64, np.float32])
def test_integer_casts_wrap(tmp_path, source):
    m = Model()
    x = m.input("n", 64, dtype=source)
    data = (m.random(9, 64) * 10.0 ** m.rng.integers(0, 6, (9, 64))).astype(np.float32)
    data = data if source is np.float32 else data.astype(np.int64).astype(source)
    results = [m.Cast(x, to=kind(to)) for to in NARROW]
    results += [m.Add(results[0], m.Cast(data[0], to=TensorProto.UINT8))]
    checked_import(m.save(tmp_path, *results), data, tolerance=0)


@pytest.mark.parametrize("seed", range(25))
def test_random_integer_expressions(tmp_path, seed):
    m = Model(seed=seed)
    dtype = NARROW[seed % 4]
    values = [m.input("n", 32, dtype=dtype)]
    for _ in range(6):
        a, b = m.rng.choice(values[-2:]), m.rng.choice(values)
        a, b, c = str(a), str(b), whole_range(m.rng, dtype, 32)
        match m.rng.integers(6):
            case 0:
                y = m.Add(a, b)
            case 1:
                y = m.Sub(c, a)
            case 2:
                y = m.Mul(a, b)
            case 3:
                y = m.Div(a, dtype(m.rng.integers(2, 9)))
            case 4:
                y = m.Mod(a, dtype(m.rng.integers(50, 99)))
            case _:
                y = m.Cast(m.Cast(a, to=kind(NARROW[m.rng.integers(4)])), to=kind(dtype))
        values.append(y)
    path, x = m.save(tmp_path, values[-1]), whole_range(m.rng, dtype, 12, 32)
    program = qir.compile(checked_import(path, x, tolerance=0), calib=x)
    np.testing.assert_array_equal(qir.build(program)(x), runtime(path, {"x": x})[0])


def test_integers_that_cannot_wrap_cost_nothing(tmp_path):
    m = Model()
    pixels = m.Sub(m.Cast(m.input("n", 4, dtype=np.uint8), to=TensorProto.INT16), np.int16(128))
    tokens = m.Cast(m.Add(m.input("n", 4, name="t", dtype=np.int64), 2), to=TensorProto.INT32)
    assert layer_ops(qir.load(m.save(tmp_path, pixels, tokens))) == ["sub", "add"]


def test_wrapping_survives_compilation(tmp_path):
    m = Model()
    y = m.Mul(m.Add(m.input("n", 16, dtype=np.uint8), np.uint8(100)), np.uint8(3))
    path = m.save(tmp_path, m.Mul(m.Cast(y, to=TensorProto.FLOAT), 0.3))
    graph, x = qir.load(path), np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert graph.stage is qir.Stage.FLOAT
    result = qir.build(qir.compile(graph, calib=x), "native")(x)
    np.testing.assert_allclose(result, runtime(path, {"x": x})[0], atol=0.3)


def test_a_branch_that_is_not_taken_may_be_undefined(tmp_path):
    m = Model()
    x = m.input("n", 6)
    results = [
        m.Where(m.Greater(x, 0.0), m.Mul(m.Log(x), x), 0.0),
        m.Where(m.Less(x, 0.0), x, m.Sqrt(x)),
        m.Where(m.Equal(x, 0.0), 1.0, m.Div(m.Sin(x), x)),
        m.Where(m.Greater(x, 1.0), 2.0, m.Exp(x)),
    ]
    checked_import(m.save(tmp_path, *results), np.float32([[-3, -0.5, 0, 1e-3, 2, 200]]))


def test_an_integer_mean_drops_its_fraction(tmp_path):
    m = Model()
    y = m.ReduceMean(m.input("n", 4, dtype=np.int32), [1])
    checked_import(m.save(tmp_path, y), m.rng.integers(-9, 9, (20, 4), np.int32), tolerance=0)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_at_opset_10(tmp_path, mode):
    m = Model(10)
    x, scales = m.input("n", 1, 10, 7), itertools.product([0.34, 0.6, 1, 1.7], [0.5, 0.75, 1.05, 3])
    results = [m.Resize(x, [1.0, 1, *pair], mode=mode) for pair in scales]
    checked_import(m.save(tmp_path, *results), m.random(2, 1, 10, 7))


@pytest.mark.parametrize("name", ["?", "size"])
def test_axes_that_share_a_name_are_set_by_place(tmp_path, name):
    m = Model()
    path = m.save(tmp_path, m.Relu(m.input(-1, 3, name, name)))
    with pytest.raises(ModelError, match=r'"x\.2": SIZE, "x\.3": SIZE'):
        qir.load(path)
    assert qir.load(path, dims={"x.2": 4, "x.3": 6}).inputs[0].shape == (3, 4, 6)
    assert qir.load(path, dims={name: 4, "x.3": 5}).inputs[0].shape == (3, 4, 5)


def test_a_batch_on_a_later_axis_is_one_sample(tmp_path):
    m = Model()
    y = m.Add(m.input("batch", 4), m.input(2, "batch", 4, name="state"))
    assert qir.load(m.save(tmp_path, y)).inputs[1].shape == (2, 1, 4)


@pytest.mark.parametrize(
    "spell",
    [
        lambda m: m.CumSum(m.random(3, 3), np.array(1), reverse=1),
        lambda m: m.Det(m.random(3, 3, 3)),
        lambda m: m.OneHot([0, 2, 1], np.array(3), [0.5, 2.0]),
        lambda m: m.ReduceLogSumExp(m.random(3, 3), [0]),
        lambda m: m.HannWindow(np.array(3)),
        lambda m: m.GatherND(m.random(2, 2), [[0, 1], [1, 0], [1, 1]]),
        lambda m: m.Unique([3.0, 1, 3, 2]),
        lambda m: m.Reshape(m.Conv(m.random(1, 1, 2, 2, 4), m.random(1, 1, 2, 2, 2)), [3]),
    ],
)
def test_any_op_on_constants_is_evaluated(tmp_path, spell):
    m = Model()
    y = m.Add(m.input("n", 3, 3), spell(m))
    assert layer_ops(checked_import(m.save(tmp_path, y), m.random(2, 3, 3))) == ["add"]


@pytest.mark.parametrize(
    ("spell", "message"),
    [
        (lambda m: m.RandomNormal(shape=[3]), "no such op"),
        (lambda m: m.Tan([1.0], domain="own"), "no such op"),
        (lambda m: m.Tan([1.0], degrees=1), "degrees"),
        (lambda m: m.Relu([1.0], domain="qonnx.custom_op.other"), "no such op"),
        (lambda m: m.OneHot([0], np.array(10**12), [0.0, 1.0]), "limit"),
        (lambda m: m.BatchNormalization("x", *np.ones((4, 3)), outputs=5)[0], "training"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, spell, message):
    m = Model(13)
    with pytest.raises((ModelError, UnsupportedError), match=message):
        qir.load(m.save(tmp_path, m.Add(m.input("n", 3), spell(m))))


@pytest.mark.parametrize("part", ["node", "attribute", "tensor", "segment", "opset"])
def test_fields_from_a_later_onnx_are_refused(tmp_path, part):
    m = Model(1000 if part == "opset" else 19)
    y = m.Gemm(m.input("n", 2), m.random(2, 2), transB=1)
    parts = {"node": m.nodes[0], "attribute": m.nodes[0].attribute[0], "tensor": m.initializers[0]}
    if part in parts:
        parts[part].MergeFromString(b"\xa0\x06\x01")  # field 100, the number 1
    if part == "segment":
        m.initializers[0].segment.begin = 2
    with pytest.raises(UnsupportedError, match=r"number 100|segments|opset 1000"):
        qir.load(m.save(tmp_path, y))


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(tmp_path, places):
    m = Model()
    model = m.proto(m.MatMul(m.input("n", 2), "w"))
    values = numpy_helper.from_array(np.float32([2, -3]), "w")
    indices = numpy_helper.from_array(np.array(places))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    onnx.save(model, tmp_path / "model.onnx")
    checked_import(tmp_path / "model.onnx", m.random(2, 2))


def loop(m, count, x, stop_at=None):
    """Doubles `x` and adds the pass's number, and stacks what each pass gives."""
    inner = Model()
    inner.input(name="i", dtype=np.int64), inner.input(name="go", dtype=bool)
    inner.input(1, 3, name="h")
    inner.nodes = [None] * 50  # so that its names differ from the outer graph's
    h = inner.Add(inner.Add("h", "h"), inner.Cast("i", to=TensorProto.FLOAT))
    go = inner.Identity("go")
    if stop_at:
        go = inner.Less(inner.ReduceMax(h, keepdims=0), inner.constant(stop_at, "stop"))
    outputs = [onnx.ValueInfoProto(name=name) for name in (go, h, inner.Neg(h))]
    body = helper.make_graph(inner.nodes[50:], "body", inner.inputs, outputs, inner.initializers)
    return m.Loop(count, np.array(True), x, body=body, outputs=2)


def test_a_loop_with_a_constant_count(tmp_path):
    m = Model()
    path, x = m.save(tmp_path, *loop(m, np.array(3), m.input(1, 3))), m.random(1, 3)
    for result, expected in zip(qir.build(qir.load(path))(x), runtime(path, {"x": x}), strict=True):
        np.testing.assert_allclose(result.reshape(expected.shape), expected, 1e-6)


def test_a_loop_that_depends_on_the_data_is_refused(tmp_path):
    for count, stop_at in [(np.array(3), 9.0), ("n", None)]:
        m = Model()
        m.input(name="n", dtype=np.int64)
        with pytest.raises(UnsupportedError, match=r"Loop: .*depends on the data"):
            qir.load(m.save(tmp_path, *loop(m, count, m.input(1, 3), stop_at)))
