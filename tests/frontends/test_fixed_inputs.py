"""Inputs that the user fixes at one value."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import qir
from qir.cli import main
from qir.errors import ModelError, UnsupportedError
from tests.support.onnx_models import Model, layer_ops, onnxruntime_outputs


@pytest.fixture
def path(tmp_path):
    """A model with a branch for each sampling rate, and a gain for each element."""
    m = Model()
    x, rate, gain = m.input("n", 3), m.input(name="sr", dtype=np.int64), m.input(3, name="gain")
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op, [x], [side])], side, [], [onnx.ValueInfoProto(name=side)]
        )
        for side, op in (("then", "Tanh"), ("else", "Relu"))
    }
    return m.save(tmp_path, m.Mul(m.If(m.Equal(rate, 16000), **branches), gain))


@pytest.mark.parametrize(("rate", "op"), [(16000, "tanh"), (8000, "relu")])
def test_a_fixed_input_steers_a_branch(path, rate, op):
    gain, x = np.float32([1, 2, 3]), Model().random(2, 3)
    graph = qir.load(path, constants={"sr": rate, "gain": gain})
    assert ([node.name for node in graph.inputs], layer_ops(graph)) == (["x"], [op, "mul"])
    expected = onnxruntime_outputs(path, {"x": x, "sr": np.array(rate), "gain": gain})[0]
    np.testing.assert_allclose(qir.build(graph)(x), expected, 1e-6)


def test_a_branch_on_an_input_names_the_option(path):
    with pytest.raises(UnsupportedError, match="constants="):
        qir.load(path)


def test_from_the_command_line_and_from_a_pipeline_file(path, tmp_path, capsys):
    data, saved, recipe = (str(tmp_path / name) for name in ("x.npy", "q.qir", "p.toml"))
    np.save(data, Model().random(12, 3))
    (tmp_path / "p.toml").write_text('passes = "int8"\nconstants = "sr=16000,gain=2"')
    for options in (["--constants", " sr = 16000, gain=1:2:3"], ["-p", recipe]):
        assert not main(["compile", str(path), "--calib", data, "-o", saved, *options])
        capsys.readouterr()
        assert not main(["eval", saved, data, "--against", str(path), "--json", "-b", "numpy"])
        assert json.loads(capsys.readouterr().out)["sqnr"] > 30


def test_an_input_of_a_graph_that_is_read_already(path):
    graph, x = qir.load(path, constants={"sr": 8000}), Model().random(12, 3)
    program = qir.compile(graph, calib=x, constants={"sr": 8000, "gain": 2})
    np.testing.assert_allclose(qir.build(program)(x), 2 * x.clip(0), atol=0.05)


def test_an_input_of_a_module():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Bilinear(3, 2, 1), torch.randn(4, 3)
    module.forward = lambda x, scale: x * scale.cumprod(1)[:, 1:]
    graph = qir.load(module, (x[:1], torch.ones(1, 2)), constants={"scale": [2, 3]})
    np.testing.assert_allclose(qir.build(graph)(x), 6 * x, 1e-6)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"SR": 1}, "did you mean 'sr'"),
        ({"sr": 0.5}, "cannot hold"),
        ({"sr": "fast"}, "finite numbers"),
        ("16000", "finite numbers"),
        ({"sr": 1, "gain": [1, 2]}, "3 elements, not 2"),
        ({"sr": 1, "gain": 1, "x": 1}, "every input"),
    ],
)
def test_constants_that_do_not_fit(path, constants, message):
    with pytest.raises(ModelError, match=message):
        qir.load(path, constants=constants)
