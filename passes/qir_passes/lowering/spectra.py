"""The integer form of the short-time Fourier transform."""

import math
from dataclasses import replace

import numpy as np

from qir import lowers, ops
from qir.integer_forms import Lowering, Operand, fixed_point
from qir.ir import Node

# A window's own rounding leaks every tone into every bin: with 24 bits, no more than float32's.
_WINDOW_BITS = 24
_BAND_BITS = 12  # of each band's greatest weight; the rest go to the range of the powers
_SUM_BITS = 59  # so that an epsilon can still be added exactly


@lowers(ops.Stft, to="integer")
def _stft(node: Node[ops.Stft], out: Lowering, signal: Operand) -> Node:
    op, term = node.op, signal.proportional
    if not (term and term[1].ndim == 0 and term[0].bounds.signed_bits <= 32):
        x = out.fixed(signal, 32)
        term = x, x.type.step
    x, factor = term
    grid = fixed_point(float(np.abs(op.window * factor).max()), _WINDOW_BITS)
    rule = ops.IntStft(window=grid.stored(op.window * factor), hop=op.hop, power=op.power)
    while rule.amplitude(x.bounds) >> rule.VALUE_BITS - 1:
        rule = replace(rule, shift=rule.shift + 1)
    step = (grid.step * 2.0**rule.shift) ** (1 + op.power)
    if op.bands.size:
        units = op.bands.max(1, keepdims=True, initial=2.0**-100) / 2**_BAND_BITS
        bands = np.rint(op.bands / units)
        excess = math.frexp(rule.amplitude(x.bounds) ** 2 * max(bands.sum(1).max(), 1))[1]
        excess -= _SUM_BITS
        rule = replace(rule, bands=bands, power_shift=max(excess, 0))
        step = step * units[:, 0] * 2.0**rule.power_shift
    return out.graph.add_exact(rule, x, name=node.name, step=step)
