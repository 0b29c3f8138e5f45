"""Recognises inputs that are raw integers, such as pixels or a sensor's readings, which a device
passes as they are; and checks the samples against a declared range."""

from typing import NamedTuple

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.errors import DataError
from qir.ir import DType, Graph, Node
from qir.ops import Input
from qir.preprocessing import Preprocessing
from qir_passes.mask_inputs import declare_mask_inputs

_TYPES = tuple(map(DType.parse, ("u8", "i8", "i16", "u16")))
_BATCH_ELEMENTS = 1 << 18
_HALF_A_BYTE = 128  # samples that fill less say too little of where the device's values end
_FEWEST_LEVELS = 8  # fewer could be whole by chance


class _Samples(NamedTuple):
    lo: float
    hi: float
    whole: bool


def declare_integer_inputs(graph: Graph, context: Context) -> None:
    """Give each float input that is fed integers their type, with step 1 and zero point 0, and
    each that is fed a mask one bit."""
    declare_mask_inputs(graph, context)
    for node in graph.data_inputs:
        if node.is_float and (dtype := _raw_type(node, graph, context.calib)):
            graph.update(node, Input(node.shape), dtype=dtype)
            context.reporter.note(f"input {node.name!r} takes raw integers ({dtype})")


def _raw_type(node: Node, graph: Graph, data: Dataset | None) -> DType | None:
    assert isinstance(node.op, Input)
    declared = node.op.range
    exact = next((t for t in _TYPES if declared == (t.lo, t.hi)), None)
    if not data:
        return exact
    lo, hi, whole = _survey(data, node.name, declared)
    if not whole or exact:
        return exact if whole else None
    own = next((t for t in _TYPES if t.storage == data.element_type(node.name)), None)
    is_raw = bool(Preprocessing.recorded(graph)) and hi - lo >= _FEWEST_LEVELS
    if declared and not any(end % 1 for end in declared):
        candidates = (own, *_TYPES) if own or is_raw else ()
        return next((t for t in candidates if t and t.holds(*map(int, declared))), None)
    if own or declared:
        return own
    # Only the values tell the type. In 16 bits, unseen ones get room if there is any.
    spans = [(lo, hi, _TYPES[:2])] if hi - lo >= _HALF_A_BYTE else []
    spans += [(2 * lo, 2 * hi, _TYPES[2:]), (lo, hi, _TYPES[2:])] if is_raw else []
    return next((t for a, b, types in spans for t in types if t.holds(int(a), int(b))), None)


def _survey(data: Dataset, name: str, declared: tuple[float, float] | None) -> _Samples:
    seen, outside, nonzero = _Samples(np.inf, -np.inf, True), 0, 0
    size = data.read(np.arange(1)).x[name].size
    for batch in data.batches(max(_BATCH_ELEMENTS // size, 1)):
        x = batch.x[name]
        whole = seen.whole and bool((x == np.rint(x)).all())
        seen = _Samples(min(seen.lo, float(x.min())), max(seen.hi, float(x.max())), whole)
        if declared:
            # Zeros are left out, or the background of a sparse picture would outvote the rest.
            outside += int(np.count_nonzero(x[(x < declared[0]) | (x > declared[1])]))
            nonzero += int(np.count_nonzero(x))
        elif not whole:
            break
    if declared and 2 * outside > nonzero:
        raise DataError(
            f"input {name!r} is declared to lie within {declared[0]:g}:{declared[1]:g}, but most "
            f"of the samples' values lie outside that: they run from {seen.lo:g} to {seen.hi:g}. "
            "Give --input-range in the samples' own units, before any --scale, --mean and --std"
        )
    return seen
