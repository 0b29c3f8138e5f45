"""`qir.trainable`, and the way back."""

import numpy as np
import pytest

import qir
from qir.errors import UnsupportedError
from qir.testing import graph_of
from tests.product.conftest import ROOT
from tests.support.random_graphs import random_float_graph, random_inputs, random_quantized_graph

torch = pytest.importorskip("torch")


def disturbed(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return module


def assert_alike(module, graph, inputs):
    """But for the few values that float32 puts on the other side of a tie."""
    with torch.no_grad():
        results = module(*map(torch.from_numpy, inputs.values()))
    results = results if isinstance(results, tuple) else (results,)
    for got, wanted in zip(results, qir.build(graph).run(inputs).values(), strict=True):
        assert np.isclose(got.numpy(), wanted, 1e-3, 1e-4, equal_nan=True).mean() > 0.9


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make", [random_float_graph, random_quantized_graph])
def test_the_module_computes_its_graph_before_and_after_it_changes(make, seed):
    graph = make(seed)
    inputs, text = random_inputs(graph, 8), qir.to_text(graph)
    module = qir.trainable(graph)
    assert_alike(module, graph, inputs)
    assert_alike(module, qir.load(disturbed(module)), inputs)
    assert qir.to_text(graph) == text


@pytest.mark.parametrize(("bits", "types"), [(2, {"i2", "u2"}), (1, {"bipolar", "u1"})])
def test_the_example_trains_few_bits_and_its_c_scores_what_the_module_did(bits, types, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "binary_net")
    from few_bits import main

    scores, program = main(bits, samples=1500, epochs=3)
    assert scores["trained"] > max(scores["rounded"], 35)
    assert abs(scores["in C"] - scores["trained"]) <= 0.6
    assert types <= {str(node.type.dtype) for node in program.nodes}


def test_an_integer_program_is_refused():
    with pytest.raises(UnsupportedError, match="float model"):
        qir.trainable(graph_of("x = input() : i8[2]  output x"))
