"""Attention becomes one op however it is spelled, and computes what it did."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import Trait, verify
from qir_passes.quantization.attention import fuse_attention
from tests.support.random_graphs import random_inputs
from tests.transformers.networks import Network, keyword_transformer, sentences, text_encoder


def fused(graph, inputs=None):
    """The fused graph's layers, after checking its results."""
    inputs, twin = inputs or random_inputs(graph), graph.copy()
    fuse_attention(twin)
    verify(twin)
    expected = qir.build(graph, "numpy")(inputs)
    for backend in ("numpy", "onnxruntime"):
        np.testing.assert_allclose(qir.build(twin, backend)(inputs), expected, 1e-4, 1e-4)
    return [node for node in twin.nodes if node.variables]


def attentions(layers):
    return [node for node in layers if isinstance(node.op, ops.Attention)]


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("heads", [1, 3])
def test_no_head_is_split_or_moved(joint, heads):
    n = Network()
    layers = fused(n.finish(n.attention(n.graph.input("x", (5, 12)), heads, joint=joint)))
    assert sorted(node.op.name for node in layers) == ["attention", *["dense"] * 4]


def test_a_padding_mask_stays_an_operand():
    graph = text_encoder()
    inputs = sentences(graph, 4, 0)
    inputs["mask"][0] = 0
    assert [len(node.inputs) for node in attentions(fused(graph, inputs))] == [4, 4]


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_causal_mask_takes_no_table(as_bias):
    n, seen = Network(), np.tri(5)
    how = {"bias": np.where(seen, 0, -np.inf)} if as_bias else {"mask": n.graph.constant(seen)}
    (node,) = attentions(fused(n.finish(n.attention(n.graph.input("x", (5, 12)), 2, **how))))
    assert node.op.causal and len(node.inputs) == 3


def test_only_the_class_token_is_computed_after_the_last_keys_and_values():
    layers = fused(keyword_transformer())
    assert [node.shape[0] for node in attentions(layers)] == [26, 1]
    assert sum(node.has(Trait.WEIGHTED) and node.shape[0] == 26 for node in layers) == 6 + 2


@pytest.mark.parametrize("seed", range(24))
def test_any_leading_axes_masks_and_biases(seed):
    n = Network(seed)
    rng, leading = n.rng, [(), (3,), (2, 3), (2, 1, 3)][seed % 4]
    shapes = {"q": (4, 6), "k": (6, 5), "v": (5, 2)}
    q, k, v = (n.graph.input(name, (*leading, *shape)) for name, shape in shapes.items())
    scores = n.add(ops.Div(), n.add(ops.MatMul(), q, k), n.graph.constant(2.5))

    def broadcasting():
        return [length if rng.random() < 0.6 else 1 for length in scores.shape][rng.integers(2) :]

    scores = n.add(ops.Add(), scores, n.random(*broadcasting()))
    masks = [[], [n.graph.input("mask", broadcasting())], [n.random(*broadcasting())]][seed % 3]
    softmax = (ops.MaskedSoftmax if masks else ops.Softmax)(len(leading) + 1)
    assert attentions(fused(n.finish(n.add(ops.MatMul(), n.add(softmax, scores, *masks), v))))


def test_scores_that_something_else_reads_are_kept():
    n = Network()
    x = n.graph.input("x", (4, 4))
    shares = n.add(ops.Softmax(1), n.add(ops.MatMul(), x, x))
    assert not attentions(fused(n.finish(n.add(ops.Add(), shares, n.add(ops.MatMul(), shares, x)))))
