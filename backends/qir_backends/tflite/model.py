"""A TFLite model under construction: its tensors and its operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qir import tflite_schema as schema
from qir.ir import Array, Shape
from qir_backends.tflite.flatbuffer import Table

LEAST, GREATEST = -128, 127
_CODES = {name: code for code, name in schema.OPERATORS.items()}
_TYPES = {name.lower(): code for code, name in schema.TENSOR_TYPES.items()}
# The version of each operator that first took int8. For those not listed, it is 2.
_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4}
_VERSIONS |= dict.fromkeys(("RESHAPE", "HARD_SWISH", "PRELU", "ELU"), 1)


class Grid(NamedTuple):
    """What the int8 elements of a tensor mean: `(stored - zero) * scale`."""

    scale: float
    zero: int

    @staticmethod
    def covering(lo: float, hi: float) -> Grid:
        lo, hi = min(lo, 0), max(hi, 0)
        scale = (hi - lo) / (GREATEST - LEAST) or 1.0
        return Grid(scale, LEAST - round(lo / scale))

    @property
    def reach(self) -> Array:
        return np.array([(end - self.zero) * self.scale for end in (LEAST, GREATEST)])

    def stored(self, reals: ArrayLike) -> Array:
        steps = np.rint(np.divide(reals, self.scale))
        return np.asarray((steps + self.zero).clip(LEAST, GREATEST), np.int8)


@dataclass(frozen=True)
class Tensor:
    """An int8 activation. Its shape lacks the batch axis, whose length is 1.

    A reshape is written only when an operator needs it, so the shape need not be its node's.
    """

    index: int
    shape: Shape
    grid: Grid
    limits: tuple[int, int] = (LEAST, GREATEST)  # of what it stores


class Model:
    def __init__(self) -> None:
        self.scope = ""  # the layer that names the next tensors
        self._tensors: list[dict[str, Any]] = []
        self._buffers = [Table(schema.BUFFER)]  # the first is empty, for tensors with no data
        self._codes: dict[tuple[str, int], int] = {}
        self._operators: list[Table] = []
        self._reshaped: dict[tuple[int, Shape], Tensor] = {}

    def tensor(self, shape: Shape, grid: Grid) -> Tensor:
        index = self._declare(self.scope, (1, *shape), "int8", 0, [grid.scale], [grid.zero])
        return Tensor(index, shape, grid)

    def constant(self, array: Array, scales: ArrayLike = (), zero: int = 0, axis: int = 0) -> int:
        data = np.frombuffer(array.astype(array.dtype.newbyteorder("<")).tobytes(), np.uint8)
        self._buffers.append(Table(schema.BUFFER, data=data))
        buffer, zeros = len(self._buffers) - 1, [zero] * np.size(scales)
        name = f"{self.scope}/constant{buffer}"
        return self._declare(name, array.shape, array.dtype.name, buffer, scales, zeros, axis)

    def integers(self, values: ArrayLike) -> int:
        return self.constant(np.array(values, np.int32))

    def _declare(
        self,
        name: str,
        shape: Shape,
        dtype: str,
        buffer: int,
        scales: ArrayLike,
        zeros: Sequence[int],
        axis: int = 0,
    ) -> int:
        meaning = Table(
            schema.QUANTIZATION, scale=scales, zero_point=zeros, quantized_dimension=axis
        )
        self._tensors.append(
            {"name": name, "shape": shape, "type": _TYPES[dtype], "buffer": buffer}
            | {"quantization": meaning if zeros else None}
        )
        return len(self._tensors) - 1

    def apply(
        self,
        kind: str,
        operands: Sequence[Tensor | int],
        shape: Shape,
        grid: Grid,
        version: int | None = None,
        **options: Any,
    ) -> Tensor:
        """Add an operator, and return its result."""
        result, (member, declaration) = self.tensor(shape, grid), schema.OPTIONS.get(kind, (0, ""))
        code = kind, version or _VERSIONS.get(kind, 2)
        self._operators.append(
            Table(
                schema.OPERATOR,
                opcode_index=self._codes.setdefault(code, len(self._codes)),
                inputs=[x.index if isinstance(x, Tensor) else x for x in operands],
                outputs=[result.index],
                builtin_options_type=member,
                builtin_options=Table(declaration, **options) if member else None,
            )
        )
        return result

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape != shape and (x.index, shape) not in self._reshaped:
            self._reshaped[x.index, shape] = self.copy(x, shape)
        return replace(self._reshaped.get((x.index, shape), x), limits=x.limits)

    def requantized(self, x: Tensor, grid: Grid) -> Tensor:
        is_same = x.grid.zero == grid.zero and np.isclose(x.grid.scale, grid.scale, 1e-6, 0)
        return x if is_same else self.apply("QUANTIZE", [x], x.shape, grid)

    def clamped(self, x: Tensor, lo: int, hi: int) -> Tensor:
        if x.limits[0] < lo:
            x = replace(self._bounded("MAXIMUM", x, lo), limits=(lo, x.limits[1]))
        if x.limits[1] > hi:
            x = replace(self._bounded("MINIMUM", x, hi), limits=(x.limits[0], hi))
        return x

    def _bounded(self, kind: str, x: Tensor, limit: int) -> Tensor:
        bound = self.constant(np.array([limit], np.int8), [x.grid.scale], x.grid.zero)
        return self.apply(kind, [x, bound], x.shape, x.grid)

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        axes = self.integers([0, *(axis + 1 for axis in order)])
        return self.apply("TRANSPOSE", [x, axes], tuple(x.shape[axis] for axis in order), x.grid)

    def copy(self, x: Tensor, shape: Shape) -> Tensor:
        whole = (1, *shape)
        return self.apply("RESHAPE", [x, self.integers(whole)], shape, x.grid, new_shape=whole)

    def serialized(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
        # A tensor has one name, so one that is an input or an output already is copied.
        edges = [*inputs.values()]
        for x in outputs.values():
            edges.append(self.copy(x, x.shape) if x.index in [y.index for y in edges] else x)
        names = {*inputs, *outputs}
        for index, tensor in enumerate(self._tensors):
            while tensor["name"] in names:
                tensor["name"] += f"_{index}"
            names.add(tensor["name"])
        for name, x in zip([*inputs, *outputs], edges, strict=True):
            self._tensors[x.index]["name"] = name
        graph = Table(
            schema.SUBGRAPH,
            tensors=[Table(schema.TENSOR, **tensor) for tensor in self._tensors],
            inputs=[x.index for x in edges[: len(inputs)]],
            outputs=[x.index for x in edges[len(inputs) :]],
            operators=self._operators,
        )
        codes = [
            Table(
                schema.OPERATOR_CODE,
                deprecated_builtin_code=min(_CODES[kind], 127),
                builtin_code=_CODES[kind],
                version=version,
            )
            for kind, version in self._codes
        ]
        contents = {"operator_codes": codes, "subgraphs": [graph], "buffers": self._buffers}
        return Table(schema.MODEL, version=3, description="qir", **contents).serialized(b"TFL3")
