"""Ops that take indices or give them."""

from typing import Literal

from qir.errors import UnsupportedError
from qir_frontends.builder import Const, Value, codes, indexing, logic, movement, reductions
from qir_frontends.builder.elementwise import mul, scaled, sub
from qir_frontends.builder.values import axis_indices, fixed, integers
from qir_frontends.onnx.table import Site, rule


@rule("Gather", keeps_codes=True)
def _gather(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(site.b, x, axis, codes.as_numbers(site.b, indices))


@rule("GatherND", keeps_codes=True)
def _gather_nd(site: Site, x: Value, indices: Value, *, batch_dims: Literal[0] = 0) -> Value:
    return indexing.at_coordinates(site.b, x, codes.as_numbers(site.b, indices))


@rule("GatherElements", keeps_codes=True)
def _gather_elements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.along_axis(site.b, x, axis, codes.as_numbers(site.b, indices))


@rule("OneHot")
def _one_hot(site: Site, x: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    b, (count,), (off, on) = site.b, integers(depth, "depth"), fixed(values, "values").array
    if isinstance(x, Const):
        raise UnsupportedError("its indices are constant")  # so it is evaluated
    whole = x if site.types[0] else logic.truncate(b, x)
    wrapped = sub(b, whole, mul(b, logic.greater(b, 0.0, whole), -float(count)))
    hot = logic.equal(b, movement.unsqueeze(wrapped, [-1]), axis_indices(count))
    return movement.move_axis(b, scaled(b, hot, float(on) - float(off), off), -1, axis)


def _arg_extreme(largest: bool) -> None:
    @rule("ArgMax" if largest else "ArgMin")
    def lower(
        site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        b, last = site.b, x.shape[axis] - 1
        x = movement.strided_slice(b, x, {axis: slice(None, None, -1)}) if select_last_index else x
        places = indexing.arg_extreme(b, x, axis, largest=largest, keep=bool(keepdims))
        return sub(b, last, places) if select_last_index else places


_arg_extreme(True)
_arg_extreme(False)


@rule("TopK")
def _top_k(
    site: Site,
    x: Value,
    given: Value | None = None,
    *,
    axis: int = -1,
    k: int = 1,
    largest: int = 1,
    sorted: int = 1,
) -> list[Value]:
    (count,) = integers(given, "k") if given else (k,)
    return indexing.top_k(site.b, x, axis, count, largest=bool(largest))


@rule("CumSum")
def _cumulative_sum(
    site: Site, x: Value, given: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    (axis,) = integers(given, "axis")
    return reductions.cumulative_sum(
        site.b, x, axis, exclusive=bool(exclusive), reverse=bool(reverse)
    )


@rule("Trilu")
def _triangle(site: Site, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    (offset,) = integers(k, "offset") if k else (0,)
    return logic.triangle(site.b, x, offset, upper=bool(upper))
