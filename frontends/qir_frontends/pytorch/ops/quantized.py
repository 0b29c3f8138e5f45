"""Fake quantization, and the quantize and dequantize pairs of PT2E."""

from typing import Any

import numpy as np

from qir.ir import Array
from qir_frontends.builder import Builder, Value, codes
from qir_frontends.builder.elementwise import Operand
from qir_frontends.builder.quantizers import Levels, quantize
from qir_frontends.builder.values import checked_axis, const, fixed
from qir_frontends.pytorch.table import rule

_PT2E = "quantized_decomposed"


def _grid(x: Value, scale: Operand, zero: Operand | None, axis: int = 0) -> tuple[Array, Array]:
    """The scale and the zero point, shaped to broadcast to `x`."""
    arrays = [
        fixed(const(0 if v is None else v), "scale and zero point").array for v in (scale, zero)
    ]
    step, offset = (
        a.reshape(-1, *(1,) * (x.rank - 1 - checked_axis(axis, x.rank)))
        if a.size > 1
        else a.ravel()[0]
        for a in arrays
    )
    return np.asarray(step, np.float32), np.asarray(np.rint(offset))


@rule("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine_cachemask")
@rule("_fake_quantize_learnable_per_tensor_affine")
def _fake_quantize(
    b: Builder, x: Value, scale: Operand, zero: Operand, lo: int, hi: int, grad_factor: float = 1.0
) -> Value:
    return _fake_quantize_channels(b, x, scale, zero, 0, lo, hi)


@rule("fake_quantize_per_channel_affine", "fake_quantize_per_channel_affine_cachemask")
@rule("_fake_quantize_learnable_per_channel_affine")
def _fake_quantize_channels(
    b: Builder,
    x: Value,
    scale: Operand,
    zero: Operand,
    axis: int,
    lo: int,
    hi: int,
    grad_factor: float = 1.0,
) -> Value:
    step, offset = _grid(x, scale, zero, axis)
    return quantize(b, x, step, offset.clip(lo, hi), Levels(lo, hi))


rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")(
    lambda b, x, scale, zero, enabled, lo, hi: _fake_quantize(b, x, scale, zero, lo, hi)
)


@rule("quantize_per_channel", namespace=_PT2E)
def _quantize(
    b: Builder, x: Value, scale: Operand, zero: Operand, axis: int, lo: int, hi: int, dtype: str
) -> Value:
    return codes.encode(b, x, *_grid(x, scale, zero, axis), Levels(lo, hi))


@rule("dequantize_per_channel", namespace=_PT2E)
def _dequantize(
    b: Builder,
    x: Value,
    scale: Operand,
    zero: Operand | None,
    axis: int,
    *limits: Any,
    **types: Any,
) -> Value:
    return codes.decode(b, x, *_grid(x, scale, zero, axis))


rule("quantize_per_tensor", namespace=_PT2E)(
    lambda b, x, scale, zero, *rest: _quantize(b, x, scale, zero, 0, *rest)
)
rule("dequantize_per_tensor", namespace=_PT2E)(
    lambda b, x, scale, zero, *rest, **types: _dequantize(b, x, scale, zero, 0)
)
