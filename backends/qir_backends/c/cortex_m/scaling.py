"""A `rescale` as one SMLAL per operand and a saturating shift of the high word.

Multipliers and addends are scaled by powers of two, which is exact, until the shift is 32 or more.
The addend takes in the layer's bias, every zero point and the rounding term.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from qir.ir import I32, Array, Node, Trait
from qir.ops import Rescale
from qir_backends.c.cortex_m.assembly import Lines, add
from qir_backends.c.rescaling import Rescaling

_LIFTS = (0, 4, 8, 12, 15, 20, 23)  # left shifts to try on an operand whose multiplier is large


@dataclass(frozen=True)
class Operand:
    """What a register holds, by channel: `(value + offset) << scale`, within +-`magnitude`."""

    position: int  # among the operands of the rescale
    offset: Array
    magnitude: Array
    scale: int = 0


class Saturation(NamedTuple):
    """Clamping to stored limits. SSAT and USAT know only ranges of `2**bits` values: for others,
    one USAT ends at `hi`, and a second starts at `lo`."""

    lo: int
    hi: int

    @property
    def bits(self) -> int:
        return (self.hi - self.lo).bit_length()

    @property
    def is_signed(self) -> bool:
        return self.lo == -self.hi - 1 and self.hi & (self.hi + 1) == 0

    @property
    def fits(self) -> bool:
        return I32.holds(self.lo, self.hi) and (self.is_signed or self.bits < 31)

    @property
    def origin(self) -> int:
        """What must have been taken off the operand."""
        return 0 if self.is_signed else self.hi + 1 - 2**self.bits

    def lines(self, register: str, shift: int) -> Lines:
        source = register + (f", asr #{shift}" if shift else "")
        lines = [f"{'s' if self.is_signed else 'u'}sat {register}, #{self.bits}, {source}"]
        if self.is_signed:
            return lines
        if self.origin < self.lo:
            lines += add(register, register, self.origin - self.lo)
            lines.append(f"usat {register}, #{self.bits}, {register}")
        return lines + add(register, register, self.lo)


@dataclass(frozen=True)
class Scaling:
    """The code for some channels, and a record of words for each of them: the addend's low and
    high words, a multiplier per operand and, unless `shift` serves all, a shift."""

    records: Array
    lifts: tuple[int, ...]
    shift: int | None
    saturation: Saturation

    def accumulate(self, operand: int, value: str, record: Sequence[str], multiplier: str) -> Lines:
        """Add an operand to the sum in the first two registers of `record`."""
        lift = [f"lsl {value}, {value}, #{self.lifts[operand]}"] if self.lifts[operand] else []
        return [*lift, f"smlal {record[0]}, {record[1]}, {value}, {multiplier}"]

    def finish(self, high: str, shift: str) -> Lines:
        """Turn the sum's `high` word into the stored result. `shift` is read if it varies."""
        lines = [f"asr {high}, {high}, {shift}"] if self.shift is None else []
        return lines + self.saturation.lines(high, self.shift or 0)


def fit_scaling(node: Node, operands: Sequence[Operand], channels: Array) -> Scaling | None:
    """The scaling of some `channels` of a rescale node, if it has this form. A layer with weights
    stands for the rescale that leaves its values as they are."""
    op = node.op
    if node.has(Trait.WEIGHTED):
        op = Rescale((np.asarray(1),))
        node = replace(node, op=op, inputs=(node,), known_bounds=node.bounds)
    if not isinstance(op, Rescale) or op.rounding not in ("half_up", "floor"):
        return None
    saturation = Saturation(*op.stored_limits(node))
    attributes = (op.shift, op.bias, node.type.zero, *op.multipliers)
    if any(a.size not in (1, a.shape[-1:] and a.shape[-1]) for a in attributes):
        return None
    if node.type.dtype.bits > 32 or not saturation.fits:
        return None

    def each(array: Array) -> Array:
        return np.broadcast_to(np.ravel(array), node.type.channels)[channels].astype(object)

    offsets = [x.offset for x in sorted(operands, key=lambda x: x.position)]
    rule = Rescaling.of(node, offsets, node.type.zero - saturation.origin)
    multipliers = [each(rule.multipliers[x.position]) for x in operands]
    shift, addend = each(rule.shift), each(rule.bias)
    magnitudes = [each(x.magnitude) for x in operands]
    largest = abs(addend) + sum(
        abs(m) * (size >> x.scale)
        for m, size, x in zip(multipliers, magnitudes, operands, strict=True)
    )
    options = ([n for n in _LIFTS if (size.max() << n) < 2**31] for size in magnitudes)
    found = None
    for lifts in sorted(product(*options), key=np.count_nonzero):
        # The total shift of each channel can be from `least` to `most`.
        least, most = np.full(len(shift), 32), np.minimum(shift + 62 - _bits(largest), 63)
        spent = [shift + x.scale + lift for x, lift in zip(operands, lifts, strict=True)]
        for m, bits in zip(multipliers, spent, strict=True):
            least = np.where(m != 0, np.maximum(least, bits - _bits(m & -m) + 1), least)
            most = np.where(m != 0, np.minimum(most, bits + 31 - _bits(m)), most)
        if (least <= most).all():
            found = lifts
            break
    if found is None:
        return None
    shared = least.max() <= most.min()
    total = np.full(len(shift), least.max(), object) if shared else least.astype(object)
    addend = _scaled(addend, total - shift)
    words = [addend, addend >> 32]
    words += [_scaled(m, total - bits) for m, bits in zip(multipliers, spent, strict=True)]
    words += [] if shared else [total - 32]
    records = (np.stack(words, 1) & 0xFFFFFFFF).astype(np.uint32)
    return Scaling(records, found, int(total[0]) - 32 if shared else None, saturation)


def _bits(values: Array) -> Array:
    return np.array([int(value).bit_length() for value in values])


def _scaled(values: Array, exponents: Array) -> Array:
    """`values * 2**exponents`, rounded down."""
    return np.asarray((values << np.maximum(exponents, 0)) >> np.maximum(-exponents, 0))
