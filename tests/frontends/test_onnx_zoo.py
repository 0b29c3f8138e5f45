"""The zoo's models, against onnxruntime and qonnx."""

import numpy as np
import pytest

import qir
from qir.ir import Stage
from qir.ops import Linear
from tests.support.onnx_models import checked_import, inner_transposes, letters
from tests.support.qonnx_executor import qonnx_outputs

FLOAT = ["ad01", "ad01_keras", "kws", "resnet8", "resnet20", "resnet20_bn", "vww"]
QONNX = {
    "cnv_w1a1": "bipolar",
    "cnv_w2a2": "i2",
    "tfc_1w1a": "bipolar",
    "tfc_1w2a": "bipolar",
    "tfc_2w2a": "i2",
    "kwsmlp_w3a3": "i3",
    "unsw_nb15": "i2",
    "qkeras_jettagging": "i6",
}


def samples(path):
    return np.random.default_rng(0).random((2, *qir.load(path).inputs[0].shape), np.float32)


def weight_types(graph):
    return [str(x.inputs[1].type.dtype) for x in graph.nodes if isinstance(x.op, Linear)]


@pytest.mark.parametrize("name", FLOAT)
def test_float_models_match_onnxruntime(zoo, name):
    path = zoo / "models" / f"{name}.onnx"
    graph = checked_import(path, samples(path))
    assert graph.stage is Stage.FLOAT
    assert not inner_transposes(graph)


@pytest.mark.parametrize("name", QONNX)
def test_qonnx_models_match_their_executor(zoo, name):
    path = zoo / "models" / f"{name}.onnx"
    x = np.sign(samples(path) - 0.5) if name == "unsw_nb15" else samples(path)
    graph = qir.load(path)
    np.testing.assert_allclose(qir.build(graph)(x), qonnx_outputs(path, x), atol=1e-4)
    assert set(weight_types(graph)) == {QONNX[name]}
    assert not inner_transposes(graph)


def test_a_few_bit_model_in_standard_ops_is_recognised(zoo):
    path = zoo / "models" / "hwgq_cifar.onnx"
    graph = checked_import(path, samples(path))
    assert letters(graph) == "CBQCPBQCBQCBQCPBQCBQFBQF"
    assert weight_types(graph) == ["f32", *["bipolar"] * 6, "f32"]
