"""Float weights that are really a scale per filter times small integers."""

import numpy as np

from qir import Trait, ops
from qir.ir import BIPOLAR, Array, DType, Form, Graph, Node
from qir_frontends.builder.idioms.matching import TOLERANCE

_MOST_LEVELS = 255  # the largest integer looked for, in a model that has quantizers
_FEW_LEVELS = 16  # and in a model that has none
_EVIDENCE = 256  # how many weights must be unexplained by chance or symmetry in such a model
_PROBE = 32  # the weights of a filter that candidate steps are tried on first


def _misfit(ratios: Array) -> Array:
    """Whether each row of weights, in steps, is not whole numbers up to float32 rounding."""
    slack = 2 * TOLERANCE * np.abs(ratios).max(-1, keepdims=True)
    return np.asarray((np.abs(ratios - np.rint(ratios)) > slack).any(-1))


def _step(weights: Array, most: int) -> float | None:
    """The largest step of which all `weights` are multiples, by at most `most`."""
    peak = float(np.abs(weights).max())
    if peak == 0 or not np.isfinite(peak):
        return None if peak else 0.0
    steps = peak / np.arange(1, most + 1)
    likely = steps[~_misfit(np.append(weights[:_PROBE], peak) / steps[:, None])]
    return next((step for step in likely if not _misfit(weights / step)), None)


def _steps(filters: Array, most: int) -> Array | None:
    """One step for the layer or, if that takes fewer levels, one for each filter."""
    steps = np.zeros(len(filters))
    for i, weights in enumerate(filters):
        if (step := _step(weights.astype(np.float64), most)) is None:
            return None
        steps[i] = step
    if not steps.any():
        return None
    steps[steps == 0] = steps[steps > 0].min()
    shared = _step(np.append(steps, np.abs(filters).max()), most)
    peaks = np.abs(filters).max(1)
    if shared and np.rint(peaks.max() / shared) <= np.rint(peaks / steps).max():
        return np.full(len(filters), shared)
    # A short filter fits many steps by chance; it is evidence only with a shared one.
    if filters.shape[1] < 4 and (filters.shape[1] == 1 or (peaks > 1.5 * steps).any()):
        return np.full(len(filters), shared) if shared else None
    return steps


def _is_unmistakable(levels: Array) -> bool:
    """Whether these look trained: constant, one-hot and identity filters are small integers too."""
    varied = (levels.min(1) < 0) & (levels.max(1) > 0) & (np.count_nonzero(levels, 1) >= 4)
    distinct = np.unique(levels[varied], axis=0)
    return bool(distinct.size >= _EVIDENCE and 2 * varied.sum() > len(levels))


def find_integer_weights(graph: Graph) -> None:
    quantized = any(node.op.form is Form.QUANTIZER for node in graph.nodes)
    layers = [node for node in graph.nodes if node.has(Trait.WEIGHTED)]
    found: dict[Node, tuple[Array, Array]] = {}
    for weights in {layer.inputs[1]: None for layer in layers}:
        if weights.is_float and isinstance(weights.op, ops.Constant):
            filters = weights.op.stored.reshape(weights.shape[0], -1)
            steps = _steps(filters, _MOST_LEVELS if quantized else _FEW_LEVELS)
            if steps is not None:
                found[weights] = np.rint(filters / steps[:, None]).astype(np.int16), steps
    if not quantized:
        # One odd layer does not make a model few-bit: such layers must hold most of its weights.
        sure = sum(levels.size for levels, _ in found.values() if _is_unmistakable(levels))
        if 2 * sure <= sum(layer.inputs[1].type.size for layer in layers):
            return
    for weights, (levels, steps) in found.items():
        dtype = DType.holding(int(levels.min()), int(levels.max()))
        dtype = BIPOLAR if (np.abs(levels) == 1).all() else dtype
        step = steps.reshape(-1, *(1,) * (len(weights.shape) - 1))
        stored = levels.reshape(weights.shape)
        graph.substitute(weights, graph.constant(stored, dtype=dtype, step=step))
