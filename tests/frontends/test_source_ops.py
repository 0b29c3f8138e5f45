"""A plugin translates an op of ONNX or PyTorch."""

import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper

import qir
from qir import ops
from qir.errors import UnsupportedError
from tests.support.onnx_models import Model, layer_ops

PLUGINS = [sys.modules[__name__]]


@dataclass(frozen=True)
class Gate(qir.SourceOp):
    """The first `keep` channels, times a constant; and their sum."""

    name = "own::Gate"

    def translate(self, graph, x, gain, keep=1):
        first = graph.add(ops.Slice((0, 0, 0), (keep, *x.shape[1:]), (1, 1, 1)), x)
        return graph.add(ops.Mul(), first, graph.constant(gain)), graph.add(ops.Sum((0,)), x)


@dataclass(frozen=True)
class Softshrink(qir.SourceOp):
    """`x - clip(x, -limit, limit)`."""

    name = "aten::softshrink"

    def translate(self, graph, x, limit=0.5):
        return graph.add(ops.Sub(), x, graph.add(ops.Clip(-limit, limit), x))


@qir.hookimpl
def qir_source_ops():
    return [Gate, Softshrink]


@pytest.mark.parametrize(("batch", "has_body"), [("n", False), (2, False), (1, True)])
def test_an_onnx_op_sees_the_sources_layout(tmp_path, batch, has_body):
    m = Model()
    y = m.Conv(m.input(batch, 3, 2, 4), np.eye(3).reshape(3, 3, 1, 1))
    model = m.proto(*m.Gate(y, [1.0, 2, 3, 4], keep=2, domain="own", outputs=2, name="gate"))
    if has_body:
        body = [helper.make_node("Neg", ["a"], [name]) for name in "cd"]
        function = helper.make_function("own", "Gate", "ab", "cd", body, model.opset_import[:1])
        model.functions.append(function)
    onnx.save(model, tmp_path / "model.onnx")
    x = m.random(3, 3, 2, 4)
    gated, total = qir.build(qir.load(tmp_path / "model.onnx", plugins=PLUGINS))(x)
    np.testing.assert_allclose(gated, x[:, :2] * [1, 2, 3, 4], 1e-5)
    np.testing.assert_allclose(total, x.sum(1, keepdims=True), 1e-5)


def test_an_aten_op():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Softshrink(0.2))
    x = torch.randn(5, 3)
    with pytest.raises(UnsupportedError, match="softshrink"):
        qir.load(module, x[:1])
    graph = qir.load(module, x[:1], plugins=PLUGINS)
    np.testing.assert_allclose(qir.build(graph)(x), module(x).detach(), atol=1e-6)
    assert (layer_ops(graph), graph["output"].origin) == (["dense", "clip", "sub"], "1")
