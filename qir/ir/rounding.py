"""Every rounding rule, for reals and for shifted integers."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from qir.ir.arrays import Array

# `half_up` breaks ties towards +infinity; `half_away` and `half_zero`, from and towards zero.
ShiftRounding: TypeAlias = Literal["half_up", "half_even", "half_away", "floor"]
Rounding: TypeAlias = Literal[
    "half_up", "half_even", "half_away", "half_zero", "floor", "ceil", "zero", "away"
]


def _half_up(x: Array) -> Array:
    below = np.floor(x)  # floor(x + 0.5) would be wrong for the float just under 0.5
    return np.asarray(below + (x - below >= 0.5))


_REAL: dict[Rounding, Callable[[Array], Array]] = {
    "half_up": _half_up,
    "half_even": np.rint,
    "half_away": lambda x: np.copysign(_half_up(np.abs(x)), x),
    "half_zero": lambda x: np.copysign(_half_up(-np.abs(x)), x),
    "floor": np.floor,
    "ceil": np.ceil,
    "zero": np.trunc,
    "away": lambda x: np.copysign(np.ceil(np.abs(x)), x),
}


def round_real(x: Array, rounding: Rounding) -> Array:
    """Round floats to whole floats."""
    return _REAL[rounding](x)


def rounding_term(shift: Array, rounding: ShiftRounding) -> Array:
    """What is added before a right shift by `shift`, ties apart."""
    return np.asarray((1 << shift) >> 1 if rounding != "floor" else 0 * shift)


def shift_right(x: Array, shift: Array, rounding: ShiftRounding) -> Array:
    """`x / 2**shift` in integers, rounded once."""
    total = x + rounding_term(shift, rounding)
    if rounding == "half_away":
        total = total - ((x < 0) & (shift > 0))
    elif rounding == "half_even":
        total = total - (((x >> shift) & 1 == 0) & (shift > 0))
    return np.asarray(total >> shift)
