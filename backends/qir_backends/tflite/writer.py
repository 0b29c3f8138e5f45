"""The walk over a program whose integer ops have been raised to float ops between quantizers.

A TFLite operator is a float op together with the quantizer after it. So a rule is asked for a float
node on behalf of a `Result`, which says how that is to be scaled, stored and clamped.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qir import Graph, Node, Stage, Trait, ops
from qir.errors import UnsupportedError
from qir.ir import DType, Floats, Shape, collapsed, constant_reals
from qir_backends.onnx.raising import raised
from qir_backends.tflite.model import GREATEST, LEAST, Grid, Model, Tensor

_REMEDY = "compile the float model straight to the .tflite file, or with --target tflite"
_RELU, _RELU6 = 1, 3  # in the enum ActivationFunctionType


@dataclass(frozen=True, eq=False)
class Result:
    """How a value is wanted: on `grid`, stored within `limits`. With no grid, any will do."""

    model: Model
    grid: Grid | None = None
    limits: tuple[int, int] = (LEAST, GREATEST)
    # A scale and a shift per channel that are to be applied first. Only weights can absorb them.
    affine: tuple[Floats, Floats] = (np.ones(()), np.zeros(()))

    def needed_grid(self) -> Grid:
        if self.grid is None:
            raise refusal(self.model.scope, "keeps a result in more than 8 bits")
        return self.grid

    def fused(self, kind: str, operands: list[Any], shape: Shape, **options: Any) -> Tensor:
        """Add an operator that gives this result, and has a fused activation to clamp it with."""
        grid, (lo, hi) = self.needed_grid(), self.limits
        activation, limits = 0, (LEAST, GREATEST)
        if lo == grid.zero and hi == grid.stored(6) < GREATEST:
            activation, limits = _RELU6, (lo, hi)
        elif lo == grid.zero > LEAST:
            activation, limits = _RELU, (lo, GREATEST)
        options["fused_activation_function"] = activation
        return replace(self.model.apply(kind, operands, shape, grid, **options), limits=limits)


def refusal(layer: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"layer {layer!r} {reason}, which int8 TFLite cannot hold; {_REMEDY}")


class Writer:
    def __init__(self, program: Graph) -> None:
        if program.stage is not Stage.INTEGER:
            raise UnsupportedError(f"a .tflite file is written from an integer program; {_REMEDY}")
        if program.state:
            raise UnsupportedError("a model with state cannot be exported to TFLite; write it as C")
        self._graph = raised(program, for_kernels=True)
        self._model = Model()
        self._tensors: dict[Node, Tensor] = {}

    def write(self) -> bytes:
        graph, inputs = self._graph, {}
        for node in graph.live_nodes:
            if node.is_float or node.is_constant:
                continue
            self._model.scope = node.name
            if not isinstance(node.op, ops.Quantize):
                self._tensors[node] = self._apply(node, Result(self._model))
            elif (source := node.inputs[0]) in graph.inputs:
                tensor = self._model.tensor(node.shape, self._result_of(node).needed_grid())
                self._tensors[node] = inputs[source.name] = tensor
            else:
                self._tensors[node] = self._value(source, self._result_of(node))
        for unread in (x for x in graph.inputs if x.name not in inputs):
            inputs[unread.name] = self._model.tensor(unread.shape, Grid(1.0, 0))
        outputs = {
            name: self._model.reshaped(self._value(node, Result(self._model)), node.shape)
            for name, node in graph.outputs.items()
        }
        return self._model.serialized({x.name: inputs[x.name] for x in graph.inputs}, outputs)

    def _result_of(self, quantizer: Node[Any]) -> Result:
        kind = quantizer.type
        if kind.dtype.bits > 8:
            raise refusal(quantizer.origin, f"has {kind.dtype.bits} bits")
        if kind.step.ndim or kind.zero.ndim:
            raise refusal(quantizer.origin, "has a step for each channel")
        offset = 0 if kind.dtype.signed else LEAST
        lo, hi = quantizer.op.stored_limits(quantizer)
        grid = Grid(float(kind.step), int(kind.zero) + offset)
        return Result(self._model, grid, (lo + offset, hi + offset))

    def _value(self, node: Node, wanted: Result) -> Tensor:
        """A tensor that holds the reals of `node` as they are wanted."""
        while (ends := _clamp_of(node)) is not None:
            (node,) = node.variables
            if (inner := _clamp_of(node)) is not None:  # a maximum and a minimum are one clamp
                (node,), ends = node.variables, np.clip(inner, *ends)
            if wanted.grid is None and not np.isfinite(ends).all():
                x = self._value(node, wanted)
                return self._model.clamped(x, *map(int, x.grid.stored(ends)))
            grid = wanted.grid or Grid.covering(*ends)
            lo, hi = np.clip(grid.stored(ends), *wanted.limits).tolist()
            wanted = replace(wanted, grid=grid, limits=(lo, hi))
        gain, offset = np.ones(()), np.zeros(())
        while (affine := ops.channel_affine(node)) is not None:
            gain, offset = collapsed(gain * affine[0]), collapsed(gain * affine[1] + offset)
            (node,) = node.variables
        if node in self._tensors:
            x = self._tensors[node]
        elif node.has(Trait.WEIGHTED):
            return self._model.clamped(
                self._apply(node, replace(wanted, affine=(gain, offset))), *wanted.limits
            )
        elif _is_identity(gain, offset) or wanted.grid is None:
            x = self._apply(node, wanted)
        else:
            sources = [(end - offset) / np.where(gain, gain, np.inf) for end in wanted.grid.reach]
            grid = Grid.covering(np.min(sources), np.max(sources))
            x = self._apply(node, Result(self._model, grid))
        if not _is_identity(gain, offset):
            x = self._scaled(x, node.shape, replace(wanted, affine=(gain, offset)))
        return self._model.clamped(
            self._model.requantized(x, wanted.grid or x.grid), *wanted.limits
        )

    def _apply(self, node: Node, wanted: Result) -> Tensor:
        if _clamp_of(node) is not None:
            return self._value(node, wanted)
        if (rule := node.op.lowering("tflite")) is None:
            raise UnsupportedError(f"{node} has no int8 operator in TFLite")
        # An op that only picks elements can take its operand on the grid of its result.
        picks = node.has(Trait.MOVES) or isinstance(node.op, ops.Maximum | ops.Minimum)
        operands = [
            constant_reals(x)
            if x.is_constant
            else self._tensors.get(x)
            or self._value(x, Result(self._model, wanted.grid if picks else None))
            for x in node.inputs
        ]
        result: Tensor = rule(node, wanted, *operands)
        return result

    def _scaled(self, x: Tensor, shape: Shape, wanted: Result) -> Tensor:
        """A scale and a shift per channel, as a depthwise convolution: the scales of its weights
        are floats, where a constant operand of MUL would have only 8 bits."""
        graph = Graph()
        image = graph.input("x", as_image(shape))
        channels = image.type.channels
        ones = graph.constant(
            np.full((channels, 1, 1, 1), 64), dtype=DType.parse("i8"), step=1 / 64
        )
        layer = graph.add(ops.Conv(groups=channels), image, ones)
        gain, offset = wanted.affine
        ends = [end * gain + offset for end in x.grid.reach]
        grid = wanted.grid or Grid.covering(np.min(ends), np.max(ends))
        rule: Any = layer.op.lowering("tflite")
        result: Tensor = rule(layer, replace(wanted, grid=grid), x)
        return result


def as_image(shape: Shape) -> Shape:
    """`shape` as height, width and channels."""
    padded = (1, 1, 1, *shape)
    return (math.prod(padded[:-2]), *padded[-2:])


def _is_identity(gain: Floats, offset: Floats) -> bool:
    return bool(np.allclose(gain, 1, 1e-6, 0) and not offset.any())


def _clamp_of(node: Node) -> Floats | None:
    """The ends of a clip, or of a maximum or minimum with one number."""
    if isinstance(node.op, ops.Clip):
        return np.array([node.op.lo, node.op.hi])
    if not (isinstance(node.op, ops.Maximum | ops.Minimum) and node.has(Trait.ACTIVATION)):
        return None
    (limit,) = (collapsed(constant_reals(x)) for x in node.inputs if x.is_constant)
    if limit.ndim:
        return None
    return np.array([limit, np.inf] if isinstance(node.op, ops.Maximum) else [-np.inf, limit])
