"""QDQ and QOperator models. A QOperator is its float op between a DQ and a Q."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from qir.ir import Array, DType
from qir_frontends.builder import Const, Value, codes, elementwise, logic, movement
from qir_frontends.builder.quantizers import Levels
from qir_frontends.builder.values import checked_axis, fixed
from qir_frontends.onnx.files import INTEGER_TYPES, check_numeric
from qir_frontends.onnx.ops import layers
from qir_frontends.onnx.table import MICROSOFT, RULES, STANDARD, Site, rule

_BYTE = DType("u", 8)


def _padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """Optional inputs at the end may be left out."""
    return [*inputs, *[None] * (count - len(inputs))]


def _grid(
    x: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0
) -> tuple[Array, Array]:
    """The scale and the zero point, shaped to broadcast to `x`."""

    def shaped(array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        if block:
            return array.take(np.arange(x.shape[axis]) // block, axis)
        if array.ndim > 1:
            return array
        return array.reshape(-1, *(1,) * (x.rank - 1 - checked_axis(axis, x.rank)))

    zeros = fixed(zero, "zero point").array if zero else np.zeros((), np.int64)
    return shaped(fixed(scale, "scale").array), shaped(zeros)


def _reals(site: Site, x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    return codes.decode(site.b, x, *_grid(x, scale, zero, axis))


def _codes(site: Site, x: Value, scale: Value, zero: Value | None) -> Value:
    """Quantize a QOperator's result to the type of its zero point, or else of its input."""
    dtype = (site.type_of(zero) if zero else None) or next(filter(None, site.types), _BYTE)
    return codes.encode(site.b, x, *_grid(x, scale, zero), Levels(dtype.lo, dtype.hi))


@rule("QuantizeLinear")
@rule("QuantizeLinear", domain=MICROSOFT)
def _quantize(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Value:
    if output_dtype:
        check_numeric(output_dtype)
    dtype = (site.type_of(zero) if zero else INTEGER_TYPES.get(output_dtype)) or _BYTE
    grid = _grid(x, scale, zero, axis, block_size)
    return codes.encode(site.b, x, *grid, Levels(dtype.lo, dtype.hi))


@rule("DequantizeLinear", keeps_codes=True)
@rule("DequantizeLinear", domain=MICROSOFT, keeps_codes=True)
def _dequantize(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    return codes.decode(site.b, x, *_grid(x, scale, zero, axis, block_size))


def _bias(site: Site, bias: Value | None, *factors: Array | float) -> Value | None:
    step = np.prod(np.broadcast_arrays(*map(np.ravel, factors)), 0, np.float64)
    return codes.decode(site.b, bias, step, 0) if bias else None


def _like(
    name: str, *names: str, domain: str = MICROSOFT, **more: tuple[Any, ...]
) -> Callable[..., Any]:
    """Enter a QOperator that has the attributes of the float op `name`, and `more`."""
    attributes = RULES[STANDARD, name].attributes | more
    return rule(*names, domain=domain, keeps_codes=True, attributes=attributes)


@_like("Conv", "QLinearConv", domain=STANDARD)
def _conv(site: Site, *inputs: Any, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = _padded(inputs, 9)
    bias = _bias(site, bias, fixed(x_scale, "scale").array, fixed(w_scale, "scale").array)
    operands = _reals(site, x, x_scale, x_zero), _reals(site, w, w_scale, w_zero, 0), bias
    return _codes(site, layers.conv(site, *operands, **attributes), y_scale, y_zero)


@rule("QLinearMatMul", keeps_codes=True)
def _matmul(site: Site, *inputs: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs
    operands = _reals(site, x, x_scale, x_zero, -2), _reals(site, w, w_scale, w_zero, -1)
    return _codes(site, layers.matmul(site, *operands), y_scale, y_zero)


@rule("QGemm", domain=MICROSOFT, keeps_codes=True)
def _gemm(site: Site, *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = _padded(inputs, 9)
    scale = Const(fixed(w_scale, "scale").array * np.float32(alpha))
    bias = _bias(site, bias, fixed(x_scale, "scale").array, scale.array)
    operands = _reals(site, x, x_scale, x_zero), _reals(site, w, scale, w_zero, 1 - transB), bias
    result = layers.gemm(site, *operands, transA=transA, transB=transB)
    return _codes(site, result, y_scale, y_zero) if y_scale else result


_ONE = Const(np.ones((), np.float32))


@_like("Conv", "ConvInteger", domain=STANDARD)
def _conv_integer(site: Site, *inputs: Any, **attributes: Any) -> Value:
    x, w, x_zero, w_zero = _padded(inputs, 4)
    operands = _reals(site, x, _ONE, x_zero), _reals(site, w, _ONE, w_zero, 0)
    return layers.conv(site, *operands, **attributes)


@rule("MatMulInteger")
def _matmul_integer(
    site: Site, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return layers.matmul(site, _reals(site, x, _ONE, x_zero, -2), _reals(site, w, _ONE, w_zero, -1))


def _binary(function: Callable[..., Value]) -> Callable[..., Value]:
    def lower(site: Site, *inputs: Any) -> Value:
        result = function(site.b, _reals(site, *inputs[:3]), _reals(site, *inputs[3:6]))
        return _codes(site, result, *_padded(inputs[6:], 2))

    return lower


rule("QLinearAdd", domain=MICROSOFT, keeps_codes=True)(_binary(elementwise.add))
rule("QLinearMul", domain=MICROSOFT, keeps_codes=True)(_binary(elementwise.mul))


def _unary(name: str) -> Callable[..., Value]:
    def lower(
        site: Site, *inputs: Any, channels_last: int = 0, opset: int = 0, **rest: Any
    ) -> Value:
        x = _reals(site, *inputs[:3])
        x = movement.move_axis(site.b, x, -1, 1) if channels_last else x
        y: Any = RULES[STANDARD, name].function(site.at_opset(opset), x, **rest)
        y = movement.move_axis(site.b, y, 1, -1) if channels_last else y
        return _codes(site, y, *_padded(inputs[3:], 2))

    return lower


for _name in ("AveragePool", "GlobalAveragePool"):
    _like(_name, f"QLinear{_name}", channels_last=(0, 1))(_unary(_name))
for _name in ("LeakyRelu", "Sigmoid"):
    _like(_name, f"QLinear{_name}")(_unary(_name))
_like("Softmax", "QLinearSoftmax", opset=())(_unary("Softmax"))


@rule("QLinearConcat", domain=MICROSOFT, keeps_codes=True)
def _concat(site: Site, y_scale: Value, y_zero: Value, *inputs: Any, axis: int) -> Value:
    parts = [_reals(site, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _codes(site, movement.concat(site.b, parts, axis), y_scale, y_zero)


@rule("QLinearWhere", domain=MICROSOFT, keeps_codes=True)
def _where(site: Site, condition: Value, *inputs: Any) -> Value:
    chosen, other = _reals(site, *inputs[:3]), _reals(site, *inputs[3:6])
    return _codes(site, logic.where(site.b, condition, chosen, other), *inputs[6:])
