"""TFLite-Micro's integer LSTM cell, with the 16-bit sigmoid and tanh that it has."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.integer_forms import I16, Grid
from qir.ir import I32, DType
from qir_frontends.builder import Builder, Tensor, Value, elementwise, layers
from qir_frontends.builder.recurrent import Cell, Gate
from qir_frontends.tflite.fixed_point import exactly, requantized, requantized_sums, step_of

# TFLite interpolates both functions between 256 values near `65536 * sigmoid(i / 24)`. They were
# fitted, not rounded: each is the floor of that, plus its digit here.
_EXCESS = (
    "0110101011111111111111111111221112121111111211111111111111111111"
    "1011101011111111111110111100011001111101000110111011101100010011"
    "0101001100011010111110111100110010000001010001000110101001110000"
    "0111001101101010101001011011001100110001100001110000011111000001"
)
_ABOVE_HALF = np.floor(2**16 / (1 + np.exp(-np.arange(256) / 24))) + list(map(int, _EXCESS)) - 2**15
_KNOTS = np.concatenate([-_ABOVE_HALF[:0:-1], _ABOVE_HALF]).astype(np.int64)
_SUMS = Grid(I16, np.asarray(2.0**-12))
_GATES = Grid(I16, np.asarray(2.0**-15))


def _squashed(b: Builder, terms: Sequence[Tensor], *, is_tanh: bool) -> Tensor:
    """Either function of the sum of `terms`, which saturates at 16 bits. Their step is a power of
    two. The table's index is three times the sum, with 12 fraction bits."""
    step = float(step_of(terms[0]))
    exponent = round(math.log2(step)) + 12
    if not -15 < exponent < 10:
        raise UnsupportedError(f"a cell state with a scale of {step:g} is not covered")
    factor, shift = 3 << max(exponent, 0), max(-exponent, 0)
    lo, hi = ((factor * end + (1 << shift >> 1)) >> shift for end in (I16.lo, I16.hi))
    op = ops.Rescale((np.asarray(factor),) * len(terms), np.asarray(shift), lo=lo, hi=hi)
    index = b.emit(op, *(x.node for x in terms), role="index", dtype=I32, step=_SUMS.step / 3)
    # The entries have room for every bit of the interpolation, since TFLite rounds it away from
    # the middle. For the sigmoid, one less below the middle makes rounding up do the same.
    bits, one = 8 if is_tanh else 9, (np.asarray(1),)
    entries = (_KNOTS << bits) - (_KNOTS < 0) * (not is_tanh)
    fine = b.emit(ops.Table(entries, -255 << bits, bits), index, role="fine", dtype=I32)
    if is_tanh:
        op = ops.Rescale(one, np.asarray(bits), rounding="half_away")
    else:
        op = ops.Rescale(one, np.asarray(bits + 1), np.asarray(2**15 << bits))
    return terms[0].holding(b.emit(op, fine, dtype=I16, step=_GATES.step))


def integer_lstm(gates: Sequence[Gate], hidden: Grid, memory: Grid, limit: float) -> Cell:
    """`gates` are the input, forget, cell and output gates. `memory` is the cell state's grid."""
    kept = memory
    if limit > 0:
        most = int(min(limit / float(memory.step), I16.hi))
        kept = replace(memory, lo=-most, hi=most)

    def gate(b: Builder, gate: Gate, x: Value, h: Value) -> Tensor:
        terms = []
        with b.part(gate.name):
            for source, weights, bias in ((x, gate.weights, gate.bias), (h, gate.recurrent, None)):
                step = np.asarray(np.float32(step_of(source) * step_of(weights).squeeze()), float)
                if bias:
                    dtype = DType.integer(8 * bias.stored.itemsize, signed=True)
                    bias = replace(bias, dtype=dtype, step=step, zero=0)
                sums = exactly(b, layers.dense(b, source, weights, bias), step)
                terms.append(requantized_sums(b, sums, step, _SUMS, is_long=hidden.dtype.bits > 8))
            return _squashed(b, terms, is_tanh=gate.name == "new")

    def product(b: Builder, x: Value, y: Value, grid: Grid) -> Tensor:
        return requantized(b, exactly(b, elementwise.mul(b, x, y), step_of(x) * step_of(y)), grid)

    def cell(b: Builder, x: Value, states: Sequence[Value]) -> list[Value]:
        h, c = states
        i, f, g, o = (gate(b, each, x, h) for each in gates)
        with b.part("cell"):
            total = elementwise.add(b, product(b, f, c, memory), product(b, i, g, memory))
            c = requantized(b, exactly(b, total, memory.step), kept)
        with b.part("hidden"):
            return [product(b, _squashed(b, [c], is_tanh=True), o, hidden), c]

    return cell
