"""The operators on indices and truth values, which tokens, masks and rankings are made of."""

from collections.abc import Callable
from functools import partial

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import I32
from qir_frontends.builder import Const, Tensor, Value, indexing, logic, movement, reductions
from qir_frontends.builder.elementwise import mul, scaled
from qir_frontends.builder.values import axis_indices, fixed, integers
from qir_frontends.tflite.site import Rule, Site


def _gather(site: Site, x: Value, indices: Value) -> Value:
    if site.option("batch_dims"):
        raise UnsupportedError("batch_dims is not covered")
    return indexing.gather(site.b, x, site.option("axis"), indices)


def _cast(site: Site, x: Value) -> Value:
    source, result = site.operator.inputs[0], site.operator.outputs[0]
    if result.grid or (source and source.grid):
        raise UnsupportedError("a cast of a tensor that has a scale is not covered")
    if result.dtype:
        return logic.cast(site.b, x, result.dtype, source.dtype if source else None)
    return Const(x.array.astype(np.float32), x.name) if isinstance(x, Const) else x


def _arg_extreme(largest: bool, site: Site, x: Value, axis: Value) -> Value:
    (position,) = integers(axis, "axis")
    return indexing.arg_extreme(site.b, x, position, largest=largest, keep=False)


def top_k(site: Site, x: Value, k: Value) -> list[Value]:
    return indexing.top_k(site.b, x, -1, *integers(k, "k"))


def _one_hot(site: Site, x: Value, depth: Value, on: Value, off: Value) -> Value:
    classes = axis_indices(*integers(depth, "depth"))
    high, low = (float(fixed(value, "values").array.item()) for value in (on, off))
    hot = logic.equal(site.b, movement.unsqueeze(x, [-1]), classes)
    return movement.move_axis(site.b, scaled(site.b, hot, high - low, low), -1, site.option("axis"))


def _select(site: Site, condition: Value, x: Value, y: Value) -> Value:
    """The first version also takes one truth value for each row."""
    rows = movement.unsqueeze(condition, range(1, x.rank)) if condition.rank == 1 else condition
    return logic.where(site.b, rows, x, y)


def _cumulative_sum(site: Site, x: Value, axis: Value) -> Value:
    options = {name: bool(site.option(name)) for name in ("exclusive", "reverse")}
    return reductions.cumulative_sum(site.b, x, *integers(axis, "axis"), **options)


def _any(site: Site, x: Value, axes: Value) -> Value:
    return reductions.reduce(site.b, "max", x, integers(axes, "axes"), site.option("keep_dims"))


def _plain(function: Callable[..., Value]) -> Rule:
    return lambda site, *operands: function(site.b, *operands)


INDEX_RULES: dict[str, Rule] = {
    "ARG_MAX": partial(_arg_extreme, True),
    "ARG_MIN": partial(_arg_extreme, False),
    "CAST": _cast,
    "CUMSUM": _cumulative_sum,
    "EMBEDDING_LOOKUP": lambda site, indices, table: _gather(site, table, indices),
    "EQUAL": _plain(logic.equal),
    "FLOOR_DIV": _plain(logic.quotient),
    "FLOOR_MOD": _plain(logic.remainder),
    "GATHER": _gather,
    "GATHER_ND": _plain(indexing.at_coordinates),
    "GREATER": _plain(logic.greater),
    "GREATER_EQUAL": _plain(partial(logic.greater, strict=False)),
    "LESS": lambda site, x, y: logic.greater(site.b, y, x),
    "LESS_EQUAL": lambda site, x, y: logic.greater(site.b, y, x, strict=False),
    "LOGICAL_AND": _plain(mul),
    "LOGICAL_NOT": _plain(logic.logical_not),
    "LOGICAL_OR": _plain(logic.logical_or),
    "NOT_EQUAL": _plain(logic.unequal),
    "ONE_HOT": _one_hot,
    "RANGE": lambda site, *limits: indexing.counted(*limits),
    "REDUCE_ALL": lambda site, x, axes: logic.logical_not(
        site.b, _any(site, logic.logical_not(site.b, x), axes)
    ),
    "REDUCE_ANY": _any,
    "SELECT": _select,
    "SELECT_V2": _plain(logic.where),
    "ZEROS_LIKE": lambda site, x: Const(np.broadcast_to(np.float32(0), x.shape)),
}


def kept_in_integers(site: Site, y: Value) -> Value:
    """A lookup in integers, or a ranking of them, needs no float, so an int8 model stays whole."""
    if not isinstance(y, Tensor) or not isinstance(
        y.node.op, ops.Embedding | ops.TopK | ops.ArgTopK
    ):
        return y
    node, source = y.node, y.node.inputs[-1].type
    if site.operator.outputs[0].dtype and not any(x.is_float for x in node.inputs):
        if isinstance(node.op, ops.ArgTopK):
            site.b.graph.update(node, dtype=I32)
        elif not source.step.ndim and not source.zero.ndim:
            site.b.graph.update(node, dtype=source.dtype, step=source.step, zero=source.zero)
    return y
