"""What the rule for an operator is given, besides its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from qir.errors import ModelError, UnsupportedError
from qir.integer_forms import Grid
from qir_frontends.builder import Builder, Value, movement
from qir_frontends.builder.layers import Window
from qir_frontends.tflite.model import Operator

Rule: TypeAlias = Callable[..., Value]  # from a site and the operands

_SAME = 0
# By the schema's ActivationFunctionType: none, ReLU, ReLU from -1 to 1, ReLU6.
_CLAMPS = {0: (-np.inf, np.inf), 1: (0.0, np.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}


@dataclass(frozen=True)
class Site:
    b: Builder
    operator: Operator

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    @property
    def clamp(self) -> tuple[float, float]:
        """The reals that the fused activation keeps."""
        if (clamp := _CLAMPS.get(self.option("fused_activation_function"))) is None:
            raise UnsupportedError("of fused activations, only the ReLUs are covered")
        return clamp

    def grid(self, clamp: tuple[float, float] | None = None) -> Grid:
        """The integers of the result, within `clamp` or else the fused activation's."""
        if (grid := self.operator.outputs[0].grid) is None:
            raise ModelError("its result has no scale")
        steps = np.divide(clamp or self.clamp, grid.step, dtype=np.float32)
        lo, hi = replace(grid, step=np.ones(())).stored(steps).tolist()
        whole = grid.dtype.lo, grid.dtype.hi
        return replace(grid, lo=None if lo == whole[0] else lo, hi=None if hi == whole[1] else hi)

    def window(self, size: Sequence[int], lengths: Sequence[int]) -> Window:
        """How a kernel of `size` slides over an image of these `lengths`."""
        strides = self.option("stride_h", 1), self.option("stride_w", 1)
        dilations = self.option("dilation_h_factor", 1), self.option("dilation_w_factor", 1)
        window = Window(size, strides, dilations)
        return window.same(lengths) if self.option("padding") == _SAME else window

    def pool_window(self, x: Value) -> Window:
        return self.window(
            (self.option("filter_height"), self.option("filter_width")), x.shape[1:3]
        )

    def on_planes(self, x: Value, layer: Callable[[Value], Value]) -> Value:
        """Apply a layer of the builder, which wants channels first."""
        planes = movement.transpose(self.b, x, (0, 3, 1, 2))
        return movement.transpose(self.b, layer(planes), (0, 2, 3, 1))
