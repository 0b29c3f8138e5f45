"""A TFLite model as plain objects."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qir.errors import ModelError, UnsupportedError
from qir.integer_forms import Grid
from qir.ir import Array, DType, Shape
from qir_frontends.builder import Const
from qir_frontends.builder.values import checked_size
from qir_frontends.tflite import storage


@dataclass(frozen=True)
class Blocks:
    """Blockwise quantization: each block of `shape` has its own scale, and perhaps zero point."""

    shape: Shape
    scales: TensorInfo
    zeros: TensorInfo | None


@dataclass(frozen=True, eq=False)
class TensorInfo:
    name: str  # made unique
    shape: Shape
    dynamic_axes: Shape  # whose lengths in `shape` are only stand-ins
    kind: str  # the schema's name for its type
    data: Array  # a constant's bytes
    scales: Array
    zeros: Array
    axis: int  # that several scales lie along
    is_state: bool
    sparsity: storage.Sparsity | None
    unread: tuple[str, ...]  # what else the file says of it, which may change its meaning
    blocks: Blocks | None = None

    @property
    def is_constant(self) -> bool:
        return bool(self.data.size or 0 in self.shape or self.sparsity) and not self.is_state

    def check_understood(self) -> None:
        if self.unread:
            raise UnsupportedError(f"tensors with {' and '.join(self.unread)} are not covered")
        if self.blocks and not self.is_constant:
            raise UnsupportedError("only constants may have a scale for each block")

    @property
    def dtype(self) -> DType | None:
        """None for floats."""
        if self.kind not in (*storage.FLOAT_BITS, *storage.INTEGER_TYPES):
            raise UnsupportedError(f"tensors of type {self.kind} are not covered")
        return storage.INTEGER_TYPES.get(self.kind)

    @property
    def grid(self) -> Grid | None:
        """What its integers mean, if it has a scale, or one for each channel."""
        if not (self.dtype and self.scales.size) or self.blocks:
            return None
        step, zero = self.scales.astype(np.float64), self.zeros if self.zeros.size else np.zeros(1)
        if self.is_constant:  # a filter of zeros may have a scale of 0
            step = np.where(step == 0, np.finfo(np.float32).tiny, step)
        if not (np.isfinite(step) & (step > 0)).all():
            raise ModelError(f"tensor {self.name!r} has a scale that is not a positive number")
        if not self.dtype.holds(int(zero.min()), int(zero.max())):
            raise ModelError(f"tensor {self.name!r} has a zero point outside {self.dtype}")
        if step.size > 1 and not self.is_constant:
            raise UnsupportedError("only constants may have a scale for each channel")
        # Old converters give a depthwise layer's bias the axis of its weights.
        along = (-1, *(1,) * (len(self.shape) - 1 - self.axis))
        step, zero = (a.reshape(along if a.size > 1 else ()) for a in (step, zero))
        return Grid(self.dtype, step, zero.astype(np.int64), rounding="half_away")

    def constant(self) -> Const:
        self.check_understood()
        dtype, grid = self.dtype, self.grid
        try:
            stored = self._stored()
            if self.blocks:
                return Const(self._scaled_by_blocks(stored, self.blocks), self.name)
        except ModelError as error:
            raise ModelError(f"tensor {self.name!r}: {error}") from None
        if grid:
            return Const(stored, self.name, grid.dtype, grid.step, grid.zero)
        return Const(stored if dtype else stored.astype(np.float32), self.name)

    def _stored(self) -> Array:
        if self.sparsity is None:
            return storage.elements(self.data, self.kind, math.prod(self.shape)).reshape(self.shape)
        places = self.sparsity.places(checked_size(self.shape))
        given = storage.elements(self.data, self.kind, len(places))
        dense = np.zeros(self.shape, given.dtype)
        dense.put(places, given)
        return dense

    def _scaled_by_blocks(self, stored: Array, blocks: Blocks) -> Array:
        scales, zeros = (
            storage.per_element(x.constant().array, blocks.shape, self.shape) if x else 0
            for x in (blocks.scales, blocks.zeros)
        )
        return np.asarray(np.subtract(stored, zeros, dtype=np.float32) * scales, np.float32)


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    inputs: list[TensorInfo | None]
    outputs: list[TensorInfo]
    options: Mapping[str, Any]  # by the schema's names
    custom_options: bytes
    unread: tuple[str, ...]

    def check_understood(self) -> None:
        if self.unread:
            raise UnsupportedError(f"operators with {' and '.join(self.unread)} are not covered")
        for x in filter(None, (*self.inputs, *self.outputs)):
            x.check_understood()


@dataclass(frozen=True)
class Subgraph:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: list[Operator]
