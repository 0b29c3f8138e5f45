"""Inputs that were integers once, such as normalized pixels, can be quantized without loss."""

from typing import NamedTuple

import numpy as np

from qir.ir import (
    Array,
    DType,
    Evaluator,
    Floats,
    Form,
    Graph,
    Node,
    Rounding,
    Trait,
    ancestry,
    round_real,
)
from qir.ops import Input, Pad
from qir.quantization import Observed
from qir_passes.quantization.batch_norm import has_float_weights
from qir_passes.quantization.grids import Grid

_TOLERANCE = 0.02  # of the spacing
_PADDED_SHARE = 0.25  # about this much of a filter lies on the padding, at a border
_UNLIKE_USE = 4  # costs the weights of the other channels two bits
_FEWEST_VALUES = 8  # fewer could be evenly spaced by chance


class Lossless(NamedTuple):
    grid: Grid
    rounding: Rounding  # one that no value lies near a boundary of
    offset: Floats  # what it adds to every value: under a step, for the next bias to take up

    def beats(self, plain: Grid, graph: Graph, quantizer: Node, corrects_bias: bool) -> bool:
        """Whether this errs less than a grid that is fitted to the samples, in all but rounding."""
        use = plain.step / self.grid.step  # weights must make up for channels that use few levels
        pending, share = graph.readers(quantizer), 0.0  # of the offset's power that stays
        while pending:
            reader = pending.pop()
            if reader.op.form is Form.SELECT and not graph.is_output(reader):
                pending += graph.readers(reader)
            elif not (has_float_weights(reader) and corrects_bias):
                share = 1
            elif use.max() > _UNLIKE_USE * use.min():
                return False
            if isinstance(reader.op, Pad) or any(getattr(reader.op, "pads", ())):
                share = max(share, _PADDED_SHARE)
        return bool(share * np.mean(self.offset**2) <= np.mean(plain.step**2) / 12)


class Lattice(NamedTuple):
    """In each group, the values are `lo` plus a whole number of `spacing`, up to `hi`."""

    lo: Floats
    hi: Floats
    spacing: Floats

    def grid(self, bits: int, symmetric: bool) -> Lossless | None:
        """The grid that keeps these values apart, if there is one."""
        lo, hi = np.minimum(self.lo, 0), np.maximum(self.hi, 0)
        dtype = DType.integer(bits, signed=symmetric and bool(lo.any()))
        needed = np.rint((hi - lo) / self.spacing)
        # Spare levels first leave room for twice the range, and then refine the step.
        step = self.spacing / np.maximum((2**bits - 1) // (2 * needed), 1)
        first = self.lo / step
        off = np.abs(first - np.rint(first))
        rounding: Rounding = "half_even" if (off < 0.5 - _TOLERANCE).all() else "floor"
        if rounding == "floor" and (off < _TOLERANCE).any():
            return None
        whole = round_real(first, rounding)
        least = np.minimum(whole, 0)
        count = np.rint((hi - lo) / step)
        zero = np.where(least < 0, (2**bits - 1 - count) // 2 - least, 0) * (not symmetric)
        if (least + zero < dtype.lo).any() or (least + count + zero > dtype.hi).any():
            return None
        return Lossless(Grid(dtype, step, zero.astype(np.int64)), rounding, (whole - first) * step)


def declared_lattice(node: Node, groups: int) -> Lattice | None:
    """The lattice of an integer input after nothing but scales, shifts and changes of layout."""
    source = node
    while source.has(Trait.LAYOUT | Trait.AFFINE):
        source = source.variables[0]
    if not isinstance(source.op, Input) or source.is_float or source.type.zero.any():
        return None
    dtype = source.type.dtype
    ends = np.stack([np.full(source.shape, end) for end in (dtype.lo, dtype.hi)])
    (values,) = Evaluator(ancestry([node]), np.float64).run({source: ends}, [node])
    lo, hi = np.sort(node.type.real(values, np.float64), 0).reshape(2, -1, groups)
    if (lo != lo[0]).any() or (hi != hi[0]).any() or (lo == hi).any():
        return None
    return Lattice(lo[0], hi[0], (hi[0] - lo[0]) / (dtype.hi - dtype.lo))


def observed_lattice(x: Array, seen: Observed) -> Lattice | None:
    """The lattice that the samples `x` lie on, stretched over all the range that was `seen`."""
    found = []
    for column, lo, hi in zip(x.reshape(-1, len(seen.gain)).T, seen.lo, seen.hi, strict=True):
        values = np.unique(column).astype(np.float64)
        if len(values) < _FEWEST_VALUES:
            return None
        gaps, span = np.diff(values), values[-1] - values[0]
        spacing = span / np.rint(gaps / np.median(gaps[gaps < 1.5 * gaps.min()])).sum()
        position = (values - values[0]) / spacing
        if np.abs(position - np.rint(position)).max() > _TOLERANCE:
            return None
        below = np.floor((values[0] - lo) / spacing + _TOLERANCE)
        found.append((values[0] - below * spacing, hi, spacing))
    return Lattice(*np.array(found).T)
