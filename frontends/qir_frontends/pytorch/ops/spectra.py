"""Fourier transforms, and the ops that take complex tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qir.errors import ModelError, UnsupportedError
from qir_frontends.builder import Builder, Value, movement, spectra
from qir_frontends.builder.spectra import Complex
from qir_frontends.builder.values import checked_axis, checked_size, fixed
from qir_frontends.pytorch.memory import MAYBE_VIEWS, SAME, VIEWS
from qir_frontends.pytorch.table import rule

# The power of the length that a forward transform is divided by, by `norm` or by its number.
_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1, 0: 0, 1: 0.5, 2: 1}
_OWN_RULES = {
    f"aten.{op}" for op in ("stft", "fft_fft", "fft_irfft", "real", "imag", "view_as_real")
}
_ON_EACH_PART = {*VIEWS, *MAYBE_VIEWS, *SAME, "aten.clone", "aten.neg", "aten.mul", "aten.div"}


def on_complex(op: str, function: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
    """The rule `function`, made fit for `given` arguments of which some may be complex."""

    def apply(b: Builder, *args: Any, **kwargs: Any) -> Any:
        z, *rest = args[::-1] if op == "aten.mul" and isinstance(args[1], Complex) else args
        if op == "aten.abs":
            return spectra.magnitude(b, z)
        if op not in _ON_EACH_PART or any(isinstance(x, Complex) for x in rest):
            raise UnsupportedError("it is not covered for complex numbers; use view_as_real")
        real, imaginary = (function(b, part, *rest, **kwargs) for part in z)
        is_split = isinstance(real, list)
        return list(map(Complex, real, imaginary)) if is_split else Complex(real, imaginary)

    is_complex = any(isinstance(x, Complex) for x in given)
    return apply if is_complex and op not in _OWN_RULES else function


@rule("stft")
def _stft(
    b: Builder,
    x: Value | Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Value | Complex:
    """`torch.stft` pads a centred signal before it calls this."""
    if align_to_window or not isinstance(normalized, bool) or isinstance(onesided, str):
        raise UnsupportedError("this form of it is not covered; call torch.stft")
    weights = (
        fixed(window, "window").array if window else np.ones(checked_size([win_length or n_fft]))
    )
    if (spare := n_fft - len(weights)) < 0:
        raise ModelError(f"its window is longer than n_fft, {n_fft}")
    checked_size([n_fft])
    weights = np.pad(weights, (spare // 2, spare - spare // 2)) / n_fft ** (0.5 * normalized)
    onesided = not isinstance(x, Complex) if onesided is None else onesided
    z = spectra.stft(b, x, weights, hop_length or n_fft // 4, onesided=onesided)
    z = z.each(lambda part: movement.move_axis(b, part, -1, -2))
    return z if return_complex or isinstance(x, Complex) else spectra.as_pairs(b, z)


def _forward(onesided: bool) -> Callable[..., Complex]:
    def transform(
        b: Builder, x: Value | Complex, n: int | None = None, dim: int = -1, norm: Any = None
    ) -> Complex:
        size = n or (x.real if isinstance(x, Complex) else x).shape[dim]
        return spectra.dft(b, x, dim, size, onesided=onesided, scale=size ** -_NORMS[norm])

    return transform


rule("fft_rfft")(_forward(onesided=True))
rule("fft_fft")(_forward(onesided=False))


@rule("_fft_r2c")
def _real_to_complex(
    b: Builder, x: Value, dim: Sequence[int], norm: int, onesided: bool
) -> Complex:
    if len(dim) != 1:
        raise UnsupportedError("it is covered along one axis")
    return _forward(onesided)(b, x, None, dim[0], norm)


@rule("fft_irfft")
def _irfft(b: Builder, z: Complex, n: int | None = None, dim: int = -1, norm: Any = None) -> Value:
    size = n or 2 * (z.real.shape[dim] - 1)
    return spectra.inverse_real_dft(b, z, dim, size, size ** (_NORMS[norm] - 1))


@rule("unfold")
def _unfold(b: Builder, x: Value, dimension: int, size: int, step: int) -> Value:
    axis = checked_axis(dimension, x.rank)
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    checked_size([len(starts), size])
    frames = movement.take(b, x, axis, (starts[:, None] + np.arange(size)).ravel())
    shape = (*x.shape[:axis], len(starts), size, *x.shape[axis + 1 :])
    return movement.move_axis(b, movement.reshape(frames, shape), axis + 1, -1)


rule("real")(lambda b, z: z.real if isinstance(z, Complex) else z)
rule("imag")(lambda b, z: z.imaginary)
rule("complex")(lambda b, real, imag: Complex(real, imag))
rule("view_as_real")(spectra.as_pairs)
rule("view_as_complex")(spectra.from_pairs)
