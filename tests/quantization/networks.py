"""Small float networks, and the measures that these tests share."""

import json

import numpy as np

import qir
from qir import ops
from qir.ir import Graph


class Net:
    """Builds a graph with seeded random weights. `x` is its input."""

    def __init__(self, *shape, seed=0):
        self.graph, self.random = Graph(), np.random.default_rng(seed)
        self.x = self.graph.input("x", shape)

    def op(self, op, *operands, name=None):
        nodes = [x if isinstance(x, qir.ir.Node) else self.graph.constant(x) for x in operands]
        return self.graph.add(op, *nodes, name=name)

    def weights(self, *shape):
        return self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def conv(self, x, filters, name=None, size=3, groups=1, gains=1.0):
        weights = self.weights(filters, size, size, x.shape[-1] // groups)
        op = ops.Conv(pads=(size // 2,) * 4, groups=groups)
        bias = self.random.standard_normal(filters) * gains / 10
        return self.op(op, x, (weights.T * gains).T, bias, name=name)

    def dense(self, x, outputs, name=None):
        return self.op(ops.Dense(), x, self.weights(outputs, x.shape[-1]), name=name)

    def relu(self, x):
        return self.op(ops.Relu(), x)

    def batch_norm(self, x, name=None):
        gamma, beta, mean = self.random.standard_normal((3, x.shape[-1]))
        variance = self.random.uniform(0.5, 2, x.shape[-1])
        return self.op(ops.BatchNorm(), x, gamma, beta, mean, variance, name=name)

    def done(self, *outputs):
        self.graph.set_outputs({f"y{i}": node for i, node in enumerate(outputs)})
        return self.graph


def residual_net(seed=0):
    net = Net(8, 8, 3, seed=seed)
    a = net.relu(net.batch_norm(net.conv(net.x, 12, "stem"), "stem_norm"))
    b = net.relu(net.batch_norm(net.conv(a, 12, "first"), "first_norm"))
    b = net.relu(net.op(ops.Add(), net.conv(b, 12, "second"), a))
    c = net.op(ops.Add(), net.conv(b, 16, "third"), net.conv(a, 16, "shortcut", size=1))
    pooled = net.op(ops.Reshape((16,)), net.op(ops.Mean((0, 1)), net.relu(c)))
    return net.done(net.dense(pooled, 5, "head"))


def samples(graph, count=64, seed=1):
    """Inputs whose neighbours are alike, as those of pictures and sounds are."""
    shape, random = graph.inputs[0].shape, np.random.default_rng(seed)
    shared = random.standard_normal((count, *(1,) * (len(shape) - 1), shape[-1]))
    return np.float32(shared + random.standard_normal((count, *shape)) / 2)


def decibels(expected, actual):
    noise = np.square(actual - expected, dtype=float).sum()
    return 10 * np.log10(np.square(expected, dtype=float).sum() / max(noise, 1e-300))


def quality(graph, pipeline, **settings):
    """The SQNR of the compiled graph on samples that calibration did not see."""
    program, x = (
        qir.compile(graph, pipeline, calib=samples(graph), goal=0, **settings),
        samples(graph, seed=2),
    )
    return decibels(qir.build(graph)(x), qir.build(program)(x))


def layers(graph):
    return {node.name: node for node in graph.nodes if isinstance(node.op, ops.Linear)}


def overriding(tmp_path, pipeline, *overrides):
    tables = [
        "\n".join(["[[layers]]", *(f"{k} = {json.dumps(v)}" for k, v in o.items())])
        for o in overrides
    ]
    path = tmp_path / "pipeline.toml"
    path.write_text("\n".join(["version = 1", f'passes = ["{pipeline}"]', *tables]))
    return path
