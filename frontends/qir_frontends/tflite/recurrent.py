"""The operators that keep state in variable tensors: LSTM, RNN and SVDF."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qir.errors import ModelError, UnsupportedError
from qir.integer_forms import Grid
from qir.ir import I32
from qir_frontends.builder import Builder, Const, Value, elementwise, layers, movement, recurrent
from qir_frontends.builder.layers import Window
from qir_frontends.builder.recurrent import SIGMOID, TANH, Activation, Cell, Gate
from qir_frontends.builder.values import fixed
from qir_frontends.tflite.fixed_point import Multiplier, exactly, multiplied, step_of
from qir_frontends.tflite.gates import integer_lstm
from qir_frontends.tflite.model import TensorInfo
from qir_frontends.tflite.site import Site
from qir_frontends.tflite.variables import Variables

_TANH = 4  # in the schema's ActivationFunctionType
_GATES = ("input", "forget", "new", "output")


@dataclass(frozen=True)
class Layer:
    """An operator with its operands. Those that are variables, or are left out, are None."""

    site: Site
    variables: Variables
    operands: Sequence[Value | None]

    @property
    def x(self) -> Value:
        if not (x := self.operands[0]):
            raise ModelError("it has no input")
        return x

    @property
    def is_integer(self) -> bool:
        return self.site.operator.outputs[0].dtype is not None

    def constant(self, index: int) -> Const | None:
        """Integer weights in a float layer are only a way to store floats."""
        value = self.operands[index] if index < len(self.operands) else None
        if not value or 0 in value.shape:
            return None
        value = fixed(value, "weights")
        return value if self.is_integer else Const(value.array, value.name)

    def weights(self, index: int) -> Const:
        if not (weights := self.constant(index)):
            raise ModelError(f"it lacks its operand {index}")
        return weights

    def variable(self, index: int) -> TensorInfo:
        if not ((variable := self.site.operator.inputs[index]) and variable.is_state):
            raise ModelError(f"its operand {index} is no variable")
        return variable

    def grid(self, index: int) -> Grid:
        if not (grid := self.variable(index).grid):
            raise ModelError(f"its operand {index} has no scale")
        return grid

    @property
    def activation(self) -> Activation:
        if self.site.option("fused_activation_function") == _TANH:
            return TANH
        lo, hi = self.site.clamp
        return lambda b, x: elementwise.clip(b, x, lo, hi) if lo > -np.inf else x


def _lstm(layer: Layer, first: int, states: Sequence[int]) -> Cell:
    """The cell whose 17 weights start at operand `first`."""
    site, gates = layer.site, list[Gate | None]()
    if site.option("kernel_type") or site.option("diagonal_recurrent_tensors"):
        raise UnsupportedError("only the full kernel with whole matrices is covered")
    if "BIDIRECTIONAL" not in site.operator.kind and any(map(layer.constant, range(20, 24))):
        raise UnsupportedError("layer normalization in its gates is not covered")
    peepholes = {
        name: layer.constant(first + 8 + i) for i, name in enumerate(("input", "forget", "output"))
    }
    for i, name in enumerate(_GATES):
        if name == "input" and not layer.constant(first):
            gates.append(None)
            continue
        weights = layer.weights(first + i), layer.weights(first + 4 + i)
        bias = layer.constant(first + 11 + i)
        activation = layer.activation if name == "new" else SIGMOID
        gates.append(Gate(name, activation, *weights, bias, None, peepholes.get(name)))
    matrix, limit = layer.constant(first + 15), site.option("cell_clip")
    if layer.is_integer:
        if matrix or any(peepholes.values()) or not all(gates):
            raise UnsupportedError(
                "in integers it has no projection, peepholes or coupled gates, as in TFLite-Micro"
            )
        hidden, memory = map(layer.grid, states)
        return integer_lstm(list(filter(None, gates)), hidden, memory, limit)

    def projection(b: Builder, h: Value) -> Value:
        h = layers.dense(b, h, layer.weights(first + 15), layer.constant(first + 16))
        most = site.option("proj_clip")
        return elementwise.clip(b, h, -most, most) if most > 0 else h

    input, forget, new, output = gates
    assert new and output
    return recurrent.lstm(
        input, forget, new, output, layer.activation, max(limit, 0), projection if matrix else None
    )


def _rnn(layer: Layer, first: int, states: Sequence[int]) -> Cell:
    if layer.is_integer:
        raise UnsupportedError("TFLite has no integer kernel for it")
    weights, recurrent_weights = layer.weights(first), layer.weights(first + 1)
    return recurrent.rnn(
        Gate("new", layer.activation, weights, recurrent_weights, layer.constant(first + 2))
    )


def _run(
    make: Callable[[Layer, int, Sequence[int]], Cell],
    directions: Sequence[tuple[int, Sequence[int]]],
    layer: Layer,
) -> list[Value]:
    """For each direction: the first operand that holds its weights, and those of its state."""
    b, site, x = layer.site.b, layer.site, layer.x
    if len(directions) > 1 and any(layer.operands[directions[1][1][-1] + 1 :]):
        raise UnsupportedError("an auxiliary input is not covered")
    is_step, is_time_major = x.rank == 2, site.option("time_major")
    order = (0, 1, 2) if is_time_major else (1, 0, 2)
    x = movement.unsqueeze(x, [0]) if is_step else movement.transpose(b, x, order)
    results = []
    for direction, (first, indices) in enumerate(directions):
        variables = [layer.variable(index) for index in indices]
        states = [
            layer.variables.read(v.name, v, (x.shape[1], int(np.prod(v.shape[-1:]))))
            for v in variables
        ]
        cell = make(layer, first, indices)
        y, last = recurrent.scan(
            b, cell, x, states, reverse=direction > 0, in_integers=layer.is_integer
        )
        for variable, value in zip(variables, last, strict=True):
            layer.variables.write(variable.name, value)
        results.append(movement.squeeze(y, [0]) if is_step else movement.transpose(b, y, order))
    return [movement.concat(b, results, -1)] if site.option("merge_outputs") else results


def _svdf(layer: Layer) -> list[Value]:
    """A dense layer, a delay line of its results, and a filter over time for each of them."""
    b, site, x = layer.site.b, layer.site, layer.x
    by_feature, by_time, bias = layer.weights(1), layer.weights(2), layer.constant(3)
    (filters, memory), rank, variable = by_time.shape, site.option("rank"), layer.variable(4)
    line = layers.dense(b, x, by_feature)
    if layer.is_integer:
        step, grid = step_of(x) * step_of(by_feature), layer.grid(4)
        line = multiplied(b, exactly(b, line, step), Multiplier.of(step / grid.step), grid)
        step = grid.step * step_of(by_time)
        bias = bias and replace(bias, dtype=I32, step=step, zero=0)
    line = movement.reshape(line, (x.shape[0], 1, 1, filters))
    if memory > 1:
        past = layer.variables.read(variable.name, variable, (x.shape[0], memory - 1, 1, filters))
        line = movement.concat(b, [past, line], 1)
        layer.variables.write(variable.name, movement.strided_slice(b, line, {1: slice(1, None)}))
    taps, window = movement.reshape(by_time, (-1, rank, memory, 1)), Window((memory, 1))
    groups = taps.shape[0]
    y = site.on_planes(line, lambda planes: layers.conv(b, planes, taps, bias, window, groups))
    if layer.is_integer:  # the kernel applies no activation
        grid = site.grid((-np.inf, np.inf))
        y = multiplied(b, exactly(b, y, step), Multiplier.of(step / grid.step), grid)
    return [movement.reshape(y if layer.is_integer else layer.activation(b, y), (x.shape[0], -1))]


RECURRENT: dict[str, Callable[[Layer], list[Value]]] = {
    **dict.fromkeys(
        ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), partial(_run, _lstm, [(1, (18, 19))])
    ),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), partial(_run, _rnn, [(1, (4,))])),
    "BIDIRECTIONAL_SEQUENCE_LSTM": partial(_run, _lstm, [(1, (35, 36)), (18, (37, 38))]),
    "BIDIRECTIONAL_SEQUENCE_RNN": partial(_run, _rnn, [(1, (4,)), (5, (8,))]),
    "SVDF": _svdf,
}
