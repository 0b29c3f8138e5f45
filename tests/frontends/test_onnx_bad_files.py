"""Damaged, absurd and unsupported models each get an error that says what is wrong."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper

import qir
from qir.errors import ModelError, QirError, UnsupportedError
from tests.support.onnx_models import QONNX, Model, checked_import


def small_model():
    m = Model()
    y = m.Conv(m.input("n", 2, 4, 4), m.random(2, 2, 1, 1), m.random(2), pads=[0, 1, 0, 1])
    y = m.MaxPool(m.Resize(y, "", [1.0, 1, 2, 1]), kernel_shape=[2, 2], strides=[2, 2])
    y = m.DequantizeLinear(m.QuantizeLinear(m.Pad(y, [0, 0, 0, 1] * 2), 0.5), 0.5)
    y = m.Slice(m.Reshape(m.Mul(y, m.Sigmoid(y)), [0, -1]), [0], [3], [1])
    return m, m.Gemm(m.Clip(m.Round(y), 0.0, 3.0), m.random(2, 3), transB=1)


def test_truncated_and_damaged_files_raise_only_qir_errors(tmp_path):
    m, y = small_model()
    path, rng = m.save(tmp_path, y), np.random.default_rng(0)
    data = path.read_bytes()
    for length in range(0, len(data), 37):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match=r"model\.onnx"):
            qir.load(path)
    for _ in range(600):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data))] = rng.integers(256)
        path.write_bytes(damaged.tobytes())
        with contextlib.suppress(QirError):
            qir.load(path)


def test_every_unsupported_op_and_attribute_is_named_at_once(tmp_path):
    m = Model()
    y = m.Scan(m.input("n", 2, 3, 3, 3), name="encoder/lstm")
    y = m.Relu(m.GridSample(y, name="attention"), name="odd", consumed=1)
    y = m.MaxPool(m.Pad(y, [0] * 10, mode="mirror", name="pad"), kernel_shape=[2] * 3, name="pool")
    y = m.Quant(y, 1.0, 0.0, 2.0, rounding_mode="DICE", domain=QONNX, name="dice")
    with pytest.raises(UnsupportedError) as caught:
        qir.load(m.save(tmp_path, y))
    for part in (
        "Scan",
        "encoder/lstm",
        "GridSample",
        "'consumed'",
        "mode='mirror'",
        "3-D",
        "DICE",
    ):
        assert part in str(caught.value)


@pytest.fixture
def external(tmp_path):
    m = Model()
    y = m.Conv(m.input("n", 2, 4, 4), m.random(3, 2, 3, 3), m.random(3))
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "net.onnx"
    onnx.save(m.proto(y), path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def test_external_data_is_found_beside_the_model(external, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checked_import("model/net.onnx", Model().random(2, 2, 4, 4))
    data = external.with_suffix(".data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"net\.data.* is truncated"):
        qir.load(external)
    data.unlink()
    with pytest.raises(ModelError, match=r"net\.data.* is missing"):
        qir.load(external)


@pytest.mark.parametrize("location", ["../net.data", "{folder}/net.data", "link"])
def test_external_data_cannot_leave_the_models_folder(external, tmp_path, location):
    external.with_suffix(".data").rename(tmp_path / "net.data")
    (external.parent / "link").symlink_to(tmp_path / "net.data")
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data[:1]:
            entry.value = location.format(folder=tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        qir.load(external)


def declared_weights(m, x):
    m.initializers.append(onnx.TensorProto(name="w", dims=[10**6, 10**6], data_type=1))
    return m.MatMul(x, "w")


@pytest.mark.parametrize(
    "spell",
    [
        declared_weights,
        lambda m, x: m.Add(x, m.input(10**6, 10**6, name="other")),
        lambda m, x: m.Add(x, m.ConstantOfShape([10**6, 10**6])),
        lambda m, x: m.Add(x, m.Range(0, 10**12, 1)),
        lambda m, x: m.Expand(x, [1, 10**6, 10**6, 4]),
        lambda m, x: m.Tile(x, [1, 1, 10**12]),
        lambda m, x: m.Pad(x, [0, 0, 10**12] * 2, mode="edge"),
        lambda m, x: m.Resize(x, "", [1.0, 1, 1e12], mode="linear"),
        lambda m, x: m.MaxPool(x, kernel_shape=[2], pads=[10**12, 0]),
        lambda m, x: m.ConvTranspose(x, m.random(1, 1, 1), strides=[10**12]),
    ],
)
def test_absurd_sizes_are_refused(tmp_path, spell):
    m = Model()
    with pytest.raises(ModelError, match="limit"):
        qir.load(m.save(tmp_path, spell(m, m.input("n", 1, 4))))


def test_cycles_and_undefined_values(tmp_path):
    for operand, message in [("v0", "depends on itself"), ("ghost", "nothing defines")]:
        m = Model()
        with pytest.raises(ModelError, match=message):
            qir.load(m.save(tmp_path, m.Add(m.input("n", 2), operand)))


def test_a_function_that_calls_itself_is_refused(tmp_path):
    m = Model()
    model = m.proto(m.Again(m.input("n", 2), domain="own"))
    body = [helper.make_node("Again", ["a"], ["b"], domain="own")]
    model.functions.append(helper.make_function("own", "Again", ["a"], ["b"], body, []))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="functions nest"):
        qir.load(tmp_path / "model.onnx")
