"""Random networks of the layers that the Cortex-M kernels take, scaled as a quantizer would."""

from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, DType, Graph
from qir.ir.verify import verify
from qir_backends.c.vectors import random_vector


class Network:
    """Each layer is scaled on a sample, so that few results saturate and a fault shows."""

    def __init__(self, seed, shape, dtype="u8", zero=0):
        self.rng, self.graph = np.random.default_rng(seed), Graph()
        self.x = self.graph.input("x", shape, DType.parse(dtype), zero=zero)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def sample(self, node):
        graph = self.graph.cut([node.name])
        return random_vector(graph).outputs[node.name].astype(np.int64) - node.type.zero

    def linear(self, x, filters, window=(1, 1), weights="i8", **attributes):
        dtype, depth = DType.parse(weights), x.shape[-1] // attributes.get("groups", 1)
        shape = (filters, *window, depth) if len(x.shape) == 3 else (filters, depth)
        if dtype == BIPOLAR:
            values = self.rng.choice([-1, 1], shape)
        else:
            values = self.rng.integers(self.pick(dtype.lo, 1 + dtype.lo), dtype.hi + 1, shape)
        bias = self.rng.integers(-20, 20, filters) * max(dtype.hi, 1)
        constants = (values, "w", dtype), (bias, "b", DType.parse("i32"))
        op = ops.Conv(**attributes) if len(x.shape) == 3 else ops.Dense()
        return self.graph.add_exact(op, x, *(self.graph.constant(*c) for c in constants))

    def rescale(self, *operands, dtype="u8", shift=22, zero=0, **attributes):
        dtype, channels = DType.parse(dtype), operands[0].shape[-1]
        reach = [np.abs(self.sample(x)).max() + 1.0 for x in operands]
        gains = [self.rng.uniform(0.3, 1.5, channels) * dtype.hi / size for size in reach]
        multipliers = tuple(np.minimum(gain * 2.0**shift, 2**31 - 1) for gain in gains)
        op = ops.Rescale(multipliers, shift, **attributes)
        return self.graph.add(op, *operands, dtype=dtype, zero=zero)

    def threshold(self, x, dtype):
        dtype, channels = DType.parse(dtype), x.shape[-1]
        sign = self.rng.choice([-1, 1], channels)
        seen = self.sample(x).reshape(-1, channels) * sign
        count = 1 if dtype == BIPOLAR else dtype.hi - dtype.lo
        at = np.quantile(seen, np.arange(1, count + 1) / (count + 1), axis=0).T
        op = ops.IntThreshold(at=at, sign=sign, base=0 if dtype == BIPOLAR else dtype.lo)
        return self.graph.add(op, x, dtype=dtype)

    def finish(self, *outputs):
        self.graph.set_outputs({f"y{i}": node for i, node in enumerate(outputs)})
        verify(self.graph)
        return self.graph

    def window(self, x, size):
        """Random attributes for a window of `size` that fits `x`."""
        pads = self.pick((1, 1, 1, 1), (0, 0, 0, 0), tuple(self.rng.integers(0, 3, 4)))
        dilations = self.pick(*[(1, 1)] * 5, (2, 1), (1, 2))
        op = ops.Conv(pads=pads, dilations=dilations)
        if min(op.positions(x.shape, size)) < 1:
            pads, dilations = (size[0] // 2, size[1] // 2) * 2, (1, 1)
        strides = self.pick(*[(1, 1)] * 4, (2, 2), (1, 2), (2, 3))
        return {"pads": pads, "dilations": dilations, "strides": strides}

    def zero_point(self, dtype, channels):
        dtype = DType.parse(dtype)
        each = self.rng.integers(dtype.lo, dtype.hi // 2 + 1, channels)
        return self.pick(0, 0, int(each[0]), each)


def byte_network(seed):
    """Convolutions, depthwise layers and residuals, mostly of 8 bits, and a dense layer."""
    rng = np.random.default_rng(seed)
    shape = (
        rng.integers(1, 12),
        rng.choice([1, 2, 5, 7, 12, 31]),
        rng.choice([1, 3, 6, 8, 13, 32]),
    )
    net = Network(seed, shape, rng.choice(["u8", "i8"]), rng.choice([0, 77]))
    x = net.x
    for _ in range(4):
        channels = x.shape[-1]
        weights = net.pick("i8", "i8", "i8", "i4", "i2", "bipolar", "i12")
        kind, others = net.pick("conv", "depthwise", "residual"), []
        if kind == "depthwise":
            size = net.pick((3, 3), (3, 3), (5, 5), (1, 4))
            y = net.linear(x, channels, size, weights, groups=channels, **net.window(x, size))
        elif kind == "residual":
            y, others = net.linear(x, channels, (3, 3), weights, pads=(1, 1, 1, 1)), [x]
        else:
            size = net.pick((1, 1), (1, 1), (3, 3), (2, 5))
            y = net.linear(x, net.pick(2, 5, 8, 16, 34), size, weights, **net.window(x, size))
        dtype = net.pick(*["u8"] * 5, "i8", "i8", "u4", "u4", "i2", "i12", "u7")
        x = net.rescale(
            *net.pick([y, *others], [*others, y]),
            dtype=dtype,
            zero=net.zero_point(dtype, y.shape[-1]),
            shift=net.pick(22, 22, 30, rng.integers(14, 34, y.shape[-1])),
            bias=net.pick(0, rng.integers(-(2**22), 2**22, y.shape[-1])),
            rounding=net.pick(*["half_up"] * 6, "floor", "half_even"),
            **net.pick({}, {}, {}, {"lo": 1}, {"hi": DType.parse(dtype).hi * 3 // 4}),
        )
        if net.pick(False, False, False, True):
            x = net.rescale(x)
    row = net.graph.add(ops.Slice((0, 0, 0), (1, 1, x.shape[-1]), (1, 1, 1)), x)
    return net.finish(x, net.rescale(net.linear(row, 10), dtype="i16"))


def mobile_network(seed):
    """Grouped convolutions, each ending in hard-swish, a table, or a gate for each channel."""
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 6), rng.choice([1, 3, 4, 9]), 12)
    net = Network(seed, shape, rng.choice(["u8", "i8", "u12"]), rng.choice([0, 77]))
    x, outputs = net.x, []
    for ending in rng.permutation(["hard-swish", "table", "gate", "residual"]):
        size, groups = net.pick((1, 1), (3, 3), (2, 5)), net.pick(2, 3, 6)
        filters, window = net.pick(12, 18, 48), net.window(x, size)
        if ending == "residual":
            filters, size, window = x.shape[-1], (3, 3), {"pads": (1, 1, 1, 1)}
        y = net.linear(x, filters, size, net.pick("i8", "i8", "i4"), groups=groups, **window)
        if ending == "hard-swish":
            y = net.rescale(y, dtype="i16", shift=16, lo=-2323, hi=7872)
            gate = net.rescale(y, dtype="u13", shift=16, bias=2**27, hi=net.pick(4095, 4096))
            y = net.graph.add_exact(ops.Mul(), y, gate)
        elif ending == "table":
            y = net.rescale(y, dtype="u16", zero=net.zero_point("u16", filters))
            rows, (lo, hi) = net.pick((), (filters,)), net.pick((-(2**15), 2**15), (0, 2**16))
            table = ops.Table(rng.integers(lo, hi, (*rows, 90)), -5000, net.pick(0, 7, 14, 15))
            if table.shift == 7 and not rows:
                table = replace(table, start=0, bows=table.entries // 5, mirrored=True)
            y = net.graph.add_exact(table, y)
        elif ending == "gate":
            y = net.rescale(y, zero=net.zero_point("u8", filters))
            gate = net.rescale(net.graph.add_exact(ops.Sum((0, 1)), y), dtype="u12", zero=9)
            y = net.graph.add_exact(ops.Mul(), y, gate)
        operands = [y, x] if ending == "residual" else [y]
        zero, shift = (
            net.zero_point("u8", filters),
            net.pick(22, 40) if ending != "residual" else 22,
        )
        outputs.append(x := net.rescale(*operands, zero=zero, shift=shift))
    return net.finish(*outputs)


def wide_network(seed):
    """Layers that suit Winograd's algorithm, the last with a residual."""
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 5), rng.choice([4, 8, 16, 20]), rng.choice([12, 15, 32]))
    net = Network(seed, shape, rng.choice(["u8", "i8"]), rng.choice([0, 77]))
    filters, dtype = net.pick(13, 16, 70), net.pick("u8", "i8", "u4")
    sums = net.linear(net.x, filters, (3, 3), pads=(1, 1, 1, 1))
    x = net.rescale(sums, dtype=dtype, zero=net.zero_point(dtype, filters))
    sums = net.linear(x, filters, (1, 3), pads=(0, 2, 0, 0))
    return net.finish(net.rescale(sums, x, dtype=net.pick("u8", "i12")))


def few_bit_network(seed):
    """Weights and activations of 1 to 4 bits, with thresholds and pools."""
    rng = np.random.default_rng(seed)
    net = Network(seed, (rng.integers(2, 12), rng.integers(2, 12), 3))
    x = net.x
    for _ in range(4):
        size, weights = net.pick((1, 1), (3, 3)), net.pick("bipolar", "bipolar", "i2", "u1")
        y = net.linear(x, net.pick(16, 24, 20, 64, 136), size, weights, **net.window(x, size))
        pool = net.pick(None, None, (2, 2), (1, 2), (3, 3))
        if pool and min(np.subtract(y.shape[:2], pool)) >= 0:
            y = net.graph.add(ops.MaxPool(pool, strides=pool), y)
        dtype = net.pick("bipolar", "u2", "i2", "u1", "u3", "i4")
        if dtype in ("u3", "i4"):
            x = net.rescale(y, dtype=dtype, zero=net.pick(0, 2))
        else:
            x = net.threshold(y, dtype)
    flat = net.graph.add(ops.Reshape((x.type.size,)), x)
    return net.finish(x, net.linear(flat, 18, weights="bipolar"))
