"""Quantizers for embedding tables, which are most of a small language model."""

from dataclasses import replace

import numpy as np

from qir.ir import I32, Array, DType, Graph, Node, Role, Trait, constant_reals
from qir.ops import Embedding, Input, Quantize
from qir_passes.quantization.grids import SMALLEST_STEP

# A table with fewer elements, such as that of token types, costs little at 16 bits, and its
# errors would be in every token.
_SMALL_TABLE = 4096
_ROWS_TRIED = 256  # on which the clipping of a table is chosen
_CLIPS = np.linspace(0.3, 1, 15)  # as parts of each row's largest element


def keep_indices_whole(graph: Graph) -> None:
    """Round indices that a model holds in floats, so that no calibrated step is put on them."""
    for node in graph.nodes:
        if isinstance(node.op, Embedding) and not node.is_constant and node.inputs[0].is_float:
            source, table = node.inputs
            while source.has(Trait.MOVES) and len(source.inputs) == 1:
                (source,) = source.inputs
            if isinstance(source.op, Input):
                graph.update(source, replace(source.op, range=None), dtype=I32)
            if node.inputs[0].is_float:
                with graph.parts_of(node.inputs[0]):
                    whole = graph.add(Quantize(), node.inputs[0], dtype=I32)
                graph.update(node, inputs=(whole, table))


def has_float_table(node: Node) -> bool:
    return isinstance(node.op, Embedding) and not node.is_constant and node.inputs[1].is_float


def quantize_table(graph: Graph, layer: Node, bits: int) -> None:
    """Give the table of `layer` a step for each row, since rows differ far more than channels."""
    indices, table = layer.inputs
    if table.type.size < _SMALL_TABLE:
        return
    dtype, rows = DType.integer(bits, signed=True), constant_reals(table, np.float32)
    peaks = np.maximum(rows.max(1, keepdims=True), -rows.min(1, keepdims=True))
    steps = np.maximum(peaks / dtype.hi, SMALLEST_STEP)
    some = slice(None, None, -(-len(rows) // _ROWS_TRIED))
    clip = min(_CLIPS, key=lambda clip: _error(rows[some] / steps[some], clip, dtype))
    quantizer = graph.add(Quantize(), table, name=f"{table.name}.q", dtype=dtype, step=steps * clip)
    graph.mark(quantizer, table.origin, Role.PLACED)
    graph.update(layer, inputs=(indices, quantizer))


def _error(values: Array, step: float, dtype: DType) -> float:
    return float(np.square(np.rint(values / step).clip(dtype.lo, dtype.hi) * step - values).sum())
