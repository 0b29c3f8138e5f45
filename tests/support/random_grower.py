"""What the random float and integer graphs share: geometry, and growth by trial."""

import numpy as np

from qir import ops
from qir.errors import GraphError
from qir.ir import Graph
from qir.ir.evaluate import kernel_of
from qir.ir.verify import verify, verify_node

CHANNELS = (1, 2, 3, 4, 5, 8, 13, 16, 33)
PROBES = 8
_MOST_ELEMENTS = 3000


class Grower:
    """Adds random layers, each a method named in `LAYERS`, and keeps those that verify.

    A few samples run through the graph as it grows (`self.values`), so that a layer can fit its
    constants to the values that really reach it.
    """

    LAYERS = ()

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.graph = Graph(f"random{seed}")
        self.values = {}
        self.activations = []

    def grow(self, layers=None, only=None):
        x = self.first()
        goal = len(self.activations) + (layers or self.between(1, 6))
        for _ in range(200):
            try:
                y = getattr(self, self.pick(only or self.LAYERS))(x)
                self.need((self.values[y] != self.values[y][0]).mean() > 0.1)
            except GraphError:
                continue
            self.activations.append(x := y)
            if len(self.activations) == goal:
                break
        outputs = {"y": x}
        if self.chance(0.25) and len(self.activations) > 2:
            outputs["side"] = self.pick(self.activations[1:-1])
        self.graph.set_outputs(outputs)
        self.graph.remove_dead()
        verify(self.graph)
        return self.graph

    def first(self):
        channels = self.pick(CHANNELS)
        image = (self.between(1, 9), self.between(2, 11), channels)
        x = self.input(image if self.chance(0.88) else (self.pick((channels, 64, 100)),))
        self.activations.append(x)
        return x

    def input(self, shape):
        raise NotImplementedError

    def add(self, op, *inputs, **declared):
        return self.keep(self.graph.add(op, *inputs, **declared))

    def constant(self, stored, **declared):
        return self.keep(self.graph.constant(stored, **declared))

    def keep(self, node):
        verify_node(node)
        self.need(node.is_constant or node.type.size <= _MOST_ELEMENTS)
        self.values[node] = kernel_of(node)(*(self.values[x] for x in node.inputs))
        return node

    def need(self, condition):
        if not condition:
            raise GraphError("this layer does not suit its operand")

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, lo, hi):
        return int(self.rng.integers(lo, hi + 1))

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, x):
        return self.between(0, len(x.shape) - 1)

    def axes(self, x):
        if len(x.shape) == 3 and self.chance(0.6):
            return (0, 1)
        return tuple(sorted({self.axis(x), self.axis(x)}))

    def earlier(self, x):
        """An earlier activation of `x`'s shape, which may be `x` itself."""
        return self.pick([y for y in (*self.activations, x) if y.shape == x.shape])

    def broadcast_shape(self, x):
        return self.pick(((), x.shape[-1:], x.shape[-1:], x.shape, (*x.shape[:-1], 1)))

    def window(self, x):
        """A window's size, and the attributes that slide it."""
        self.need(len(x.shape) == 3)
        size = self.pick(((1, 1), (3, 3), (3, 3), (2, 2), (self.between(1, 5), self.between(1, 5))))
        dilations = (1, 1) if self.chance(0.8) else (self.between(1, 3), self.between(1, 2))
        same = tuple((k - 1) * d // 2 for k, d in zip(size, dilations, strict=True))
        uneven = tuple(self.between(0, k - 1) for k in size * 2)
        return size, {
            "strides": self.pick(((1, 1), (1, 1), (1, 1), (2, 2), (1, 2), (3, 1))),
            "pads": self.pick(((0, 0, 0, 0), same * 2, same * 2, uneven)),
            "dilations": dilations,
        }

    def conv_geometry(self, x, depthwise=False):
        """The shape of a convolution's weights, and its attributes."""
        size, sliding = self.window(x)
        channels = x.shape[-1]
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        groups = channels if depthwise else self.pick(divisors) if self.chance(0.2) else 1
        each = self.pick((1, 1, 1, 2) if depthwise else CHANNELS if groups == 1 else (1, 2, 3))
        return (groups * each, *size, channels // groups), {**sliding, "groups": groups}

    def max_pool(self, x):
        size, sliding = self.window(x)
        return self.add(ops.MaxPool(size, **sliding), x)

    def max(self, x):
        return self.add(ops.Max(self.axes(x)), x)

    def reshape(self, x):
        size, channels = x.type.size, x.type.channels
        rows = self.pick([n for n in range(1, 10) if size // channels % n == 0])
        shapes = ((size,), (size // channels, channels), (rows, size // channels // rows, channels))
        return self.add(ops.Reshape(self.pick(shapes)), x)

    def transpose(self, x):
        return self.add(ops.Transpose(self.rng.permutation(len(x.shape))), x)

    def slice(self, x):
        starts = [self.between(0, n // 3) for n in x.shape]
        stops = [n - self.between(0, n // 3) for n in x.shape]
        return self.add(ops.Slice(starts, stops, [self.pick((1, 1, 2, 3)) for _ in x.shape]), x)

    def take(self, x):
        axis = self.axis(x)
        indices = self.rng.integers(x.shape[axis], size=self.between(1, x.shape[axis] + 3))
        return self.add(ops.Take(axis, indices), x)

    def pad(self, x):
        before, after = ([self.pick((0, 0, 1, 2)) for _ in x.shape] for _ in range(2))
        interior = [self.between(0, 1) for _ in x.shape] if self.chance(0.25) else ()
        value = self.pick((0, 0, 0, 1, -2)) * float(x.type.step.max())
        return self.add(ops.Pad(before, after, interior, value), x)

    def concat(self, x):
        parts = [x, *(self.partner(x) for _ in range(self.between(1, 2)))]
        return self.add(ops.Concat(self.pick((self.axis(x), len(x.shape) - 1))), *parts)

    def partner(self, x):
        """A second operand of `x`'s shape: an earlier value, a branch off `x`, or a new input."""
        kind = self.rng.random()
        if kind < 0.15 and len(self.graph.inputs) < 3:
            return self.input(x.shape)
        return self.earlier(x) if kind < 0.5 else self.branch(x)

    def branch(self, x):
        """A layer with weights that keeps `x`'s shape."""
        channels = x.type.channels
        if len(x.shape) != 3:
            return self.linear(ops.Dense, x, (channels, channels), {})
        size = self.pick((1, 3))
        attributes = {"pads": (size // 2,) * 4}
        return self.linear(ops.Conv, x, (channels, size, size, channels), attributes)

    def conv(self, x):
        return self.linear(ops.Conv, x, *self.conv_geometry(x))

    def depthwise(self, x):
        return self.linear(ops.Conv, x, *self.conv_geometry(x, depthwise=True))

    def dense(self, x):
        if len(x.shape) > 1 and x.type.size < 600 and self.chance(0.6):
            x = self.add(ops.Reshape((x.type.size,)), x)
        return self.linear(ops.Dense, x, (self.pick(CHANNELS), x.type.channels), {})

    def linear(self, op, x, weight_shape, attributes):
        raise NotImplementedError
