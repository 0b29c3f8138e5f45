"""Fake quantization, the quantize and dequantize pairs of PT2E, and torchao's scales."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Array
from qir_frontends.builder import Builder, Const, Value, codes
from qir_frontends.builder.elementwise import Operand
from qir_frontends.builder.quantizers import Levels, quantize
from qir_frontends.builder.values import checked_axis, const, fixed
from qir_frontends.pytorch.program import element_type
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


@rule("choose_qparams_affine", namespace="torchao")
def _choose_grid(
    b: Builder,
    x: Value,
    mapping: str,
    block: Sequence[int],
    dtype: str,
    lo: int | None = None,
    hi: int | None = None,
    eps: float | None = None,
    scale_dtype: str | None = None,
    zero_dtype: str | None = None,
    keepdim: bool = False,
) -> list[Value]:
    """torchao's scale and zero point for each block of weights, from its least and greatest."""
    if not isinstance(x, Const):
        raise UnsupportedError(
            "it picks a scale for each input, and a program has fixed ones; pass qir the module, "
            "whose activations it then calibrates"
        )
    if lo is None or hi is None:
        lo, hi = element_type(dtype).lo, element_type(dtype).hi
    counts = [length // size for length, size in zip(x.shape, block, strict=True)]
    blocks, within = x.array.reshape(np.ravel([counts, block], "F")), tuple(range(1, 2 * x.rank, 2))
    least, most = blocks.min(within, initial=0), blocks.max(within, initial=0)
    scale = {
        "ASYMMETRIC": (most - least) / (hi - lo),
        "SYMMETRIC": np.maximum(-least, most) / ((hi - lo) / 2),
        "SYMMETRIC_NO_CLIPPING_ERR": np.maximum(least / lo, most / hi),
    }[mapping].clip(np.finfo(np.float32).tiny if eps is None else eps)
    zero = np.full_like(scale, int((lo + hi + 1) / 2))
    if mapping == "ASYMMETRIC":
        zero = (lo - np.rint(least / scale)).clip(lo, hi)
    if scale_dtype in ("float16", "bfloat16"):
        raise UnsupportedError(f"scales of type {scale_dtype} are not covered")
    shape = [n for n, size in zip(counts, block, strict=True) if keepdim or n > 1 or size == 1]
    return [Const(array.reshape(shape)) for array in (scale, zero)]
