"""Taking one sample out of a graph that holds a whole batch must never change a result."""

import numpy as np

import qir
from qir import ops
from qir.errors import GraphError
from qir_frontends.builder.samples import separate_samples

SHAPE = (2, 2, 4, 2)  # equal lengths, so that no shape gives away a confusion of axes


def random_layer(graph, x, rng):
    rank, axis = len(x.shape), int(rng.integers(len(x.shape)))
    n = x.shape[axis]

    def constant(*shape):
        return graph.constant(rng.standard_normal(shape))

    def turned():
        return graph.add(ops.Transpose(rng.permutation(rank)), x)

    def on_axis(value, otherwise):
        return tuple(value if i == axis else otherwise for i in range(rank))

    layers = [
        turned,
        lambda: graph.add(ops.Reshape(rng.permutation(x.shape)), x),
        lambda: graph.add(ops.Add(), x, turned()),
        lambda: graph.add(ops.Mul(), x, constant(*on_axis(n, 1))),
        lambda: graph.add(ops.Sub(), x, graph.constant(np.ones(x.shape))),
        lambda: graph.add(ops.Add(), x, graph.add(ops.Mean((axis,)), x)),
        lambda: graph.add(ops.Softmax(axis), x),
        lambda: graph.add(ops.Take(axis, rng.permutation(n)), x),
        lambda: graph.add(ops.Dense(), x, constant(x.shape[-1], x.shape[-1])),
        lambda: graph.add(ops.MatMul(), x, turned()),
        lambda: graph.add(ops.MatMul(), x, constant(x.shape[-1], x.shape[-1])),
        lambda: graph.add(ops.MatMul(), constant(x.shape[-2], x.shape[-2]), x),
        lambda: graph.add(ops.Concat(axis), x, x),
        lambda: graph.add(ops.Pad(on_axis(1, 0), (0,) * rank), x),
        lambda: graph.add(ops.Slice(on_axis(rng.integers(n), 0), x.shape, (1,) * rank), x),
    ]
    try:
        return layers[rng.integers(len(layers))]()
    except GraphError:  # the shapes do not fit
        return x


def test_random_graphs_give_the_same_results_one_sample_at_a_time():
    rng, separated = np.random.default_rng(0), 0
    for _ in range(300):
        graph, order = qir.Graph(), rng.permutation(len(SHAPE))
        y = graph.add(ops.Transpose(order), graph.input("x", SHAPE))
        for _ in range(2):
            y = random_layer(graph, y, rng)
        graph.set_outputs({"y": graph.add(ops.Transpose(np.argsort(order)), y)})
        graph.remove_dead()
        if single := separate_samples(graph, SHAPE[0], ()):
            separated += 1
            x = rng.standard_normal(SHAPE)
            np.testing.assert_allclose(qir.build(single)(x), qir.build(graph)(x), 1e-4, 1e-5)
    assert separated > 50
