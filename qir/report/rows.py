"""The table of layers, which the terminal, JSON and the page share."""

from dataclasses import asdict
from typing import Any

from qir.accuracy import LayerErrors
from qir.summary import Summary

# For each key of a row: its heading, and what it means.
COLUMNS = {
    "name": ("layer", ""),
    "op": ("op", ""),
    "type": ("result", "The type and shape of one sample"),
    "weight_bits": ("W", "Bits of each weight"),
    "activation_bits": ("A", "Bits of what the layer reads, if it sums; else of its result"),
    "accumulator_bits": ("acc", "Bits that every partial sum is proven to fit"),
    "own_sqnr": ("own dB", "SQNR against the source's layers, given the same inputs"),
    "cumulative_sqnr": ("total dB", "SQNR against the source, with all earlier errors"),
    "error_share": ("error %", "This layer's share of the error at the outputs"),
    "cause": ("mostly", "What makes most of that: weights, rounding, clipping or arithmetic"),
    "clipped": ("clipped %", "Values beyond the range, which saturate"),
    "flash_bytes": ("flash", "Bytes of constants and weights, and an estimate of the code"),
    "arena_bytes": ("RAM", "Bytes of the arena in use while the layer runs"),
    "operations": ("ops", "Multiply-accumulates, or elements for a layer without weights"),
}


def layer_rows(summary: Summary, measured: LayerErrors | None) -> list[dict[str, Any]]:
    fidelity = measured.layers if measured else {}
    return [
        vars(layer) | (asdict(fidelity[layer.name]) if layer.name in fidelity else {})
        for layer in summary.layers
    ]
