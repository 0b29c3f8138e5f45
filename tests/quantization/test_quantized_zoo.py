"""The default preset on trained models."""

import numpy as np
import pytest

import qir
from tests.quantization.networks import decibels


# Each floor is the SQNR of the best of ONNX Runtime's and NNCF's settings.
@pytest.mark.parametrize(
    ("model", "data", "floor"),
    [("resnet8", "cifar10", 24.6), ("kws", "kws", 29.4), ("ad01", "ad01", 42.0)],
)
def test_int8_beats_the_peers(zoo, model, data, floor):
    graph = qir.load(zoo / "models" / f"{model}.onnx")
    calib, test = (
        np.float32(np.load(zoo / "data" / f"{data}_{split}.npz")["x"][:400])
        for split in ("calib", "test")
    )
    expected = qir.build(graph, "onnxruntime")(test)
    actual = qir.build(qir.compile(graph, calib=calib))(test)
    assert decibels(expected, actual) > floor + 2
    assert model == "ad01" or np.mean(expected.argmax(1) == actual.argmax(1)) >= 0.98
