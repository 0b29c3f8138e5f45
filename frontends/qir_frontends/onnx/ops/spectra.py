"""Fourier transforms. The last axis of a signal holds its real part, and perhaps its imaginary."""

from typing import Literal

import numpy as np

from qir.errors import ModelError
from qir_frontends.builder import Value, movement, spectra
from qir_frontends.builder.values import checked_size, fixed, integers
from qir_frontends.onnx.table import Site, rule


def _signal(site: Site, x: Value) -> Value | spectra.Complex:
    return movement.squeeze(x, [-1]) if x.shape[-1] == 1 else spectra.from_pairs(site.b, x)


@rule("STFT")
def _stft(
    site: Site,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: Literal[0, 1] = 1,
) -> Value:
    (hop,) = integers(frame_step, "frame_step")
    sizes = integers(frame_length, "frame_length") if frame_length else signal.shape[1:2]
    weights = fixed(window, "window").array if window else np.ones(checked_size(sizes))
    if frame_length and weights.shape != sizes:
        raise ModelError(f"its window has {weights.size} elements, and its frames {sizes[0]}")
    x = _signal(site, signal) if signal.rank > 2 else signal
    return spectra.as_pairs(site.b, spectra.stft(site.b, x, weights, hop, onesided=bool(onesided)))


@rule("DFT")
def _dft(
    site: Site,
    x: Value,
    dft_length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int = 1,
    inverse: Literal[0, 1] = 0,
    onesided: Literal[0, 1] = 0,
) -> Value:
    if site.opset >= 20:
        (axis,) = integers(axis_input, "axis") if axis_input else (-2,)
    b, signal, axis = site.b, _signal(site, x), axis + x.rank * (axis < 0)
    size = integers(dft_length, "dft_length")[0] if dft_length else None
    if inverse and onesided:
        size = size or 2 * (x.shape[axis] - 1)
        real = spectra.inverse_real_dft(b, spectra.from_pairs(b, x), axis, size, 1 / size)
        return movement.unsqueeze(real, [-1])
    scale = 1 / (size or x.shape[axis]) if inverse else 1.0
    z = spectra.dft(
        b, signal, axis, size, onesided=bool(onesided), inverse=bool(inverse), scale=scale
    )
    return spectra.as_pairs(b, z)
