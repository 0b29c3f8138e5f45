"""RNN, GRU and LSTM: the layers, and their cells."""

from collections.abc import Sequence
from functools import partial

from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Value, layers, movement, recurrent
from qir_frontends.builder.recurrent import RELU, SIGMOID, TANH, Cell
from qir_frontends.builder.values import fixed
from qir_frontends.pytorch.table import rule


def _cell(kind: str, parameters: Sequence[Value | None], projection: Value | None = None) -> Cell:
    """`parameters` are the input's weights, the state's, and perhaps the bias of each."""
    arrays = [fixed(x, "weights") if x else None for x in parameters]
    if kind == "gru":
        gates = recurrent.gates(("reset", "update", "new"), (SIGMOID, SIGMOID, TANH), *arrays)
        return recurrent.gru(**gates, resets_product=True)
    if kind == "lstm":
        names, functions = ("input", "forget", "new", "output"), (SIGMOID, SIGMOID, TANH, SIGMOID)
        i, f, g, o = recurrent.gates(names, functions, *arrays).values()
        if projection is None:
            return recurrent.lstm(i, f, g, o)
        return recurrent.lstm(i, f, g, o, projection=partial(layers.dense, weights=projection))
    function = RELU if kind == "rnn_relu" else TANH
    return recurrent.rnn(recurrent.gates(["new"], [function], *arrays)["new"])


def _step(
    kind: str, b: Builder, x: Value, hx: Value | list[Value], *parameters: Value | None
) -> list[Value]:
    return _cell(kind, parameters)(b, x, hx if isinstance(hx, list) else [hx])


def _layers(
    kind: str,
    b: Builder,
    x: Value,
    hx: Value | list[Value],
    params: list[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if not isinstance(params, list):
        raise UnsupportedError("packed sequences are not covered, as their lengths are data")
    if train and dropout:
        raise UnsupportedError("it is in training mode; export the model after eval()")
    directions, firsts = 1 + bidirectional, hx if isinstance(hx, list) else [hx]
    each, own = len(params) // (num_layers * directions), 4 if has_biases else 2
    x = movement.transpose(b, x, (1, 0, 2)) if batch_first else x
    finals = []
    for layer in range(num_layers):
        sequences = []
        for i in range(layer * directions, (layer + 1) * directions):
            parameters = params[i * each : (i + 1) * each]
            cell = _cell(kind, parameters[:own], *parameters[own:])
            states = [recurrent.row(b, h, i, (h.shape[1], h.shape[2])) for h in firsts]
            with b.part(f"l{layer}" if num_layers > 1 else ""):
                y, last = recurrent.scan(b, cell, x, states, reverse=bool(i % directions))
            sequences.append(y)
            finals.append(last)
        x = movement.concat(b, sequences, 2)
    states = [recurrent.stacked(b, column) for column in zip(*finals, strict=True)]
    return [movement.transpose(b, x, (1, 0, 2)) if batch_first else x, *states]


for _kind in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
    rule(_kind)(partial(_layers, _kind))
    rule(f"{_kind}_cell")(partial(_step, _kind))
