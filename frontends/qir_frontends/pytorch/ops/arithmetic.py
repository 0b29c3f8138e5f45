"""Elementwise ops, comparisons and reductions, and arithmetic on sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.integer_forms import MAX_FLOAT_INTEGER
from qir.ir import Op
from qir_frontends.builder import (
    Builder,
    Const,
    Value,
    elementwise,
    indexing,
    logic,
    movement,
    reductions,
)
from qir_frontends.builder.elementwise import Operand, add, apply, clip, div, mul, scaled, sub
from qir_frontends.builder.logic import greater, where
from qir_frontends.builder.values import const
from qir_frontends.pytorch.table import rule

_POINTWISE: dict[str, Op] = {
    "abs": ops.Abs(),
    "ceil": ops.Ceil(),
    "cos": ops.Cos(),
    "erf": ops.Erf(),
    "exp": ops.Exp(),
    "floor": ops.Floor(),
    "hardswish": ops.HardSwish(),
    "log": ops.Log(),
    "reciprocal": ops.Power(-1),
    "relu": ops.Relu(),
    "relu6": ops.Clip(0, 6),
    "rsqrt": ops.Power(-0.5),
    "sigmoid": ops.Sigmoid(),
    "silu": ops.Silu(),
    "sin": ops.Sin(),
    "sqrt": ops.Power(0.5),
    "square": ops.Power(2),
    "tanh": ops.Tanh(),
}


def _real(x: Operand) -> Value:
    value = const(x)
    if isinstance(value, Const) and value.array.dtype.kind != "f":
        # Indices and sizes can be past what float32 holds exactly.
        exact = np.abs(value.array.astype(np.float64)).max(initial=0) <= MAX_FLOAT_INTEGER
        return Const(value.array.astype(np.float32 if exact else np.float64), value.name)
    return value


def _times(b: Builder, x: Operand, alpha: float) -> Value:
    return scaled(b, const(x), alpha)


def _log2(b: Builder, x: Value) -> Value:
    if isinstance(x, Const):  # exact at powers of two, which scales are rounded to
        return Const(np.asarray(np.log2(x.array, dtype=np.float32)), x.name)
    return scaled(b, apply(b, ops.Log(), x), 1 / math.log(2))


_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: (lambda b, x, op=op: apply(b, op, _real(x))) for name, op in _POINTWISE.items()},
    "add": lambda b, x, y, alpha=1: add(b, x, _times(b, y, alpha)),
    "sub subtract": lambda b, x, y, alpha=1: sub(b, x, _times(b, y, alpha)),
    "rsub": lambda b, x, y, alpha=1: sub(b, y, _times(b, x, alpha)),
    "mul multiply": mul,
    "addcmul": lambda b, x, y, z, value=1: add(b, x, _times(b, mul(b, y, z), value)),
    "neg negative": elementwise.negative,
    "pow": lambda b, x, y: elementwise.power(b, _real(x), _real(y)),
    "exp2": lambda b, x: elementwise.power(b, const(2.0), x),
    "log2": _log2,
    "log1p": lambda b, x: apply(b, ops.Log(), add(b, x, 1.0)),
    "maximum": lambda b, x, y: elementwise.extremum(b, x, y, greatest=True),
    "minimum": lambda b, x, y: elementwise.extremum(b, x, y, greatest=False),
    "clamp clip": lambda b, x, min=None, max=None: clip(b, x, min, max),
    "clamp_min": lambda b, x, lo: clip(b, x, lo=lo),
    "clamp_max": lambda b, x, hi: clip(b, x, hi=hi),
    "hardtanh": lambda b, x, min_val=-1.0, max_val=1.0: clip(b, x, min_val, max_val),
    "hardsigmoid": elementwise.hard_sigmoid,
    "leaky_relu": lambda b, x, slope=0.01: elementwise.leaky_relu(b, x, _real(slope)),
    "elu": lambda b, x, alpha=1.0, *scales: elementwise.elu(b, x, alpha, *scales),
    "selu": lambda b, x: elementwise.elu(b, x, *elementwise.SELU),
    "celu": lambda b, x, alpha=1.0: elementwise.elu(b, x, alpha, input_scale=1 / alpha),
    "gelu": lambda b, x, approximate="none": apply(b, ops.Gelu(approximate == "tanh"), x),
    "mish": elementwise.mish,
    "log_sigmoid": lambda b, x: elementwise.softplus(b, x, -1.0),
    "threshold": lambda b, x, limit, value: where(b, greater(b, x, limit), x, value),
    "sign sgn": logic.sign,
    "trunc": logic.truncate,
    "isnan": lambda b, x: logic.is_nan(x),
    "remainder": logic.remainder,
    "fmod": lambda b, x, y: logic.remainder(b, x, y, truncated=True),
    "gt greater": greater,
    "ge greater_equal": lambda b, x, y: greater(b, x, y, strict=False),
    "lt less": lambda b, x, y: greater(b, y, x),
    "le less_equal": lambda b, x, y: greater(b, y, x, strict=False),
    "eq": logic.equal,
    "ne": logic.unequal,
    "heaviside": lambda b, x, tie: add(b, greater(b, x, 0.0), mul(b, logic.equal(b, x, 0.0), tie)),
    "where": where,
    "masked_fill": lambda b, x, mask, value: where(b, mask, value, x),
}
for _names, _function in _PLAIN.items():
    rule(*_names.split())(_function)


def _on_truths(function: Callable[..., Value]) -> Callable[..., Value]:
    def lower(b: Builder, *operands: Operand) -> Value:
        values = [const(x) for x in operands]
        if not all(map(logic.is_truth, values)):
            raise UnsupportedError("it is covered for truth values only")
        return function(b, *values)

    return lower


rule("logical_not", "bitwise_not")(_on_truths(logic.logical_not))
rule("logical_and", "bitwise_and", "__and__")(_on_truths(mul))
rule("logical_or", "bitwise_or", "__or__")(_on_truths(logic.logical_or))
rule("logical_xor", "bitwise_xor", "__xor__")(_on_truths(logic.unequal))


@rule("div", "divide", "true_divide")
def _div(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        return logic.quotient(b, _real(x), _real(y), truncated=rounding_mode == "trunc")
    return div(b, _real(x), _real(y))


rule("floor_divide")(lambda b, x, y: _div(b, x, y, "floor"))


@rule("round")
def _round(b: Builder, x: Value, decimals: int = 0) -> Value:
    return scaled(b, apply(b, ops.Round(), scaled(b, x, 10.0**decimals)), 10.0**-decimals)


@rule("softplus")
def _softplus(b: Builder, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    smooth = elementwise.softplus(b, x, beta)
    # From 15 on, float32 cannot tell the function from the straight line that replaces it.
    return smooth if threshold >= 15 else where(b, greater(b, x, threshold / beta), x, smooth)


@rule("prelu")
def _prelu(b: Builder, x: Value, slope: Value) -> Value:
    return elementwise.leaky_relu(b, x, movement.reshape(slope, (-1, *(1,) * (x.rank - 2))))


@rule("glu")
def _glu(b: Builder, x: Value, dim: int = -1) -> Value:
    value, gate = movement.split(b, x, dim, [x.shape[dim] // 2] * 2)
    return mul(b, value, apply(b, ops.Sigmoid(), gate))


Axes = int | Sequence[int] | None


def _axes(x: Value, dim: Axes) -> Sequence[int]:
    return [] if not x.rank else [dim] if isinstance(dim, int) else dim or range(x.rank)


def _reduce(
    kind: reductions.Reduction,
    b: Builder,
    x: Value,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Value:
    return reductions.reduce(b, kind, _real(x), _axes(x, dim), keepdim)


def _extreme(largest: bool, b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """Of two tensors, of a whole one, or along an axis, where the indices come too."""
    if isinstance(dim, Value):
        return elementwise.extremum(b, x, dim, greatest=largest)
    places = [] if dim is None else [indexing.arg_extreme(b, x, dim, largest=largest, keep=keepdim)]
    return [_reduce("max" if largest else "min", b, x, dim, keepdim), *places]


def _any(b: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _reduce("max", b, x if logic.is_truth(x) else logic.unequal(b, x, 0.0), dim, keepdim)


def _all(b: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    false = logic.logical_not(b, x) if logic.is_truth(x) else logic.equal(b, x, 0.0)
    return logic.logical_not(b, _reduce("max", b, false, dim, keepdim))


rule("sum")(partial(_reduce, "sum"))
rule("mean")(partial(_reduce, "mean"))
rule("prod")(partial(_reduce, "prod"))
rule("amax")(partial(_reduce, "max"))
rule("amin")(partial(_reduce, "min"))
rule("max")(partial(_extreme, True))
rule("min")(partial(_extreme, False))
rule("any")(_any)
rule("all")(_all)


@rule("linalg_vector_norm", "norm")
def _norm(
    b: Builder,
    x: Value,
    p: float | None = 2,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Value:
    return reductions.norm(b, x, 2 if p is None else p, _axes(x, dim), keepdim)


@rule("norm_except_dim")
def _norm_except(b: Builder, x: Value, p: float = 2, dim: int = 0) -> Value:
    return reductions.norm(b, x, p, [axis for axis in range(x.rank) if axis != dim])


rule("_weight_norm")(lambda b, v, g, dim=0: mul(b, v, div(b, g, _norm_except(b, v, 2, dim))))


@rule("var")
def _variance(
    b: Builder,
    x: Value,
    dim: Axes | bool = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Value:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    axes = _axes(x, dim)
    squares = apply(b, ops.Power(2), sub(b, x, reductions.reduce(b, "mean", x, axes)))
    count = math.prod(x.shape[axis] for axis in axes)
    factor = count / (count - (unbiased if correction is None else correction))
    return scaled(b, reductions.reduce(b, "mean", squares, axes, keepdim), factor)


rule("std")(lambda b, *args, **named: apply(b, ops.Power(0.5), _variance(b, *args, **named)))

# Sizes are plain numbers.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
    },
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "sym_int": int,
    **{name: getattr(math, name) for name in ("trunc", "floor", "ceil")},
}


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(b: Builder, *numbers: Any) -> Any:
        if not all(isinstance(x, int | float) and abs(x) < 2**63 for x in numbers):
            raise UnsupportedError("it is covered for sizes only")
        return function(*numbers)

    return lower


for _name, _function in _ON_NUMBERS.items():
    rule(_name, namespace="python")(_on_numbers(_function))
