"""The one rule that gives any function of one number an integer form: a table."""

from collections.abc import Callable

import numpy as np

from qir.integer_forms.scaling import Grid
from qir.ir import Array, Graph, Node
from qir.ops import Pointwise, Table

DIRECT_ENTRIES = 256  # an operand with no more values than this gets an entry for each
MAX_ENTRIES = 4097
_PROBE_BITS = 11  # a table is checked at about 2**this places, or between all its entries


def add_table(
    graph: Graph,
    x: Node,
    function: Callable[[Array], Array],
    grid: Grid,
    name: str,
    tolerance: float = 1.0,
    domain: tuple[int, int] | None = None,
    source: Pointwise | None = None,
) -> Node:
    """Apply `function`, from the values of `x` as floats to reals, and put it on `grid`.

    The table is the shortest whose interpolation errs by at most `tolerance` steps, if one of
    `MAX_ENTRIES` does. Values outside `domain` take the result at its nearest end. `source` is
    the op that `function` stands for, if it is applied to what `x` means.
    """
    lo, hi = x.bounds.least, x.bounds.greatest
    if domain:
        lo, hi = (min(max(end, domain[0]), domain[1]) for end in (lo, hi))

    def results(values: Array) -> Array:
        with np.errstate(all="ignore"):
            reals = np.asarray(function(values.astype(np.float64)))
        return grid.stored(np.where(np.isnan(reals), 0, reals)) - grid.zero

    shift = 0 if hi - lo < DIRECT_ENTRIES else max((hi - lo).bit_length() - 4, 0)
    finest = max((hi - lo).bit_length() - _PROBE_BITS, 0)
    while True:
        shift = min(shift, 24)
        start = lo >> shift << shift  # so that zero, where functions have kinks, is an entry
        places = start + (np.arange(-(-(hi - start) >> shift) + 1) << shift)
        entries = results(places)
        if shift == 0 or 2 * len(entries) - 1 > MAX_ENTRIES:
            break
        # Midpoints alone can miss a whole bend, as hard-swish's between entries 8 apart.
        probes = np.arange(start, places[-1], 1 << min(shift - 1, finest))
        if np.abs(results(probes) - np.interp(probes, places, entries)).max() <= tolerance:
            break
        shift -= 1
    op = Table(entries, start, shift).of(source)
    return graph.add(op, x, name=name, dtype=grid.dtype, step=grid.step, zero=grid.zero)
