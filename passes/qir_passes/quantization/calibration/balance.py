"""Widening some channels' ranges for the sake of the weights that absorb their steps.

Tight ranges can leave a filter with a few huge weights, which set its step, among many that round
to little. The narrower the weights, the more of the activations' precision is worth giving up.
"""

from collections.abc import Mapping

import numpy as np

from qir.ir import Floats, Node, constant_reals

_NORM = 4  # a smooth stand-in for a filter's largest weight
_VARIANCE = 0.003  # of a typical channel, over its range squared, less what feedback cancels
_TRIALS = np.linspace(0, 1, 11)


def widening(
    span: Floats,
    variance: Floats,
    bits: int,
    readers: Mapping[Node, int],
    gains: Mapping[Node, Floats],
    gain: Floats,
) -> Floats:
    """A factor, from 1 up, for the range of each channel of a tensor with noise `gain`.

    `readers` are the layers that mix its channels, with the bits of their weights.
    """
    span = np.maximum(span, 1e-6 * span.max())
    # How much of its range each channel uses, which is what its weights' errors are multiplied by.
    use = np.clip(np.nan_to_num(variance / span**2), 1e-9, 1)
    use = use / use.mean() + 0.05
    # What each filter makes of each channel at full scale, and how much the filter's step costs.
    peaks = np.vstack([_peaks(layer) for layer in readers]) * span
    largest = np.maximum(peaks.max(1), 1e-30)
    powers = (peaks / largest[:, None]) ** _NORM
    cost = largest**2 * np.concatenate(
        [
            gains[x] * (x.inputs[1].type.size / len(gains[x]) / len(span)) / 4.0 ** (b - 1)
            for x, b in readers.items()
        ]
    )

    def steps(factors: Floats) -> Floats:
        return np.asarray(np.maximum(powers @ factors**_NORM, 1e-30) ** (1 / _NORM))

    def noise(factors: Floats) -> float:
        of_weights = (cost @ steps(factors) ** 2) * (_VARIANCE * use / factors**2).sum()
        return float(of_weights + gain @ (span * factors) ** 2 / 4.0**bits)

    # The factors that are best for the weights alone, up to a scale, solve a fixed point.
    ideal = np.ones(len(span))
    for _ in range(4):
        pull = (cost * steps(ideal) ** (2 - _NORM)) @ powers / use
        ideal = np.maximum(pull / max(pull.max(), 1e-300), 1e-12) ** (-1 / (_NORM + 2))
    trials = [np.maximum(ideal / scale, 1) for scale in np.quantile(ideal, _TRIALS)[::-1]]
    return np.asarray(trials[int(np.argmin([noise(factors) for factors in trials]))])


def _peaks(layer: Node) -> Floats:
    weights = np.abs(constant_reals(layer.inputs[1], np.float32))
    return np.asarray(weights.reshape(len(weights), -1, weights.shape[-1]).max(1), np.float64)
