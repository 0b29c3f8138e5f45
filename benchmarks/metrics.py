"""How close a model's outputs are to the float model's, and to the labels."""

import numpy as np

from benchmarks.cache import Array


def sqnr(reference: Array, outputs: Array) -> float:
    """Signal to quantization noise over all outputs, in decibels; 3 dB is half the noise."""
    signal = reference.astype(np.float64)
    noise = outputs.reshape(signal.shape) - signal
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.sum(signal**2) / np.sum(noise**2)))


def top1(outputs: Array, labels: Array | None) -> float | None:
    """The percentage of samples whose largest output is the label; None without labels."""
    if labels is None:
        return None
    return float(100 * np.mean(outputs.reshape(len(labels), -1).argmax(axis=1) == labels))
