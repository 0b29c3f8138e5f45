"""Random networks of the shapes and types that tuned kernels are chosen for."""

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, I32, DType, Graph
from qir.ir.verify import verify
from qir_backends.reference import NumpyRunner
from tests.support.random_graphs import random_inputs

U8, I8, U2, U12, I16, U16 = map(DType.parse, ("u8", "i8", "u2", "u12", "i16", "u16"))
CHANNELS = (1, 3, 5, 8, 13, 16, 24, 32, 33, 48, 64, 72, 96)


class Network:
    """Each method adds a block after `x`, and returns its last node."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.graph = Graph()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def input(self, shape, dtype=U8, zero=0):
        return self.graph.input("x", shape, dtype, zero=zero)

    def finish(self, *outputs):
        self.graph.set_outputs({f"y{i}": x for i, x in enumerate(outputs)})
        verify(self.graph)
        return self.graph

    def weights(self, shape, kind):
        """`kind` is a type's name, or "halves" for bytes whose pairs sum to at most 128."""
        dtype = DType.parse("i7" if kind == "halves" else kind)
        if dtype == BIPOLAR:
            return self.graph.constant(self.rng.choice([-1, 1], shape), dtype=dtype)
        values = self.rng.integers(dtype.lo, dtype.hi + 1, shape)
        values[0], values[-1] = dtype.hi, dtype.lo  # the worst filters
        return self.graph.constant(values, dtype=dtype)

    def conv(self, x, filters, window=(3, 3), kind="i8", groups=1, **attributes):
        attributes.setdefault("pads", (window[0] // 2, window[1] // 2) * 2)
        weights = self.weights((filters, *window, x.shape[-1] // groups), kind)
        bias = self.graph.constant(self.rng.integers(-9, 9, filters), dtype=I32)
        return self.graph.add_exact(ops.Conv(groups=groups, **attributes), x, weights, bias)

    def dense(self, x, filters, kind="i8"):
        return self.graph.add_exact(ops.Dense(), x, self.weights((filters, x.shape[-1]), kind))

    def typical(self, x):
        """The centre and spread of each channel of `x` on random inputs."""
        self.graph.set_outputs({"y": x})
        stored = NumpyRunner(self.graph).trace(random_inputs(self.graph, 6))[x.name]
        values = (stored - x.type.zero).reshape(-1, x.type.channels)
        return values.mean(0), values.std(0) + 1

    def rescale(self, *operands, dtype=None, shift=None):
        """Spreads the results over their type, so that few saturate and errors show."""
        dtype, channels = dtype or self.pick(U8, U8, U8, I8), operands[0].type.channels
        shift = shift or self.pick(18, 20, 22, 29)
        middle = (dtype.lo + dtype.hi) // 2
        zero = self.pick(0, middle, middle + self.rng.integers(-1, 2, channels))
        multipliers, bias = [], (middle - zero) * 2.0**shift
        for x in operands:
            centre, spread = self.typical(x)
            most = 2**60 / max(x.bounds.magnitude, 1)  # so that the sum fits 64 bits
            factor = np.minimum(2.0 ** (shift + dtype.bits - 2) / spread, most)
            factor = np.rint(factor) * self.pick(1, 1, 1, -1)
            multipliers.append(factor)
            bias = bias - factor * centre
        if len(operands) == 1 and self.pick(True, False):  # as lowering leaves it
            added = np.int64(bias) + (1 << shift - 1) + (zero << shift)
            bias = np.int64(bias) - added % np.maximum(np.abs(np.int64(factor)), 1)
        op = ops.Rescale(tuple(multipliers), shift, bias, lo=self.pick(None, None, dtype.lo + 1))
        return self.graph.add(op, *operands, dtype=dtype, zero=zero)

    def thresholds(self, x, dtype):
        centre, spread = self.typical(x)
        sign = self.rng.choice([-1, 1], x.type.channels)
        count = 1 if dtype == BIPOLAR else dtype.hi - dtype.lo
        at = (sign * centre)[:, None] + spread[:, None] * np.linspace(-0.8, 0.8, count + 2)[1:-1]
        base = 0 if dtype == BIPOLAR else dtype.lo
        return self.graph.add(ops.IntThreshold(at, sign=sign, base=base), x, dtype=dtype)

    def plain(self, x):
        window = self.pick((1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (5, 2))
        groups = self.pick(1, 1, 1, *(g for g in (2, 3, 8) if x.shape[-1] % g == 0))
        return self.rescale(
            self.conv(
                x,
                groups * self.pick(*(n for n in CHANNELS if n * groups < 200)),
                window,
                self.pick("i8", "i6", "halves", "i4", "i12"),
                groups,
                strides=self.pick((1, 1), (1, 1), (1, 1), (2, 2), (1, 2)),
                dilations=(1, 1) if min(x.shape[:2]) < 6 else self.pick(*[(1, 1)] * 4, (2, 2)),
            )
        )

    def depthwise(self, x):
        channels, window = x.shape[-1], self.pick((3, 3), (3, 3), (5, 5), (1, 3), (7, 7))
        strides, kind = self.pick((1, 1), (1, 1), (2, 2)), self.pick("i8", "i8", "i4", "i12")
        return self.rescale(self.conv(x, channels, window, kind, channels, strides=strides))

    def residual(self, x):
        return self.rescale(self.conv(x, x.shape[-1], kind=self.pick("i8", "i4", "halves")), x)

    def hard_swish(self, x):
        fine = self.rescale(self.conv(x, self.pick(*CHANNELS), (1, 1)), dtype=I16, shift=15)
        gate = self.rescale(fine, dtype=DType.parse("u13"), shift=14)
        return self.rescale(self.graph.add_exact(ops.Mul(), fine, gate), shift=29)

    def table(self, x):
        fine = self.rescale(self.conv(x, self.pick(*CHANNELS), (1, 1)), dtype=self.pick(I16, I8))
        shift, rows = 8 * (fine.type.dtype == I16), self.pick((), (fine.type.channels,))
        op = ops.Table(self.rng.integers(0, 256, (*rows, 250)), start=-125 << shift, shift=shift)
        return self.graph.add(op, fine, dtype=U8)

    def smooth(self, x):
        """A short table, with what `lower` puts around one for SiLU or GELU, and variations."""
        graph, channels = self.graph, self.pick(*CHANNELS)
        sums = self.conv(x, channels, (1, 1), self.pick("i8", "i6", "i5"))
        bits = self.pick(15, 15, 12, 18)
        fine = self.rescale(sums, dtype=DType.integer(bits, signed=True), shift=15)
        wide = DType.integer(max(bits + 1, 16), signed=True)
        half, shift = self.pick(4, 16, 17, 64, 127), self.pick(0, 3, 7, 8)
        entries = self.rng.integers(-(size := self.pick(3, 100, 9000)), size, 2 * half + 1)
        mirrored = self.pick(True, False)
        if self.pick(True, False):
            entries[[0, 1, -2, -1]] = 0
        bows = self.rng.integers(-size, size, len(entries)) if shift else 0
        shaped = {"bows": self.pick(0, bows), "mirrored": mirrored}
        table = ops.Table(entries, 0 if mirrored else -half << shift, shift, **shaped)
        y = graph.add(table, fine, dtype=I16)
        if self.pick(True, True, False):
            positive = graph.add(ops.Maximum(), fine, graph.constant(0, dtype=I16), dtype=wide)
            y = graph.add(ops.Add(), y, positive, dtype=wide)
        ending = self.pick("short", "short", "short", "any", "none")
        if ending != "short":
            return self.rescale(y, fine) if ending == "any" else y
        shift = self.pick(15, 15, 21, self.rng.integers(11, 16, channels))
        multipliers = self.rng.integers(-(2**15) + 1, 2**15, channels) >> self.pick(0, 4, 7)
        op = ops.Rescale((multipliers,), shift, lo=self.pick(None, 1), hi=self.pick(None, 100))
        zero = self.pick(0, self.rng.integers(0, 99, channels))
        return graph.add(op, y, dtype=self.pick(U8, U8, I8, I16, U12, U16), zero=zero)

    def squeeze_excite(self, x):
        pooled = self.rescale(self.graph.add_exact(ops.Sum((0, 1)), x), dtype=DType.parse("u12"))
        gate = self.rescale(self.conv(pooled, x.shape[-1], (1, 1)), dtype=DType.parse("u12"))
        return self.rescale(self.graph.add_exact(ops.Mul(), x, gate))

    def pool(self, x):
        attributes = {"window": (3, 3), "strides": self.pick((2, 2), (1, 1)), "pads": (1, 1, 1, 1)}
        if self.pick(True, False):
            return self.graph.add(ops.MaxPool(**attributes), x)
        return self.rescale(self.graph.add_exact(ops.SumPool(**attributes), x))

    def few_bit(self, x):
        for kind in (self.pick("i8", "i16", "i28"), self.pick("bipolar", "bipolar", "i2")):
            x = self.conv(x, self.pick(16, 20, 32, 48, 64, 33), kind=kind)
            if min(x.shape[:2]) > 1 and self.pick(True, False):
                x = self.graph.add(ops.MaxPool((2, 2), strides=(2, 2)), x)
            x = self.thresholds(x, self.pick(U2, U2, BIPOLAR, DType.parse("i2"), DType.parse("u3")))
        return x

    def transposed(self, x):
        gaps, window = self.rng.integers(0, 3, 2), tuple(self.rng.integers(1, 6, 2))
        before, after = ((*map(int, self.rng.integers(0, 3, 2)), 0) for _ in range(2))
        spread = self.graph.add(ops.Pad(before, after, (int(gaps[0]) or 1, int(gaps[1]), 0)), x)
        pads = tuple(int(self.rng.integers(n // 2, n + 1)) for n in window * 2)
        sums = self.conv(spread, self.pick(1, 3, 8, 16, 24), window, pads=pads)
        return self.pick(self.rescale, self.rescale, lambda y: self.thresholds(y, U2))(sums)

    def ghost(self, x):
        """Unaligned moves, with elementwise nodes and a depthwise layer after them."""
        parts = [self.rescale(self.conv(x, self.pick(5, 12, 16, 32), (1, 1))) for _ in range(2)]
        y = self.graph.add(ops.Concat(2), *parts)
        if self.pick(True, False):
            y = self.graph.add(ops.Slice((0, 0, 1), y.shape, (1, 1, 1)), y)
        return self.depthwise(self.pick(self.rescale, lambda y: y)(y))

    def classifier(self, x):
        flat = self.graph.add(ops.Reshape((x.type.size,)), x)
        return self.rescale(self.dense(flat, self.pick(2, 10, 100)), dtype=self.pick(I16, U8))

    BLOCKS = (plain, plain, depthwise, depthwise, residual, hard_swish, table, squeeze_excite)
    BLOCKS += (pool, few_bit, smooth)


def random_network(seed, blocks=3):
    net = Network(seed)
    shape = (*net.rng.integers(1, 19, 2), net.pick(*CHANNELS))
    x = net.input(shape, *net.pick((U8, 0), (U8, 128), (I8, -3), (I16, 0)))
    outputs = []
    for _ in range(blocks):
        x = net.pick(*net.BLOCKS)(net, x)
    if net.pick(True, False, False):
        outputs.append(net.classifier(x))
    return net.finish(*outputs, x)
