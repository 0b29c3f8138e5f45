"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Const, Value, movement, recurrent
from qir_frontends.builder.elementwise import clip as clipped
from qir_frontends.builder.elementwise import scaled
from qir_frontends.builder.recurrent import RELU, SIGMOID, TANH, Activation, Cell, function
from qir_frontends.builder.values import fixed, integers
from qir_frontends.onnx.table import Site, rule

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
# From a direction's activations, and its W, R and two halves of B.
MakeCell: TypeAlias = Callable[[int, list[Activation], list[Const | None]], Cell]

_COMMON: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("activations", "activation_alpha", "activation_beta"), ()),
    **dict.fromkeys(("clip", "hidden_size", "output_sequence"), ()),
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": (0, 1),
}


def _activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """A function that has parameters takes the next of each list, or else its defaults."""
    match name.lower():
        case "sigmoid" | "tanh" | "relu" as plain:
            return {"sigmoid": SIGMOID, "tanh": TANH, "relu": RELU}[plain]
        case "softplus":
            return function(ops.Softplus())
        case "leakyrelu":
            return function(ops.LeakyRelu(np.asarray(next(alphas, 0.01))))
        case "elu":
            return function(ops.Elu(next(alphas, 1.0)))
        case "hardsigmoid":
            alpha, beta = next(alphas, 0.2), next(betas, 0.5)
            return lambda b, x: clipped(b, scaled(b, x, alpha, beta), 0.0, 1.0)
        case "affine":
            alpha, beta = next(alphas, 1.0), next(betas, 0.0)
            return lambda b, x: scaled(b, x, alpha, beta)
        case "scaledtanh":
            alpha, beta = next(alphas, 1.0), next(betas, 1.0)
            return lambda b, x: scaled(b, TANH(b, scaled(b, x, beta)), alpha)
    raise UnsupportedError(f"the activation {name} is not covered")


def _limited(activation: Activation, limit: float | None) -> Activation:
    return (lambda b, x: activation(b, clipped(b, x, -limit, limit))) if limit else activation


def _layer(
    b: Builder,
    make_cell: MakeCell,
    defaults: Sequence[str],
    inputs: Sequence[Value | None],
    first_states: Sequence[Value | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    layout: int = 0,
    **_: Any,
) -> list[Value]:
    x, w, r, bias, lengths = inputs
    assert x and w and r
    if layout:
        x = movement.transpose(b, x, (1, 0, 2))
        first_states = [h and movement.transpose(b, h, (1, 0, 2)) for h in first_states]
    if lengths and set(integers(lengths, "sequence_lens")) != {x.shape[0]}:
        raise UnsupportedError("its sequence_lens must be the whole length of the sequence")
    count, alphas, betas = len(defaults), iter(activation_alpha), iter(activation_beta)
    sequences, finals = [], []
    for i in range(2 if direction == "bidirectional" else 1):
        names = activations[i * count : (i + 1) * count] or defaults
        functions = [_activation(name, alphas, betas) for name in names]
        functions[:2] = (_limited(each, clip) for each in functions[:2])
        halves = [bias and movement.split(b, _of(bias, i), 0, [r.shape[1]] * 2)[k] for k in (0, 1)]
        cell = make_cell(
            i, functions, [_of(w, i), _of(r, i), *(fixed(h, "B") if h else None for h in halves)]
        )
        states = [recurrent.row(b, h, i, (x.shape[1], r.shape[2])) for h in first_states]
        y, last = recurrent.scan(b, cell, x, states, reverse=i == 1 or direction == "reverse")
        sequences.append(y)
        finals.append(last)
    results = [recurrent.stacked(b, each, layout) for each in zip(*finals, strict=True)]
    y = recurrent.stacked(b, sequences, 1)
    return [movement.transpose(b, y, (2, 0, 1, 3)) if layout else y, *results]


def _of(weights: Value, direction: int) -> Const:
    return fixed(weights, "weights").moved(lambda array: array[direction])


@rule("RNN", attributes=_COMMON)
def _rnn(site: Site, *inputs: Value | None, **attributes: Any) -> list[Value]:
    def cell(_: int, functions: list[Activation], arrays: list[Const | None]) -> Cell:
        return recurrent.rnn(recurrent.gates(["new"], functions, *arrays)["new"])

    given = (*inputs, *[None] * 6)
    return _layer(site.b, cell, ["Tanh"], given[:5], given[5:6], **attributes)


@rule("GRU", attributes=_COMMON)
def _gru(
    site: Site, *inputs: Value | None, linear_before_reset: int = 0, **attributes: Any
) -> list[Value]:
    def cell(_: int, functions: list[Activation], arrays: list[Const | None]) -> Cell:
        f, g = functions
        gates = recurrent.gates(("update", "reset", "new"), (f, f, g), *arrays)
        return recurrent.gru(**gates, resets_product=bool(linear_before_reset))

    given = (*inputs, *[None] * 6)
    return _layer(site.b, cell, ["Sigmoid", "Tanh"], given[:5], given[5:6], **attributes)


@rule("LSTM", attributes=_COMMON)
def _lstm(
    site: Site, *inputs: Value | None, input_forget: int = 0, **attributes: Any
) -> list[Value]:
    given = (*inputs, *[None] * 8)

    def cell(direction: int, functions: list[Activation], arrays: list[Const | None]) -> Cell:
        f, g, h = functions
        gates = recurrent.gates(("input", "output", "forget", "new"), (f, f, f, g), *arrays)
        if given[7]:
            peepholes = np.split(_of(given[7], direction).array, 3)
            for name, peephole in zip(("input", "output", "forget"), peepholes, strict=True):
                gates[name] = replace(gates[name], peephole=Const(peephole))
        forget = None if input_forget else gates["forget"]
        return recurrent.lstm(gates["input"], forget, gates["new"], gates["output"], h)

    return _layer(site.b, cell, ["Sigmoid", "Tanh", "Tanh"], given[:5], given[5:7], **attributes)
