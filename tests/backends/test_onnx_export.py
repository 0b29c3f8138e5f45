"""Every form of ONNX export, against the NumPy backend, in onnxruntime and in qonnx's executor."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx
import onnxruntime
import pytest

import qir
from qir import ops
from qir.errors import UnsupportedError
from qir.ir import I32, I64, DType, Graph, Stage
from tests.support.qonnx_executor import qonnx_outputs
from tests.support.random_float import FloatGrower
from tests.support.random_graphs import (
    random_float_graph,
    random_inputs,
    random_integer_graph,
    random_quantized_graph,
    worst_case_inputs,
)

U8, I8 = DType.parse("u8"), DType.parse("i8")


@pytest.fixture
def export(tmp_path):
    def write(graph, options=""):
        path = tmp_path / "model.onnx"
        qir.save(graph, path, format=f"onnx({options})" if options else None)
        onnx.checker.check_model(path, full_check=True)
        return path

    return write


def session(path, optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def outputs(path, inputs, optimize=True):
    running = session(path, optimize)
    names = [y.name for y in running.get_outputs()]
    return dict(zip(names, running.run(None, inputs), strict=True))


def assert_near(graph, inputs, results):
    """Nearly every result is within a step, or within float noise."""
    for name, expected in qir.build(graph, "numpy").run(inputs).items():
        kind = graph[name].type
        allowed = 1.01 * kind.step * (not kind.is_float) + 0.02 * expected.std() + 1e-4
        assert (np.abs(results[name] - expected) <= allowed).mean() > 0.95


def shifts_products(graph):
    return any(getattr(node.op, "product_shift", 0) for node in graph.nodes)


@pytest.mark.parametrize("seed", range(100))
def test_exact_form_is_bit_exact(seed, export):
    graph = random_integer_graph(seed)
    path, reference = export(graph), qir.build(graph, "numpy")
    for inputs in (random_inputs(graph), worst_case_inputs(graph)):
        np.testing.assert_equal(outputs(path, inputs, seed % 2), reference.run(inputs))


@pytest.mark.processor
@pytest.mark.parametrize("depth", [2, 40_000])
def test_exact_form_never_saturates_or_wraps(depth, export):
    graph = Graph()
    x, w = graph.input("x", (depth,), U8), graph.constant(np.full((1, depth), 255), "w", U8)
    total = graph.add_exact(ops.Dense(), x, w)
    low_bits = ops.Rescale((1,), bias=-255 * 255 * depth + 7)
    graph.set_outputs({"y": graph.add(low_bits, total, dtype=I8)})
    assert total.type.dtype == (I32 if depth == 2 else I64)
    assert outputs(export(graph), {"x": np.full((1, depth), 255, np.float32)})["y"] == 7


def test_exact_form_sums_integers_that_no_float_holds(export):
    graph = Graph()
    wide = graph.add_exact(ops.Rescale((1,), bias=-(2**58)), graph.input("x", (4,), U8))
    low_bits = ops.Rescale((1,), bias=2**60)
    total = graph.add_exact(ops.Sum((0,)), wide)
    graph.set_outputs({"y": graph.add(low_bits, total, dtype=I8)})
    assert outputs(export(graph), {"x": np.float32([[0, 1, 2, 4]])})["y"] == 7


@pytest.mark.parametrize("seed", range(60))
def test_float_graphs_export_and_load_back(seed, export):
    graph = random_float_graph(seed, only=(*FloatGrower.LAYERS, "steps") if seed < 20 else None)
    path, inputs = export(graph), random_inputs(graph)
    expected, loaded = qir.build(graph, "numpy").run(inputs), qir.load(path)
    for results in (outputs(path, inputs), qir.build(loaded, "numpy").run(inputs)):
        for name in expected:
            np.testing.assert_allclose(results[name], expected[name], 1e-3, 1e-3)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("options", ["", "form=qdq", "form=qdq,activations=int8"])
def test_quantized_graphs(options, seed, export):
    graph = random_quantized_graph(seed, 1 + seed % 3)
    path, inputs = export(graph, options), random_inputs(graph)
    assert_near(graph, inputs, outputs(path, inputs, optimize=False))
    outputs(path, inputs)  # no fusion may produce a kernel that refuses its operands


@pytest.mark.parametrize("seed", range(80))
def test_qdq_form_of_integer_programs(seed, export):
    graph = random_integer_graph(seed, 1 + seed % 3)
    inputs = random_inputs(graph)
    results = outputs(export(graph, "form=qdq"), inputs)
    if not shifts_products(graph):  # which only the exact form rounds one by one
        assert_near(graph, inputs, results)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("make", [random_quantized_graph, random_integer_graph])
def test_qonnx_form_runs_in_its_executor(make, seed, export):
    execute = pytest.importorskip("qonnx.core.onnx_exec").execute_onnx
    wrapper = pytest.importorskip("qonnx.core.modelwrapper").ModelWrapper
    graph = make(seed, 1 + seed % 3)
    inputs = random_inputs(graph, 1)
    results = execute(wrapper(str(export(graph, "form=qonnx"))), inputs)
    if not shifts_products(graph):
        assert_near(graph, inputs, results)


def test_qonnx_form_of_a_binary_network_keeps_its_results_and_its_size(export):
    from examples.binary_net.data import digits

    source = qir.load("examples/binary_net/model.onnx", scale=1 / 255, input_range=(0, 255))
    program, x = (
        qir.compile(source, "fold,fixpoint"),
        np.float32(digits(12)[0]).reshape(-1, 1, 28, 28),
    )
    path, expected = export(program, "form=qonnx"), qir.build(program, "numpy")(x)
    kinds = {node.op_type for node in onnx.load(path).graph.node}
    assert {"BipolarQuant", "MultiThreshold"} <= kinds
    assert (qonnx_outputs(path, x).argmax(1) == expected.argmax(1)).all()
    again = qir.compile(qir.load(path), "fold,fixpoint")
    assert (qir.build(again, "numpy")(x).argmax(1) == expected.argmax(1)).all()
    assert qir.show(again)["weight_bytes"] == qir.show(program)["weight_bytes"]


def mobile_network():
    """A stem, a residual block with a hard-swish and a gate, two pools, and a classifier."""
    graph, rng = Graph(), np.random.default_rng(0)

    def layer(op, x, *shape):
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5 * 1.5, shape)
        return graph.add(
            op, x, graph.constant(weights), graph.constant(rng.normal(0, 0.3, shape[0]))
        )

    x = layer(ops.Conv(pads=(1, 1, 1, 1)), graph.input("x", (12, 12, 3)), 8, 3, 3, 3)
    x = graph.add(ops.MaxPool((2, 2), strides=(2, 2)), graph.add(ops.Relu(), x))
    y = graph.add(ops.HardSwish(), layer(ops.Conv(groups=8, pads=(1, 1, 1, 1)), x, 8, 3, 3, 1))
    gate = graph.add(ops.Sigmoid(), layer(ops.Conv(), graph.add(ops.Mean((0, 1)), y), 8, 1, 1, 8))
    y = layer(ops.Conv(), graph.add(ops.Mul(), y, gate), 8, 1, 1, 8)
    y = graph.add(ops.AvgPool((3, 3), strides=(3, 3)), graph.add(ops.Add(), x, y))
    logits = layer(ops.Dense(), graph.add(ops.Reshape((32,)), y), 10, 32)
    graph.set_outputs({"y": graph.add(ops.Softmax(0), logits)})
    return graph


@pytest.mark.processor
@pytest.mark.parametrize("largest", [64, 65, 127])
@pytest.mark.parametrize("op", [ops.Dense(), ops.Conv()], ids=lambda op: op.name)
def test_qdq_form_never_saturates_in_fused_kernels(op, largest, export):
    graph, image = Graph(), (2, 2) * isinstance(op, ops.Conv)
    signs = np.resize([1, -1], (16, 1)).repeat(16, 1).reshape(16, *(1,) * len(image), 16)
    x, w = graph.input("x", (*image, 16), U8), graph.constant(signs * largest, "w", I8)
    total = graph.add_exact(op, x, w)
    graph.set_outputs({"y": graph.add(ops.Rescale((1,), 12), total, dtype=I8)})
    path = export(graph, "form=qdq")
    y = outputs(path, {"x": np.full((1, *image, 16), 255, np.float32)})["y"]
    assert set(y.flat) == {sign * round(255 * largest * 16 / 4096) for sign in (1, -1)}
    fused = {node.op_type for node in onnx.load(path.with_name("optimized.onnx")).graph.node}
    assert fused & {"QLinearConv", "QGemm"}


@pytest.mark.parametrize(
    ("options", "kind"),
    [("", np.uint8), (",weights=int8", np.int8), (",activations=int8", np.int8)],
)
def test_qdq_weights_have_the_type_asked_for(options, kind, export):
    graph = Graph()
    w = graph.constant(np.array([[127, -127], [1, 2]]), "w", I8)
    total = graph.add_exact(ops.Dense(), graph.input("x", (2,), U8), w)
    graph.set_outputs({"y": graph.add(ops.Rescale((1,), 8), total, dtype=I8)})
    constants = onnx.load(export(graph, f"form=qdq{options}")).graph.initializer
    (weights,) = (onnx.numpy_helper.to_array(c) for c in constants if len(c.dims) == 2)
    assert weights.dtype == kind


@pytest.mark.processor
def test_qdq_form_of_a_portable_program_fuses_and_loads_back(export):
    graph = mobile_network()
    program = qir.compile(graph, "int8-portable", calib=random_inputs(graph, 64))
    path, inputs = export(program, "form=qdq"), random_inputs(graph, 32, seed=1)
    expected = qir.build(program, "numpy")(**inputs)
    assert np.abs(outputs(path, inputs)["y"] - expected).max() < 0.03
    written, fused = (
        Counter(node.op_type for node in onnx.load(file).graph.node)
        for file in (path, path.with_name("optimized.onnx"))
    )
    assert written["HardSwish"] == written["Sigmoid"] == written["Softmax"] == 1
    assert (fused["QLinearConv"], fused["QGemm"], fused["QLinearAdd"]) == (4, 1, 1)
    assert fused["QLinearMul"] == fused["QLinearAveragePool"] == 1
    assert fused["QLinearGlobalAveragePool"] == fused["QLinearSigmoid"] == 1
    again = qir.compile(qir.load(path))
    assert again.stage is Stage.INTEGER
    assert np.abs(qir.build(again, "numpy")(**inputs) - expected).max() < 0.03


def test_qdq_form_of_a_tflite_model_fuses(zoo, export):
    program = qir.load(zoo / "models" / "resnet8_int8.tflite")
    x = np.float32(np.load(zoo / "data" / "cifar10_test.npz")["x"][:20])
    path = export(program, "form=qdq")
    (y,) = outputs(path, {program.inputs[0].name: x}).values()
    assert (y.argmax(1) == qir.build(program, "numpy")(x).argmax(1)).all()
    fused = Counter(node.op_type for node in onnx.load(path.with_name("optimized.onnx")).graph.node)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (9, 3, 1)


def test_zero_padding_before_a_max_pool_counts(export):
    graph = Graph()
    padded = graph.add(ops.Pad((1, 1, 0), (1, 1, 0)), graph.input("x", (4, 4, 1)))
    graph.set_outputs({"y": graph.add(ops.MaxPool((3, 3)), padded)})
    x = np.full((1, 4, 4, 1), -1, np.float32)
    expected = np.pad(x[:, 1:3, 1:3], [(0, 0), (1, 1), (1, 1), (0, 0)])
    np.testing.assert_array_equal(outputs(export(graph), {"x": x})["y"], expected)
    np.testing.assert_array_equal(qir.build(graph, "onnxruntime")(x), expected)


def test_preprocessing_is_never_applied_twice(export):
    graph = mobile_network()
    prepared = qir.compile(graph, "", scale=1 / 255, mean=[0.5, 0.4, 0.3])
    again, x = (
        qir.load(export(prepared), scale=1 / 255, mean=[0.5, 0.4, 0.3]),
        np.ones((1, 12, 12, 3)),
    )
    np.testing.assert_allclose(qir.build(again)(x), qir.build(prepared)(x), 1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_onnxruntime_backend_gives_every_value_at_any_batch_size(threads):
    graph = mobile_network()
    graph = graph.cut(node.name for node in graph.nodes)  # the input and the constants too
    inputs, runner = random_inputs(graph, 500), qir.build(graph, "onnxruntime", threads)
    results = runner.run(inputs)
    for name, expected in qir.build(graph, "numpy").run(inputs).items():
        np.testing.assert_allclose(results[name], expected, 1e-3, 1e-4)
    np.testing.assert_equal(runner.run(inputs), results)


def test_plugin_ops_need_a_lowering_or_a_decomposition(export):
    @dataclass(frozen=True, eq=False)
    class Softsign(ops.Pointwise):
        name = "softsign"

    class Lowered(Softsign):
        lowerings: ClassVar = {"onnx": lambda node, out, x: out.emit("Softsign", x)}

    class Decomposed(Softsign):
        def decompose(self, graph, node):
            size = graph.add(ops.Add(), graph.add(ops.Abs(), *node.inputs), graph.constant(1.0))
            return graph.add(ops.Div(), *node.inputs, size)

    def using(op):
        graph = Graph()
        graph.set_outputs({"y": graph.add(op, graph.input("x", (2,)))})
        return graph

    for op in (Lowered(), Decomposed()):
        y = outputs(export(using(op)), {"x": np.float32([[1, -3]])})["y"]
        assert y.tolist() == [[0.5, -0.75]]
    with pytest.raises(UnsupportedError, match="softsign"):
        export(using(Softsign()))
