"""The torch backend computes what the reference does, and its gradients are the expected ones."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import ToolError, UnsupportedError
from qir.ir import BIPOLAR, DType, Graph
from tests.support.random_graphs import (
    random_float_graph,
    random_inputs,
    random_integer_graph,
    random_quantized_graph,
)

torch = pytest.importorskip("torch")


def one_layer(op, size, **declared):
    graph = Graph()
    graph.set_outputs({"y": graph.add(op, graph.input("x", (size,)), **declared)})
    return graph


def gradient(graph, x, weights=1.0, **options):
    tensors = qir.build(graph, "torch").forward({"x": np.float32([x])}, ["x", "y"], **options)
    loss = (tensors["y"].cpu() * torch.tensor(weights)).sum()
    return torch.autograd.grad(loss, tensors["x"])[0][0].tolist()


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("make", [random_float_graph, random_quantized_graph])
def test_equals_the_reference(make, seed):
    graph = make(seed)
    inputs = random_inputs(graph)
    results = qir.build(graph, "torch").run(inputs)
    for name, expected in qir.build(graph, "numpy").run(inputs).items():
        # Float noise can move a value across a quantizer's boundary.
        share = 1 if make is random_float_graph else 0.95
        assert np.isclose(results[name], expected, 1e-3, 1e-3).mean() >= share


@pytest.mark.parametrize("seed", range(80))
def test_integer_programs_are_faithful_and_differentiable(seed):
    graph = random_integer_graph(seed)
    inputs, runner = random_inputs(graph), qir.build(graph, "torch(double=true)")
    y = runner.forward(inputs, ["y", *inputs])
    gradients = torch.autograd.grad(y["y"].sum(), [y[name] for name in inputs], allow_unused=True)
    assert all(g.isfinite().all() for g in gradients if g is not None)
    if not any(getattr(node.op, "product_shift", 0) for node in graph.nodes):
        expected = qir.build(graph, "numpy").run(inputs)["y"]
        np.testing.assert_allclose(runner.run(inputs)["y"], expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_gradients_of_float_graphs_match_finite_differences(seed):
    graph = random_float_graph(seed)
    runner = qir.build(graph, "torch(double=true)")
    inputs = {k: torch.tensor(x).double() for k, x in random_inputs(graph, 1).items()}

    def function(x):
        return runner.forward({**inputs, "x": x})["y"]

    assert torch.autograd.gradcheck(function, inputs["x"].requires_grad_(), fast_mode=True)


def test_quantizers_pass_gradients_where_they_do_not_saturate():
    uniform = one_layer(ops.Quantize(), 4, dtype=DType.parse("u2"), step=0.5)
    assert gradient(uniform, [-1, 0.2, 1.4, 2]) == [0, 1, 1, 0]
    stairs = one_layer(ops.Threshold([0.25, 0.75, 1.25]), 4, dtype=DType.parse("u2"), step=0.5)
    assert gradient(stairs, [-1, 0.2, 1.4, 2]) == [0, 1, 1, 0]
    falling = one_layer(ops.Threshold([0.0], sign=-1), 3, dtype=BIPOLAR)
    assert np.sign(gradient(falling, [-0.1, 0.1, 9])).tolist() == [-1, -1, 0]


def test_guided_backpropagation_drops_negative_gradients():
    graph, x, weights = one_layer(ops.Relu(), 3), [1, 1, -1], [2.0, -3.0, 4.0]
    assert gradient(graph, x, weights) == [2, -3, 0]
    assert gradient(graph, x, weights, guided=True) == [2, 0, 0]


def test_training_an_integer_constant_leaves_the_graph_alone():
    graph = Graph()
    weights = graph.constant([[0, 0]], "w", DType.parse("i4"), step=0.5)
    graph.set_outputs({"y": graph.add(ops.Dense(), graph.input("x", (2,)), weights)})
    runner, x = qir.build(graph, "torch"), np.eye(2, dtype=np.float32)
    optimizer = torch.optim.SGD([runner.parameters["w"].requires_grad_()], 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        y = runner.forward({"x": x})["y"].cpu()
        (y[:, 0] - torch.tensor([1.5, -2.0])).square().sum().backward()
        optimizer.step()
    assert runner(x).ravel().tolist() == [1.5, -2.0]
    assert not weights.op.stored.any()


def test_plugin_ops_need_a_lowering_or_a_decomposition():
    @dataclass(frozen=True, eq=False)
    class Cube(ops.Pointwise):
        name = "cube"

    class LoweredCube(Cube):
        lowerings: ClassVar = {"torch": lambda node, out, x: x**3}

    assert gradient(one_layer(LoweredCube(), 1), [2]) == [12]
    with pytest.raises(UnsupportedError, match="cube"):
        qir.build(one_layer(Cube(), 1), "torch")


def test_missing_torch_says_what_to_install(monkeypatch):
    monkeypatch.setattr("qir_backends.torch.find_spec", lambda name: None)
    with pytest.raises(ToolError, match=r"qir\[torch\]"):
        qir.build(one_layer(ops.Relu(), 1), "torch")


def test_unknown_device_is_an_error():
    with pytest.raises(ToolError, match="abacus"):
        qir.build(one_layer(ops.Relu(), 1), "torch(device=abacus)")
