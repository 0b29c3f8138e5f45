"""What the idioms share."""

import numpy as np

from qir import Trait, ops
from qir.ir import Array, Node

# Constants went through float32, perhaps more than once.
TOLERANCE = 1e-6


def scaling(node: Node) -> tuple[Array, Array] | None:
    """The scale and the shift of an affine op, but for a batch norm, which stays a layer."""
    is_arithmetic = node.has(Trait.AFFINE) and not isinstance(node.op, ops.BatchNorm)
    return node.op.affine(node) if is_arithmetic else None


def snapped(array: Array) -> Array:
    """Undo the error that taking a reciprocal twice leaves in a float32 constant."""
    single = np.asarray(array, np.float32).astype(np.float64)
    return single if close(single, array, 1e-14) else array


def close(a: Array | float, b: Array | float, tolerance: float = TOLERANCE) -> bool:
    return bool(np.all(np.abs(a - b) <= tolerance * np.maximum(np.abs(a), np.abs(b))))
