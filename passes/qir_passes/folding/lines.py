"""Fits a line, in integers, through windows. Both compact forms of thresholds are such lines."""

from dataclasses import dataclass

import numpy as np

from qir.ir import Bools, Ints

_FAR = 2**61  # beyond any real constraint, and safe to add to one


@dataclass(frozen=True, eq=False)
class Limit:
    """For each [channel, point] where it `applies`, a limit on `x * slope + intercept`."""

    x: Ints
    y: Ints
    applies: Bools


def fit_lines(at_least: Limit, at_most: Limit, steepest: Ints | int) -> tuple[Ints, Ints] | None:
    """For each channel the least slope from 0 to `steepest` that meets both limits, with an
    intercept; None unless every channel has one."""

    def intercepts(slope: Ints) -> tuple[Ints, Ints]:
        lo = np.where(at_least.applies, at_least.y - at_least.x * slope[:, None], -_FAR)
        hi = np.where(at_most.applies, at_most.y - at_most.x * slope[:, None], _FAR)
        return lo.max(1), hi.min(1)

    def room(slope: Ints) -> Ints:
        lo, hi = intercepts(slope)
        return hi - lo

    # The room for an intercept is concave in the slope, so bisection finds where it first opens.
    lo = np.zeros(len(at_least.applies), np.int64)
    hi = lo + steepest
    while (lo < hi).any():
        middle = (lo + hi) >> 1
        here = room(middle)
        far_enough = (here >= 0) | (room(middle + 1) <= here)
        lo, hi = (
            np.where(far_enough, lo, np.minimum(middle + 1, hi)),
            np.where(far_enough, middle, hi),
        )
    least, most = intercepts(lo)
    return (lo, np.clip(0, least, most)) if (least <= most).all() else None
