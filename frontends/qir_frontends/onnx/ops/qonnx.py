"""QONNX's quantizers and channels-last layers, as Brevitas, QKeras and FINN export them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import qir_frontends.onnx.ops.layers  # noqa: F401  (enters the ops that are wrapped here)
from qir.errors import UnsupportedError
from qir.ir import Array, Rounding
from qir_frontends.builder import Value, movement, quantizers
from qir_frontends.builder.elementwise import scaled
from qir_frontends.builder.quantizers import Levels
from qir_frontends.builder.values import fixed
from qir_frontends.onnx.table import CHANNELS_LAST, QONNX, RULES, STANDARD, Site, rule

_ROUNDINGS: dict[str, Rounding] = {
    "ROUND": "half_even",
    "HALF_EVEN": "half_even",
    "HALF_UP": "half_away",
    "HALF_DOWN": "half_zero",
    "CEIL": "ceil",
    "FLOOR": "floor",
    "UP": "away",
    "DOWN": "zero",
    "ROUND_TO_ZERO": "zero",
}
_ROUNDINGS |= {name.lower(): rounding for name, rounding in _ROUNDINGS.items()}
_CHOICES = {"rounding_mode": tuple(_ROUNDINGS)}


def _bits(width: Array) -> int:
    if np.ptp(width) or width.flat[0] % 1:
        raise UnsupportedError("its bit width must be one whole number")
    return int(width.flat[0])


def _arrays(parameters: tuple[Value, ...]) -> list[Array]:
    return [fixed(x, "scale, zero point and width").array.astype(np.float32) for x in parameters]


@rule("Quant", "IntQuant", domain=QONNX, attributes=_CHOICES)
def _quant(
    site: Site,
    x: Value,
    *parameters: Value,
    signed: int = 1,
    narrow: int = 1,
    rounding_mode: str = "ROUND",
) -> Value:
    scale, zero, width = _arrays(parameters)
    if _bits(width) == 1 and signed:
        signs = quantizers.bipolar(site.b, scaled(site.b, x, shift=zero * scale), scale)
        return scaled(site.b, signs, shift=-zero * scale)
    levels = Levels.of(_bits(width), signed=bool(signed), narrow=bool(narrow))
    return quantizers.quantize_shifted(site.b, x, scale, zero, levels, _ROUNDINGS[rounding_mode])


@rule("Trunc", domain=QONNX, attributes=_CHOICES)
def _trunc(
    site: Site,
    x: Value,
    *parameters: Value,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> Value:
    scale, zero, given_width, *rest, width = _arrays(parameters)
    bits, rounding = _bits(width), _ROUNDINGS[rounding_mode]
    if rest:
        (step,) = rest
        shift = _bits(np.rint(np.log2(step / scale)))
        levels = Levels.of(bits, signed=bool(signed), narrow=bool(narrow))
        offset = zero / 2**shift
    else:
        # The first version keeps the scale, and clamps nothing: its input may be of either sign.
        step, shift, offset = scale, _bits(given_width) - bits, zero
        levels = Levels(Levels.of(bits, signed=True).lo, 2**bits - (rounding == "floor"))
    if np.ptp(zero):
        raise UnsupportedError("its zero point must be one number")
    y = quantizers.drop_bits(site.b, x, scale, zero.flat[0], shift, levels, rounding, step)
    return scaled(site.b, y, shift=-offset * step)


@rule("BipolarQuant", domain=QONNX)
def _bipolar_quant(site: Site, x: Value, scale: Value) -> Value:
    return quantizers.bipolar(site.b, x, fixed(scale, "scale").array)


@rule("MultiThreshold", domain=QONNX)
def _multi_threshold(
    site: Site,
    x: Value,
    thresholds: Value,
    *,
    out_dtype: str = "",
    out_scale: float = 1.0,
    out_bias: float = 0.0,
    data_layout: str = "",
) -> Value:
    # With no layout, qonnx takes three axes for channels last and any others for channels first.
    layout = data_layout or ("NWC" if x.rank == 3 else "NC")
    axis = min(layout.index("C"), x.rank - 1) if "C" in layout else 1
    counts = quantizers.count_thresholds(site.b, x, fixed(thresholds, "thresholds").array, axis)
    return scaled(site.b, counts, out_scale, out_bias)


def _with_channels_last(name: str, *names: str, domain: str = CHANNELS_LAST) -> None:
    """Enter the standard op `name`, for images and filters whose channels are the last axis."""
    standard = RULES[STANDARD, name]

    @rule(*names or [name], domain=domain, attributes=standard.attributes)
    def lower(site: Site, *inputs: Value, **attributes: Any) -> Value:
        moved = 2 if name == "Conv" else 1
        images = [movement.move_axis(site.b, x, -1, 1) for x in inputs[:moved]]
        y = standard.function(site, *images, *inputs[moved:], **attributes)
        return movement.move_axis(site.b, y[0] if isinstance(y, Sequence) else y, 1, -1)


for _name in ("BatchNormalization", "Conv", "MaxPool"):
    _with_channels_last(_name)
_with_channels_last("MaxPool", "MaxPoolNHWC", domain=QONNX)
