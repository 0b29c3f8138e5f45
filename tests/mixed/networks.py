"""Small networks whose layers differ in ways that a search should find, and data for them."""

import numpy as np

import qir
from qir.ir import Graph
from qir.ops import Add, BatchNorm, Clip, Conv, Dense, Mul, Reshape, Softmax


def _layer(graph, op, x, name, shape, rng):
    weights = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
    return graph.add(op, x, graph.constant(weights, f"{name}.weight"), name=name)


def relu(graph, x):
    return graph.add(Clip(0, np.inf), x, name=f"{x.name}.relu")


def classifier(softmax=False):
    """`faint` is the largest layer, and hardly counts; `head` is small, and counts in full."""
    graph, rng = Graph("classifier"), np.random.default_rng(0)
    x = graph.input("x", (16,))
    x = relu(graph, _layer(graph, Dense(), x, "stem", (32, 16), rng))
    side = _layer(graph, Dense(), x, "faint", (64, 32), rng)
    side = graph.add(Mul(), side, graph.constant(0.02))
    x = relu(graph, _layer(graph, Dense(), x, "body", (24, 32), rng))
    x = relu(graph, graph.add(Add(), _layer(graph, Dense(), x, "wide", (64, 24), rng), side))
    y = _layer(graph, Dense(), x, "head", (6, 64), rng)
    graph.set_outputs({"y": graph.add(Softmax(0), y) if softmax else y})
    return graph


def chain(depth, outputs=4, width=16):
    graph, rng = Graph("chain"), np.random.default_rng(1)
    x = graph.input("x", (width,))
    for i in range(depth - 1):
        x = graph.add(
            Add(),
            x,
            graph.add(
                Mul(), _layer(graph, Dense(), x, f"l{i}", (width, width), rng), graph.constant(0.4)
            ),
        )
    graph.set_outputs({"y": _layer(graph, Dense(), x, "last", (outputs, width), rng)})
    return graph


def convolutional(gamma=1.0):
    """A batch norm scales `second` by `gamma`."""
    graph, rng, conv = Graph("cnn"), np.random.default_rng(2), Conv(pads=(1, 1, 1, 1))
    x = graph.input("x", (8, 8, 2))
    x = relu(graph, _layer(graph, conv, x, "first", (16, 3, 3, 2), rng))
    x = _layer(graph, conv, x, "second", (16, 3, 3, 16), rng)
    statistics = (graph.constant(np.full(16, value)) for value in (gamma, 0.0, 0.0, 1.0))
    x = relu(graph, graph.add(BatchNorm(1e-9), x, *statistics))
    x = relu(graph, _layer(graph, Conv(strides=(3, 3)), x, "third", (16, 3, 3, 16), rng))
    flat = graph.add(Reshape((64,)), x)
    graph.set_outputs({"y": _layer(graph, Dense(), flat, "head", (5, 64), rng)})
    return graph


def samples(graph, count, seed):
    """Inputs, and labels drawn from a sharpened softmax of the outputs."""
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(count, *graph.inputs[0].shape)))
    scores = qir.build(graph)(x)
    scores = np.log(scores) if (scores > 0).all() else scores
    return x, (4 * scores + rng.gumbel(size=scores.shape)).argmax(1)


def widths(program):
    layers = qir.show(program)["layers"]
    return {layer["name"]: layer["weight_bits"] for layer in layers if layer["weight_bits"]}


def size(program, target="host"):
    return qir.show(program, target)["weight_bytes"]


def mixed(graph, options, labels=True, count=1000, **settings):
    x, y = samples(graph, count, 1)
    data = {"calib": samples(graph, 128, 0)[0], "eval": (x, y) if labels else x, "goal": 0}
    return qir.compile(graph, f"mixed({options})", **(data | settings))


def scores(program, graph, count=1000, seed=1):
    """By default, on the samples that `mixed` was judged on."""
    return qir.evaluate(program, samples(graph, count, seed), graph)
