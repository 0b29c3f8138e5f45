"""The table of layers, which the terminal, JSON and the page share."""

from dataclasses import asdict
from typing import Any

from qir.report.fidelity import Measurements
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
    "clipped": ("clipped %", "Values beyond the range, which saturate"),
    "flash_bytes": ("flash", "Bytes of constants, weights included"),
    "arena_bytes": ("RAM", "Bytes of the arena in use while the layer runs"),
    "operations": ("ops", "Multiply-accumulates, or elements for a layer without weights"),
}


def layer_rows(summary: Summary, measured: Measurements | None) -> list[dict[str, Any]]:
    fidelity = measured.layers if measured else {}
    return [
        vars(layer) | (asdict(fidelity[layer.name]) if layer.name in fidelity else {})
        for layer in summary.layers
    ]


def cell(value: Any) -> str:
    """A figure or a name, as tables show it."""
    if isinstance(value, float):
        return "exact" if value == float("inf") else f"{value:,.{1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else f"{value:,}" if type(value) is int else printable(str(value))


def printable(text: str) -> str:
    """Names come from models, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
