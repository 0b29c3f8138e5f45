"""Recurrent layers. A cell is ordinary layers; over a sequence, they are the body of a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from qir import Node, ops
from qir.errors import ModelError
from qir_frontends.builder import layers, movement
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import add, apply, clip, mul, scaled, sub
from qir_frontends.builder.layout import Walk
from qir_frontends.builder.values import Const, Tensor, Value

# From one step's input and the states, all [batch, features], to the next states. The first of
# those is also the step's result.
Cell: TypeAlias = Callable[[Builder, Value, Sequence[Value]], list[Value]]
Activation: TypeAlias = Callable[[Builder, Value], Value]


def function(op: ops.Pointwise) -> Activation:
    return lambda b, x: apply(b, op, x)


SIGMOID, TANH, RELU = map(function, (ops.Sigmoid(), ops.Tanh(), ops.Relu()))


@dataclass(frozen=True)
class Gate:
    """`activation(weights x + bias + recurrent h + recurrent_bias + peephole c)`."""

    name: str
    activation: Activation
    weights: Const
    recurrent: Const
    bias: Const | None = None
    recurrent_bias: Const | None = None
    peephole: Const | None = None

    def __call__(self, b: Builder, x: Value, h: Value, c: Value | None = None) -> Value:
        biases = [bias.array for bias in (self.bias, self.recurrent_bias) if bias]
        bias = Const(np.sum(biases, 0)) if biases else None
        with b.part(self.name):
            total = add(
                b, layers.dense(b, x, self.weights, bias), layers.dense(b, h, self.recurrent)
            )
            if c and self.peephole:
                total = add(b, total, mul(b, c, self.peephole))
            return self.activation(b, total)


def gates(
    names: Sequence[str], activations: Sequence[Activation], *arrays: Const | None
) -> dict[str, Gate]:
    """From weights and biases that hold those of all the gates, in the order of `names`."""

    def share(whole: Const | None, i: int) -> Const | None:
        part = whole and whole.moved(lambda array: np.split(array, len(names))[i])
        return part and replace(part, name=part.name and f"{part.name}.{names[i]}")

    return {
        name: Gate(name, activation, *(share(whole, i) for whole in arrays))  # type: ignore[arg-type]
        for i, (name, activation) in enumerate(zip(names, activations, strict=True))
    }


def rnn(gate: Gate) -> Cell:
    return lambda b, x, states: [gate(b, x, states[0])]


def gru(reset: Gate, update: Gate, new: Gate, *, resets_product: bool) -> Cell:
    """The reset gate scales the state, or its product with the weights as in PyTorch."""

    def cell(b: Builder, x: Value, states: Sequence[Value]) -> list[Value]:
        (h,) = states
        r, z = reset(b, x, h), update(b, x, h)
        if resets_product:
            with b.part(new.name):
                past = mul(b, r, layers.dense(b, h, new.recurrent, new.recurrent_bias))
                n = new.activation(b, add(b, layers.dense(b, x, new.weights, new.bias), past))
        else:
            n = new(b, x, mul(b, r, h))
        with b.part("hidden"):
            return [add(b, n, mul(b, z, sub(b, h, n)))]

    return cell


def lstm(
    input: Gate | None,
    forget: Gate | None,
    new: Gate,
    output: Gate,
    activation: Activation = TANH,
    limit: float = 0,
    projection: Activation | None = None,
) -> Cell:
    """A missing input or forget gate is one less the other. `limit` bounds the cell state."""

    def cell(b: Builder, x: Value, states: Sequence[Value]) -> list[Value]:
        h, c = states
        i, f = (gate and gate(b, x, h, c) for gate in (input, forget))
        g = new(b, x, h)
        with b.part("cell"):
            other = partial(scaled, b, scale=-1.0, shift=1.0)
            if not (either := i or f):
                raise ModelError("it needs an input gate or a forget gate")
            c = add(b, mul(b, f or other(either), c), mul(b, i or other(either), g))
            c = clip(b, c, -limit, limit) if limit else c
        o = output(b, x, h, c)
        with b.part("hidden"):
            h = mul(b, o, activation(b, c))
            return [projection(b, h) if projection else h, c]

    return cell


def scan(
    b: Builder,
    cell: Cell,
    sequence: Value,
    states: Sequence[Value],
    *,
    reverse: bool = False,
    in_integers: bool = False,
) -> tuple[Value, list[Value]]:
    """Run `cell` over [time, batch, features]. Gives each step's result, and the last states."""
    if sequence.rank != 3:
        raise ModelError(f"its input is {list(sequence.shape)}, not [time, batch, features]")
    x, first = b.tensor(sequence), [b.tensor(state) for state in states]
    x.leave_batch(0)
    steps, batch, _ = x.shape
    if steps == 1:
        last = cell(b, movement.squeeze(x, [0]), states)
        return movement.unsqueeze(last[0], [0]), last

    def inner_shape(value: Value) -> tuple[int, ...]:
        return value.shape[-2 + (batch == 1) :]

    inner, operands = b.nested("backward" if reverse else "forward"), []
    ports = [ops.Input(inner_shape(x))]
    ports += [ops.State(inner_shape(s), next=f"state{i}.next") for i, s in enumerate(states)]
    for i, (op, value) in enumerate(zip(ports, (x, *first), strict=True)):
        operands.append(b.shaped(value, op.shape if i else (steps, *op.shape)))
    given = [
        _port(inner, op, node, batch, in_integers) for op, node in zip(ports, operands, strict=True)
    ]
    nodes = [
        inner.shaped(inner.tensor(y), inner_shape(y)) for y in cell(inner, given[0], given[1:])
    ]
    body = inner.graph
    body.set_outputs({"result": nodes[0]} | {f"state{i}.next": y for i, y in enumerate(nodes)})
    body.remove_dead()
    results = []
    for name, y in list(body.outputs.items())[::-1]:  # the layer's name goes to the last
        loop = (ops.Scan if y.is_float else ops.IntScan)(body, name, reverse)
        node = b.emit(loop, *operands, dtype=y.type.dtype, step=y.type.step, zero=y.type.zero)
        results.append(_whole(node, (steps,) * (name == "result") + (batch, y.shape[-1])))
    return results[-1], list(results[-2::-1])


def _port(inner: Builder, op: ops.Input, operand: Node, batch: int, in_integers: bool) -> Tensor:
    name = op.next.removesuffix(".next") if isinstance(op, ops.State) else "x"
    kind = operand.type
    dtype = kind.dtype if in_integers else None
    node = inner.graph.add(op, name=name, dtype=dtype, step=kind.step, zero=kind.zero)
    return _whole(node, (batch, op.shape[-1]))


def _whole(node: Node, shape: tuple[int, ...]) -> Tensor:
    axes = tuple(range(len(shape)))
    return Tensor(node, shape, Walk.over(shape, axes), axes)


def row(b: Builder, states: Value | None, index: int, shape: tuple[int, int]) -> Value:
    """One of the first states of stacked layers or directions, which are zeros if not given."""
    if states is None:
        return Const(np.zeros(shape, np.float32))
    return movement.reshape(movement.take(b, states, 0, np.array(index)), shape)


def stacked(b: Builder, parts: Sequence[Value], axis: int = 0) -> Value:
    return movement.concat(b, [movement.unsqueeze(x, [axis]) for x in parts], axis)
