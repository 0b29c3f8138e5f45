"""Element types and tensor types."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from qir.errors import GraphError
from qir.ir.arrays import Array, Floats, Ints, Shape, broadcasts_to, collapsed, frozen

MAX_ELEMENTS = 2**31 - 1
MAX_RANK = 16


@dataclass(frozen=True)
class DType:
    """`f32`, a signed or unsigned integer of any width (`i4`, `u2`), or `bipolar` (-1 or +1)."""

    kind: Literal["f", "i", "u", "bipolar"]
    bits: int

    @staticmethod
    def parse(name: str) -> DType:
        if name in ("f32", "bipolar"):
            return F32 if name == "f32" else BIPOLAR
        if found := re.fullmatch(r"([iu])([1-9][0-9]?)", name):
            dtype = DType.integer(int(found[2]), signed=found[1] == "i")
            if dtype.hi < 2**63:
                return dtype
        raise GraphError(f"unknown type {name!r}; choose from f32, bipolar, i1 to i64, u1 to u63")

    @staticmethod
    def integer(bits: int, *, signed: bool) -> DType:
        return DType("i" if signed else "u", bits)

    @staticmethod
    def holding(lo: int, hi: int) -> DType:
        """The narrowest integer type that holds `lo` to `hi`."""
        if lo >= 0:
            return DType("u", max(hi.bit_length(), 1))
        return DType("i", max(~lo, hi).bit_length() + 1)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def signed(self) -> bool:
        return self.kind != "u"

    @property
    def lo(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def hi(self) -> int:
        return 1 if self.kind == "bipolar" else self.lo + (1 << self.bits) - 1

    @property
    def storage(self) -> np.dtype[Any]:
        """The narrowest NumPy type that holds this one."""
        if self.is_float:
            return np.dtype(np.float32)
        size = next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)
        return np.dtype(f"{'i' if self.signed or size == 8 else 'u'}{size}")

    def holds(self, lo: int, hi: int) -> bool:
        return self.lo <= lo and hi <= self.hi

    def __str__(self) -> str:
        return self.kind if self.kind == "bipolar" else f"{self.kind}{self.bits}"


F32 = DType("f", 32)
BIPOLAR = DType("bipolar", 1)
I32 = DType("i", 32)
I64 = DType("i", 64)

_ONE = frozen(1.0)
_ZERO = frozen(0, np.int64)


@dataclass(frozen=True, eq=False)
class TensorType:
    """The type of one sample: the batch axis is in no shape, and no op's `axis` counts it.

    An integer *value* `v` means the real number `v * step` and is *stored* as `v + zero`, which
    is what must fit `dtype`. Ops compute on values. `step` (positive) and `zero` broadcast to
    `shape`: a scalar is per tensor, and a vector is per channel, channels being the last axis.
    """

    dtype: DType
    shape: Shape
    step: Floats = field(default_factory=lambda: _ONE)
    zero: Ints = field(default_factory=lambda: _ZERO)

    def __post_init__(self) -> None:
        shape = tuple(map(int, self.shape))
        object.__setattr__(self, "shape", shape)
        if len(shape) > MAX_RANK or min(shape, default=1) < 1 or self.size > MAX_ELEMENTS:
            raise GraphError(
                f"shape {list(shape[: MAX_RANK + 1])} is outside the limits: "
                f"1 to {MAX_ELEMENTS} elements, on at most {MAX_RANK} axes"
            )
        for name, default in (("step", _ONE), ("zero", _ZERO)):
            if (given := getattr(self, name)) is not default:
                array = frozen(collapsed(np.asarray(given)), default.dtype)
                if not broadcasts_to(array.shape, shape):
                    raise GraphError(
                        f"a {name} of shape {list(array.shape)} does not broadcast to {list(shape)}"
                    )
                object.__setattr__(self, name, array)
        if self.step is not _ONE and not (np.isfinite(self.step) & (self.step > 0)).all():
            raise GraphError("a step must be positive and finite")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    def with_shape(self, shape: Shape) -> TensorType:
        return replace(self, shape=shape)

    def real(self, values: Array, dtype: type[np.floating[Any]] = np.float32) -> Array:
        """The real numbers that `values` of this type mean."""
        if self.is_float:
            return values.astype(dtype, copy=False)
        return np.multiply(values, self.step.astype(dtype), dtype=dtype)

    def stored(self, values: Array) -> Array:
        """`values` as they lie in memory."""
        shifted = values + self.zero if self.zero.any() else values
        return shifted.astype(self.dtype.storage, copy=False)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorType)
            and (self.dtype, self.shape) == (other.dtype, other.shape)
            and (self.step is other.step or np.array_equal(self.step, other.step))
            and (self.zero is other.zero or np.array_equal(self.zero, other.zero))
        )

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"
