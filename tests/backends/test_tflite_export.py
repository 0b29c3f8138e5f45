"""The TFLite export, judged by TFLite-Micro, by qir's own reader and by Arm's Vela."""

import subprocess
import sys

import numpy as np
import pytest

import qir
from qir import ops
from qir.cli import main
from qir.errors import UnsupportedError
from qir.testing import graph_of
from tests.support.random_graphs import random_float_graph, random_inputs
from tests.support.tflite_models import micro_outputs

IN_MICRO = (ops.Clip, ops.LeakyRelu, ops.HardSwish, ops.Sigmoid, ops.Silu, ops.Abs)


def sqnr(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-30))


def in_micro(path, inputs):
    """TFLite-Micro's outputs as reals, and how many steps qir's reading is from them."""
    loaded = qir.load(path)
    stored = [x.type.stored(x.op.admit(x, inputs[x.name])) for x in loaded.inputs]
    results, ours = micro_outputs(path, stored, len(loaded.outputs)), qir.build(loaded).run(inputs)
    reals, steps = {}, 0
    for (name, node), y in zip(loaded.outputs.items(), results, strict=True):
        assert str(node.type.dtype) == "i8"
        reals[name] = node.type.real(y.reshape(-1, *node.shape) - node.type.zero)
        steps = max(steps, np.abs((reals[name] - ours[name]) / node.type.step).max())
    return reals, steps


@pytest.mark.parametrize("seed", range(30))
def test_a_random_network_runs_in_tflite_micro_as_it_does_in_qir(seed, tmp_path):
    source = random_float_graph(seed)
    for node in source.nodes:
        if isinstance(node.op, ops.Pointwise) and not isinstance(node.op, IN_MICRO):
            source.update(node, ops.Tanh())
    x = random_inputs(source, 12, seed)
    program = qir.compile(source, calib=x, target="tflite", goal=0)
    qir.save(program, path := tmp_path / "model.tflite")
    results, _ = in_micro(path, x)
    truth, own = qir.build(source).run(x), qir.build(program).run(x)
    for name, y in truth.items():
        assert sqnr(y, results[name]) > min(sqnr(y, own[name]), 36) - 6


@pytest.mark.parametrize(("name", "data"), [("resnet8", "cifar10"), ("ad01", "ad01")])
def test_with_no_flag_the_file_beats_the_published_one(name, data, tmp_path, zoo):
    model, path = zoo / "models" / f"{name}.onnx", tmp_path / "model.tflite"
    np.save(tmp_path / "calib.npy", np.load(zoo / "data" / f"{data}_calib.npz")["x"][:64])
    assert main(["compile", str(model), "--calib", f"{tmp_path}/calib.npy", "-o", str(path)]) == 0
    x = np.load(zoo / "data" / f"{data}_test.npz")["x"][:96].astype(np.float32)
    truth, published = (
        qir.build(qir.load(each))(x) for each in (model, model.with_name(f"{name}_int8.tflite"))
    )
    assert sqnr(truth, qir.build(qir.load(path))(x)) > sqnr(truth, published) + 3
    _, steps = in_micro(path, {"input_1": x[:4]})
    assert steps < 0.01

    pytest.importorskip("ethosu.vela")
    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", tmp_path]
    assert "CPU operators = 0 " in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [("", "from an integer program"), ("int8", "cannot hold.*target=.tflite")],
)
def test_a_program_that_the_format_cannot_hold_is_refused(pipeline, message, tmp_path):
    source = graph_of("x = input() : f32[2]  y = dense(x, [[1, 2], [3, 4]])  output y")
    program = qir.compile(source, pipeline, random_inputs(source))
    with pytest.raises(UnsupportedError, match=message):
        qir.save(program, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
