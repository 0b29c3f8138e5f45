"""Elementwise ops, comparisons and reductions."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from qir import ops
from qir.ir import Op
from qir_frontends.builder import (
    Builder,
    Const,
    Tensor,
    Value,
    codes,
    elementwise,
    logic,
    reductions,
)
from qir_frontends.builder.elementwise import SELU, add, apply, clip, div, mul, scaled, sub
from qir_frontends.builder.logic import greater, logical_not, where
from qir_frontends.builder.values import const, fixed, integers
from qir_frontends.onnx.table import MICROSOFT, Site, rule

_POINTWISE: dict[str, Op] = {
    "Abs": ops.Abs(),
    "Ceil": ops.Ceil(),
    "Cos": ops.Cos(),
    "Erf": ops.Erf(),
    "Exp": ops.Exp(),
    "Floor": ops.Floor(),
    "HardSwish": ops.HardSwish(),
    "Log": ops.Log(),
    "Reciprocal": ops.Power(-1),
    "Relu": ops.Relu(),
    "Round": ops.Round(),
    "Sigmoid": ops.Sigmoid(),
    "Sin": ops.Sin(),
    "Softplus": ops.Softplus(),
    "Sqrt": ops.Power(0.5),
    "Tanh": ops.Tanh(),
}

# The ops that have no attributes, as functions of the builder and their inputs.
_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: (lambda b, x, op=op: apply(b, op, x)) for name, op in _POINTWISE.items()},
    "Add": add,
    "Sub": sub,
    "Mul": mul,
    "Pow": elementwise.power,
    "Neg": elementwise.negative,
    "Mish": elementwise.mish,
    "PRelu": elementwise.leaky_relu,
    "Softsign": lambda b, x: div(b, x, add(b, apply(b, ops.Abs(), x), 1.0)),
    "Sum": lambda b, *xs: functools.reduce(functools.partial(add, b), xs),
    "Mean": lambda b, *xs: scaled(b, _PLAIN["Sum"](b, *xs), 1 / len(xs)),
    "Max": lambda b, *xs: _extremum(b, xs, greatest=True),
    "Min": lambda b, *xs: _extremum(b, xs, greatest=False),
    "Sign": logic.sign,
    "IsNaN": lambda b, x: logic.is_nan(x),
    "Greater": greater,
    "GreaterOrEqual": lambda b, x, y: greater(b, x, y, strict=False),
    "Less": lambda b, x, y: greater(b, y, x),
    "LessOrEqual": lambda b, x, y: greater(b, y, x, strict=False),
    "Equal": logic.equal,
    "Not": logical_not,
    "And": mul,
    "Or": logic.logical_or,
    "Xor": logic.unequal,
    "Where": where,
}


def _extremum(b: Builder, xs: Sequence[Value], *, greatest: bool) -> Value:
    return functools.reduce(functools.partial(elementwise.extremum, b, greatest=greatest), xs)


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda site, *inputs: function(site.b, *inputs)


for _name, _function in _PLAIN.items():
    rule(_name)(_plain(_function))


@rule("Div")
def _div(site: Site, x: Value, y: Value) -> Value:
    if site.types[0] and not (isinstance(x, Const) and isinstance(y, Const)):
        return logic.quotient(site.b, x, y, truncated=True)
    return div(site.b, x, y)


@rule("Clip", keeps_codes=True)
def _clip(
    site: Site,
    x: Value,
    lo: Value | None = None,
    hi: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    if isinstance(x, Tensor) and x.coded:
        least = fixed(lo, "limits").array.item() if lo else -np.inf
        return codes.clip(site.b, x, least, fixed(hi, "limits").array.item() if hi else np.inf)
    limits = [limit and codes.as_numbers(site.b, limit) for limit in (lo, hi)]
    return clip(site.b, x, limits[0] or min, limits[1] or max)


@rule("LeakyRelu")
def _leaky_relu(site: Site, x: Value, *, alpha: float = 0.01) -> Value:
    return elementwise.leaky_relu(site.b, x, const(alpha))


@rule("HardSigmoid")
def _hard_sigmoid(site: Site, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return elementwise.hard_sigmoid(site.b, x, alpha, beta)


@rule("Elu")
def _elu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return elementwise.elu(site.b, x, alpha)


@rule("Selu")
def _selu(site: Site, x: Value, *, alpha: float = SELU[0], gamma: float = SELU[1]) -> Value:
    return elementwise.elu(site.b, x, alpha, gamma)


@rule("Celu")
def _celu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return elementwise.elu(site.b, x, alpha, input_scale=1 / alpha)


@rule("Gelu")
@rule("Gelu", domain=MICROSOFT)
def _gelu(site: Site, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return apply(site.b, ops.Gelu(approximate == "tanh"), x)


@rule("Swish")
def _swish(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return mul(site.b, x, apply(site.b, ops.Sigmoid(), scaled(site.b, x, alpha)))


@rule("ThresholdedRelu")
def _thresholded_relu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return mul(site.b, x, greater(site.b, x, alpha))


@rule("Shrink")
def _shrink(site: Site, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    b = site.b
    low = where(b, greater(b, -lambd, x), scaled(b, x, shift=bias), 0.0)
    return where(b, greater(b, x, lambd), scaled(b, x, shift=-bias), low)


@rule("Mod")
def _mod(site: Site, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return logic.remainder(site.b, x, y, truncated=bool(fmod))


def _reduction(
    function: Callable[[Builder, Value, Sequence[int], bool], Value],
) -> Callable[..., Value]:
    def lower(
        site: Site,
        x: Value,
        given: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        axes = integers(given, "axes") if given else axes
        if not axes and not noop_with_empty_axes:
            axes = range(x.rank)
        y = function(site.b, x, axes, bool(keepdims))
        # A mean or a norm of integers drops its fraction.
        inexact = isinstance(y, Tensor) and isinstance(y.node.op, ops.Mean | ops.Power)
        return logic.truncate(site.b, y) if inexact and site.types[0] else y

    return lower


def _simple(kind: reductions.Reduction) -> Callable[..., Value]:
    return _reduction(lambda b, x, axes, keep: reductions.reduce(b, kind, x, axes, keep))


rule("ReduceSum")(_simple("sum"))
rule("ReduceMean")(_simple("mean"))
rule("ReduceMax")(_simple("max"))
rule("ReduceMin")(_simple("min"))
rule("ReduceProd")(_simple("prod"))
rule("ReduceL1")(_reduction(lambda b, x, axes, keep: reductions.norm(b, x, 1, axes, keep)))
rule("ReduceL2")(_reduction(lambda b, x, axes, keep: reductions.norm(b, x, 2, axes, keep)))
rule("ReduceSumSquare")(
    _reduction(lambda b, x, *rest: reductions.reduce(b, "sum", apply(b, ops.Power(2), x), *rest))
)
