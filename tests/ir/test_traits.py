"""What each built-in op declares of itself must be true of what it computes."""

import numpy as np
import pytest

from qir import Trait
from qir.ir import constant_values, kernel_of
from tests.support.random_graphs import random_float_graph


def as_function(node):
    """`node` as a function of one sample, which every variable operand takes."""
    kernel = kernel_of(node, np.float64)
    return lambda x: kernel(
        *((constant_values(c) if c.is_constant else x)[None] for c in node.inputs)
    )[0]


@pytest.mark.parametrize("seed", range(60))
def test_traits_agree_with_the_meaning(seed):
    random = np.random.default_rng(seed)
    for node in random_float_graph(seed).nodes:
        if len({x.shape for x in node.variables}) != 1:
            continue
        f, x = as_function(node), random.uniform(0.1, 2, node.variables[0].shape)
        place = tuple(random.integers(x.shape))
        nudged = x.copy()
        nudged[place] += 3
        changed = np.argwhere(~np.isclose(f(nudged), f(x), equal_nan=True))
        if node.has(Trait.ELEMENTWISE) and node.shape == x.shape:
            assert all(tuple(index) == place for index in changed), node
        if node.op.keeps_channels(node) and node.shape:
            assert all(index[-1] == place[-1] for index in changed), node
        if node.has(Trait.AFFINE):
            scale, shift = node.op.affine(node)
            np.testing.assert_allclose(f(x), x * scale + shift, 1e-6, 1e-9)
        if node.has(Trait.MONOTONE):
            rises = np.diff([f(x * 0 + level) for level in np.linspace(-4, 4, 17)], axis=0)
            assert ((rises >= 0).all(0) | (rises <= 0).all(0)).all(), node
        if node.has(Trait.LAYOUT):
            assert sorted(f(x).ravel()) == sorted(x.ravel()), node
