"""Seeded random graphs, and inputs for them: what the property tests of every backend run on.

Inputs are reals, by input name, as `Runner.run` takes them.
"""

import numpy as np

from qir.ir import Bounds
from qir.ir.evaluate import constant_values
from qir.ops import Conv, Linear
from tests.support.random_float import FloatGrower
from tests.support.random_integer import IntegerGrower


def random_integer_graph(seed, layers=None, only=None):
    """A verified integer program. `only` limits it to some of `IntegerGrower.LAYERS`."""
    return IntegerGrower(seed).grow(layers, only)


def random_float_graph(seed, layers=None, only=None):
    """A small float CNN whose values stay near 1. `only` names some of `FloatGrower.LAYERS`."""
    return FloatGrower(seed).grow(layers, only)


def random_quantized_graph(seed, layers=None, only=None):
    """As `random_float_graph`, with integer weights and a quantizer after most layers."""
    return FloatGrower(seed, quantized=True).grow(layers, only)


def random_inputs(graph, count=4, seed=0):
    """Standard normal floats; integers drawn evenly from all that their type holds."""
    rng = np.random.default_rng(seed)
    return {
        x.name: np.float32(rng.standard_normal((count, *x.shape)))
        if x.is_float
        else x.type.real(rng.integers(x.bounds.lo, x.bounds.hi + 1, (count, *x.shape)))
        for x in graph.inputs
    }


def worst_case_inputs(graph, seed=0):
    """Extremes only: all low, all high, mixed, and with the signs of the first layers' filters."""
    rng = np.random.default_rng(seed)
    inputs = {}
    for x in graph.inputs:
        high = rng.random((8, *x.shape)) < 0.5
        high[0], high[1] = False, True
        layers = [reader for reader in graph.readers(x) if isinstance(reader.op, Linear)]
        if layers:
            for sample in (2, 4):
                high[sample] = _filter_signs(layers[rng.integers(len(layers))], rng)
                high[sample + 1] = ~high[sample]
        ends = Bounds(*(x.op.range or (-4.0, 4.0))) if x.is_float else x.bounds
        inputs[x.name] = x.type.real(np.where(high, ends.hi, ends.lo))
    return inputs


def _filter_signs(layer, rng):
    """Where one filter of each group is positive, tiled over the layer's input."""
    weights = constant_values(layer.inputs[1])
    groups = weights.reshape(layer.op.group_count, -1, *weights.shape[1:])
    positive = np.concatenate(list(groups[:, rng.integers(groups.shape[1])] > 0), -1)
    if isinstance(layer.op, Conv):
        for axis in (0, 1):
            taps = np.arange(layer.inputs[0].shape[axis]) + layer.op.pads[axis]
            positive = positive.take(taps // layer.op.dilations[axis], axis, mode="wrap")
    return positive
