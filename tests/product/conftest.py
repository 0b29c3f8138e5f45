import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qir
from examples.binary_net.data import digits
from qir.cli import main

ROOT = Path(__file__).resolve().parents[2]


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the `qir` command in this process."""

    def call(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return call


def _float_cnn(head):
    """Two random convolutions as PyTorch would export them, then `head` if there is one."""
    rng = np.random.default_rng(0)
    arrays = {
        "w1": rng.normal(0, 0.3, (8, 1, 5, 5)),
        "b1": rng.normal(0, 0.1, 8),
        "w2": rng.normal(0, 0.15, (16, 8, 3, 3)),
        "b2": rng.normal(0, 0.1, 16),
        "w3": head,
    }
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "w1", "b1"], ["c1"], "conv1", strides=[2, 2], pads=[2] * 4),
        node("Relu", ["c1"], ["r1"], "relu1"),
        node("Conv", ["r1", "w2", "b2"], ["c2"], "conv2"),
        node("Relu", ["c2"], ["r2"], "relu2"),
        node("MaxPool", ["r2"], ["p"], "pool", kernel_shape=[3, 3], strides=[3, 3]),
        node("Flatten", ["p"], ["features"], "flatten"),
        node("MatMul", ["features", "w3"], ["logits"], "classifier"),
    ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", 1, 28, 28])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 10])],
        [numpy_helper.from_array(a.astype(np.float32), name) for name, a in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.fixture(scope="session")
def _project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    x, y = digits(900)
    np.savez(folder / "samples.npz", x=x[:64], y=y[:64])
    np.savez(folder / "test.npz", x=x[700:], y=y[700:])
    model = folder / "model.onnx"
    onnx.save(_float_cnn(np.zeros((256, 10))), model)
    features = qir.build(qir.load(model, outputs=["features"]))(x[:700] / 255)
    gram = features.T @ features + np.eye(256)
    onnx.save(_float_cnn(np.linalg.solve(gram, features.T @ np.eye(10)[y[:700]])), model)
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.fixture
def project(_project, tmp_path, monkeypatch):
    """A working folder with `examples/`, a float `model.onnx`, `samples.npz` and `test.npz`."""
    shutil.copytree(_project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
