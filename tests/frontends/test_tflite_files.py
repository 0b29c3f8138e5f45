"""Whole TFLite files: real ones, unusual ones and damaged ones."""

from pathlib import Path

import numpy as np
import pytest

import qir
from qir.errors import ModelError, UnsupportedError
from qir.ir import Stage
from qir_frontends.tflite.walker import OPERATORS
from tests.support.tflite_models import TfliteModel, micro_outputs

ZOO_MODELS = {
    "resnet8": ("cifar10", 1),
    "kws": ("kws", 1),
    "vww": ("vww", 1 / 255),
    "ad01": ("ad01", 1),
}


def samples(zoo, name, count):
    data, scale = ZOO_MODELS[name]
    return np.float32(np.load(zoo / "data" / f"{data}_test.npz")["x"][:count] * scale)


def small_network(dtype):
    m = TfliteModel(dtype)
    x = m.input((1, 4, 4, 2))
    options = {"strideH": 1, "strideW": 1, "fusedActivationFunction": 1}
    y = m.op("CONV_2D", [x, *m.parameters(x, (2, 3, 3, 2))], (1, 4, 4, 2), "Conv2D", **options)
    y = m.op("ADD", [x, y], (1, 4, 4, 2), "Add")
    options = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    y = m.move("AVERAGE_POOL_2D", [y], (1, 2, 2, 2), "Pool2D", **options)
    y = m.op("MEAN", [y, m.ints([1, 2])], (1, 2), "Reducer")
    y = m.op("FULLY_CONNECTED", [y, *m.parameters(y, (3, 2))], (1, 3), "FullyConnected")
    m.op("SOFTMAX", [y], (1, 3), "Softmax", (1 / 256, -128), beta=1.0)
    return m


@pytest.mark.parametrize("name", ZOO_MODELS)
def test_int8_models_give_the_integers_of_tflite_micro(name, zoo, tmp_path):
    path = zoo / "models" / f"{name}_int8.tflite"
    program = qir.compile(qir.load(path))
    assert program.stage is Stage.INTEGER
    (source,), (result,) = program.inputs, program.outputs.values()
    trace = qir.build(program, "numpy").trace({source.name: samples(zoo, name, 12)})

    (expected,) = micro_outputs(path, [trace[source.name]])
    np.testing.assert_array_equal(trace[result.name], expected[:, 0])


@pytest.mark.parametrize("name", ["resnet8", "vww", "ad01"])
def test_float_models_match_tflite_micro(name, zoo):
    path, x = zoo / "models" / f"{name}_float.tflite", samples(zoo, name, 3)
    graph = qir.load(path)
    assert graph.stage is Stage.FLOAT
    np.testing.assert_allclose(qir.build(graph)(x), micro_outputs(path, [x])[0][:, 0], 1e-3, 1e-3)


def test_a_model_with_only_its_weights_quantized_is_a_float_model(zoo):
    graph = qir.load(zoo / "models" / "kws_float.tflite")
    assert graph.stage is Stage.FLOAT
    labels = np.load(zoo / "data" / "kws_test.npz")["y"]
    classes = qir.build(graph, "onnxruntime")(samples(zoo, "kws", 800)).argmax(1)
    assert (classes == labels).mean() == pytest.approx(0.9013, abs=0.01)  # TensorFlow's top-1


def test_strided_slice_with_an_ellipsis_and_a_new_axis(tmp_path):
    m, x = TfliteModel("float32"), np.arange(24.0).reshape(1, 2, 3, 4)
    inputs = [m.input(x.shape), *map(m.ints, ([0, 0, 1], [0, 0, 4], [1, 1, 2]))]
    m.op("STRIDED_SLICE", inputs, (1, 2, 3, 1, 2), "StridedSlice", ellipsisMask=1, newAxisMask=2)
    run = qir.build(qir.load(m.save(tmp_path / "m.tflite")))
    np.testing.assert_array_equal(run(x), x[..., None, 1:4:2])


def test_space_to_batch_pads_with_real_zeros(tmp_path):
    m = TfliteModel("int8")
    x, blocks = m.input((1, 5, 2)), m.ints([4])
    y = m.move("SPACE_TO_BATCH_ND", [x, blocks, m.ints([[2, 1]])], (4, 2, 2))
    m.move("BATCH_TO_SPACE_ND", [y, blocks, m.ints([[1, 0]])], (1, 7, 2))
    reals = np.arange(1, 11, dtype=np.float32).reshape(1, 5, 2) * m.grid_of(x)[0]
    run = qir.build(qir.load(m.save(tmp_path / "m.tflite")))
    np.testing.assert_array_equal(run(reals), np.pad(reals, [(0, 0), (1, 1), (0, 0)]))


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "tflite.md").read_text()
    assert [kind for kind in OPERATORS if f"`{kind.split()[-1]}`" not in page] == []


def test_a_tensor_keeps_its_name_after_its_fused_activation(tmp_path):
    graph = qir.load(small_network("float32").save(tmp_path / "m.tflite"))
    assert graph["t3"].op.name == "relu"


def test_unsupported_operators_are_all_named_and_can_be_cut_off(tmp_path):
    m = TfliteModel("float32")
    y = m.op("RELU", [m.input((1, 4))], (1, 4))
    m.op("WHERE", [m.op("TANH", [m.op("UNIQUE", [y], (1, 4))], (1, 4))], (1,))
    path = m.save(tmp_path / "m.tflite")
    with pytest.raises(UnsupportedError, match=r"(?s)m\.tflite.*UNIQUE.*'t2'.*WHERE.*'t4'"):
        qir.load(path)
    assert qir.build(qir.load(path, outputs="t1"))([[-1, 2, -3, 4]]).tolist() == [[0, 2, 0, 4]]
    with pytest.raises(ModelError, match="did you mean 't1'"):
        qir.load(path, outputs="t1x")


@pytest.mark.parametrize("content", [b"", b"TFL3", b"not a model at all", b"\xff\xff\xff\x7fTFL3"])
def test_other_files_are_refused(content, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(ModelError, match=r"m\.tflite"):
        qir.load(path)


@pytest.mark.parametrize("constant", [False, True])
def test_a_huge_tensor_is_refused(constant, tmp_path):
    m = small_network("int8")
    m.graph.tensors[int(constant)].shape = [1, 10**4, 10**4, 10**4]
    with pytest.raises(ModelError, match=f"t{int(constant)}"):
        qir.load(m.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_damage_never_gives_a_traceback(dtype, tmp_path):
    path = small_network(dtype).save(tmp_path / "m.tflite")
    whole, rng, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for trial in range(200):
        damaged = whole[: rng.integers(8, whole.size) if trial % 10 == 0 else None].copy()
        damaged[rng.integers(damaged.size, size=2)] = rng.choice([0, 1, 2, 9, 127, 128, 255], 2)
        damaged.tofile(path)
        try:
            qir.load(path)
        except qir.QirError:
            refused += 1
    assert 0 < refused < 200
