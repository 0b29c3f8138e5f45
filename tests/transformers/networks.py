"""Small float transformers with seeded weights, spelled in the plain ops that frontends give."""

import numpy as np

from qir import ops
from qir.ir import I32, Graph


class Network:
    def __init__(self, seed=0):
        self.graph, self.rng = Graph(), np.random.default_rng(seed)
        self.add = self.graph.add

    def random(self, *shape, size=1.0, around=0.0):
        return self.graph.constant(self.rng.normal(around, size, shape))

    def dense(self, x, outputs, name=None):
        weights = self.random(outputs, x.shape[-1], size=x.shape[-1] ** -0.5)
        return self.add(ops.Dense(), x, weights, self.random(outputs, size=0.2), name=name)

    def norm(self, x):
        y = self.add(ops.Normalize((len(x.shape) - 1,)), x)
        y = self.add(ops.Mul(), y, self.random(x.shape[-1], size=0.2, around=1))
        return self.add(ops.Add(), y, self.random(x.shape[-1], size=0.1))

    def moved(self, x, shape, order):
        return self.add(ops.Transpose(order), self.add(ops.Reshape(shape), x))

    def attention(self, x, heads, mask=None, bias=None, joint=False):
        """With `joint`, one layer gives queries, keys and values, as in timm's models."""
        tokens, width = x.shape
        depth = width // heads
        if joint:
            qkv = self.moved(
                self.dense(x, 3 * width, "qkv"), (tokens, 3, heads, depth), (1, 2, 0, 3)
            )
            parts = (ops.Slice((i, 0, 0, 0), (i + 1, *qkv.shape[1:]), (1,) * 4) for i in range(3))
            q, k, v = (self.add(ops.Reshape(qkv.shape[1:]), self.add(part, qkv)) for part in parts)
        else:
            q, k, v = (
                self.moved(self.dense(x, width), (tokens, heads, depth), (1, 0, 2))
                for _ in range(3)
            )
        q = self.add(ops.Mul(), q, self.graph.constant(depth**-0.5))
        scores = self.add(ops.MatMul(), q, self.add(ops.Transpose((0, 2, 1)), k))
        if bias is not None:
            scores = self.add(ops.Add(), scores, self.graph.constant(bias))
        shares = (
            self.add(ops.MaskedSoftmax(2), scores, mask)
            if mask
            else self.add(ops.Softmax(2), scores)
        )
        y = self.add(ops.Transpose((1, 0, 2)), self.add(ops.MatMul(), shares, v))
        return self.dense(self.add(ops.Reshape(x.shape), y), width)

    def feed_forward(self, x, factor=4):
        width = x.shape[-1]
        return self.dense(self.add(ops.Gelu(), self.dense(x, factor * width)), width)

    def finish(self, y):
        self.graph.set_outputs({"y": y})
        return self.graph


def keyword_transformer(frames=25, features=10, width=32, blocks=2, classes=12, outlier=0.0):
    """Norms come before each branch, and a class token gives the result. With an `outlier`, that
    token has one channel so large in the residual stream, as trained models do."""
    n = Network()
    x = n.dense(n.graph.input("x", (frames, features)), width)
    token = n.rng.normal(0, 1, (1, width))
    x = n.add(ops.Concat(0), n.graph.constant(token), x)
    positions = n.rng.normal(0, 0.5, x.shape)
    positions[3, 5] += outlier
    x = n.add(ops.Add(), x, n.graph.constant(positions))
    for _ in range(blocks):
        x = n.add(ops.Add(), x, n.attention(n.norm(x), 2, joint=True))
        x = n.add(ops.Add(), x, n.feed_forward(n.norm(x)))
    first = n.add(ops.Slice((0, 0), (1, width), (1, 1)), n.norm(x))
    return n.finish(n.dense(n.add(ops.Reshape((width,)), first), classes))


def text_encoder(tokens=12, vocabulary=200, width=32, blocks=2):
    """As BERT: embeddings, a padding mask, and norms after each sum."""
    n = Network()
    ids, mask = (n.graph.input(name, (tokens,), I32) for name in ("ids", "mask"))
    x = n.add(ops.Embedding(), ids, n.random(vocabulary, width))
    x = n.norm(n.add(ops.Add(), x, n.random(tokens, width, size=0.5)))
    for _ in range(blocks):
        x = n.norm(n.add(ops.Add(), x, n.attention(x, 4, mask)))
        x = n.norm(n.add(ops.Add(), x, n.feed_forward(x)))
    return n.finish(x)


def sentences(graph, count, seed):
    rng, (tokens,) = np.random.default_rng(seed), graph.inputs[0].shape
    mask = np.arange(tokens) < rng.integers(2, tokens + 1, (count, 1))
    return {"ids": rng.integers(0, 200, (count, tokens)) * mask, "mask": mask.astype(np.int64)}
