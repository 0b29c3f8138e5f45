"""Random integer programs, over every integer op and attribute."""

from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, DType
from tests.support.random_grower import PROBES, Grower

_ACTIVATIONS = "i8 i8 i8 i8 u8 u8 u8 u8 u1 u2 i2 u3 u4 i4 i6 u7 i12 i16 i16 u16 i24 i32"
_WEIGHTS = "i8 i8 i8 i8 i8 i8 bipolar bipolar i2 i2 i3 i4 i4 u4 u8 i7 i12 i16"
_ROUNDINGS = ("half_up", "half_up", "half_up", "half_even", "half_away", "floor")


class IntegerGrower(Grower):
    LAYERS = (
        *("conv",) * 7,
        *("depthwise", "dense", "residual", "arithmetic") * 2,
        *("rescale", "threshold", "spaced_threshold", "table", "gate", "sum_pool", "sum"),
        "pooled_conv",
        *("max_pool", "max_pool", "max", "reshape", "transpose", "slice", "take", "pad", "concat"),
    )

    def keep(self, node):
        self.need(not node.is_float)
        return super().keep(node)

    def exact(self, op, *inputs):
        return self.keep(self.graph.add_exact(op, *inputs, step=2.0 ** -self.between(0, 8)))

    def dtype(self, names):
        return DType.parse(self.pick(names.split()))

    def draw(self, dtype, shape):
        """Stored numbers from all of `dtype`."""
        if dtype == BIPOLAR:
            return self.rng.choice([-1, 1], shape)
        return self.rng.integers(dtype.lo, dtype.hi + 1, shape)

    def per(self, channels):
        """The shape of an attribute that is per tensor or per channel."""
        return self.pick(((), (channels,)))

    def declared(self, dtype, channels):
        """A step and a zero point. Steps are powers of two, so that reals convert exactly."""
        has_zero = dtype != BIPOLAR and dtype.bits <= 16 and self.chance(0.45)
        zero = self.draw(dtype, self.per(channels)) if has_zero else 0
        step = 2.0 ** -self.rng.integers(0, 8, self.per(channels))
        return {"dtype": dtype, "step": step, "zero": zero}

    def input(self, shape):
        dtype = self.dtype("i8 i8 i8 u8 u8 u8 bipolar u1 u2 i2 u4 i4 i12 i16 u16 i24")
        x = self.graph.input("x", shape, **self.declared(dtype, shape[-1]))
        self.values[x] = self.draw(dtype, (PROBES, *shape)) - x.type.zero
        return x

    def linear(self, op, x, weight_shape, attributes):
        return self.narrow(self.accumulate(op, x, weight_shape, attributes))

    def pooled_conv(self, x):
        return self.narrow(self.max_pool(self.accumulate(ops.Conv, x, *self.conv_geometry(x))))

    def accumulate(self, op, x, weight_shape, attributes):
        dtype, filters = self.dtype(_WEIGHTS), weight_shape[0]
        zero = 0
        if not dtype.signed:
            zero = self.draw(dtype, self.pick(((), (filters,) + (1,) * (len(weight_shape) - 1))))
        stored = self.draw(dtype, weight_shape)
        if self.chance(0.1):
            stored[0] = self.pick((dtype.lo, dtype.hi))
        operands = [x, self.constant(stored, name="w", dtype=dtype, zero=zero)]
        shift = self.between(1, 6) if self.chance(0.08) and dtype.bits > 4 else 0
        if self.chance(0.7):
            reach = min(x.bounds.magnitude * dtype.hi >> shift, 2**28) + 1
            bias = self.rng.integers(-reach, reach, filters)
            operands.append(self.constant(bias, name="b", dtype=DType.parse("i32")))
        return self.exact(op(product_shift=shift, **attributes), *operands)

    def narrow(self, x):
        """Bring a wide value back to the width of an activation, or now and then leave it."""
        kind = self.rng.random()
        if kind < 0.06 and x.bounds.signed_bits <= 32:
            return x
        if kind < 0.3:
            return self.pick((self.threshold, self.threshold, self.spaced_threshold))(x)
        return self.rescale(x)

    def spread(self, values, shape):
        """The mean of the probes' `values`, and their deviation, per tensor or per channel."""
        values = np.float64(values).reshape(-1, *shape)
        return values.mean(0), np.maximum(values.std(0), 1)

    def rescale(self, *operands):
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        dtype, per = self.dtype(_ACTIVATIONS), self.per(shape[-1])
        declared = self.declared(dtype, shape[-1])
        zero = np.mean(declared["zero"]) if per == () else declared["zero"]
        gains, offset = [], (dtype.lo + dtype.hi) / 2 - zero
        for x in operands:
            mean, deviation = self.spread(self.values[x], per if x.shape[-1:] == per else ())
            gain = 2.0**dtype.bits / deviation / len(operands) * self.rng.uniform(0.1, 0.4, per)
            gains.append(gain * (self.rng.choice([-1, 1], per) if self.chance(0.15) else 1))
            offset = offset - gains[-1] * mean
        # Short multipliers give small shifts, and so many ties.
        bits = self.pick((1, 3, 8, 15, 15, 31, 31))
        bits = min(bits, 60 - max(x.bounds.signed_bits for x in operands))
        largest = np.abs(gains).max(0)
        largest = largest if self.chance(0.6) else largest.max()
        shift = np.clip(bits - 1 - np.floor(np.log2(largest)), 0, 58 - dtype.bits).astype(int)
        multipliers = [np.trunc(gain * 2.0**shift) for gain in gains]
        centred = np.abs(offset).max() < 2.0**dtype.bits / 4
        bias = 0 if centred and self.chance(0.7) else np.rint(offset * 2.0**shift)
        self.need(max(np.abs(a).max() for a in (*multipliers, bias)) < 2**62)
        limits = {}
        if self.chance(0.35) and dtype.bits > 2:
            quarter = 1 << dtype.bits - 2
            limits["lo"] = dtype.lo + self.between(0, quarter)
            limits["hi"] = self.pick((None, dtype.hi - self.between(0, quarter)))
        op = ops.Rescale(multipliers, shift, bias, self.pick(_ROUNDINGS), **limits)
        return self.add(op, *operands, **declared)

    def residual(self, x):
        others = [self.partner(x) for _ in range(self.pick((1, 1, 1, 2)))]
        if len(x.shape) == 3 and self.chance(0.5):
            channels = x.type.channels
            x = self.accumulate(ops.Conv, x, (channels, 3, 3, channels), {"pads": (1, 1, 1, 1)})
        elif self.chance(0.3):
            others[0] = self.max(others[0])
        return self.rescale(*self.rng.permutation([x, *others]))

    def staircase(self, x):
        """How many thresholds, their attributes, and the type of their count."""
        dtype = self.dtype("bipolar bipolar bipolar u1 u2 u2 u2 i2 u3 u4 i4 i5 u8")
        declared = self.declared(dtype, x.type.channels)
        zero = self.pick((0, 0, int(np.max(declared["zero"]))))
        count = 1 if dtype == BIPOLAR else max(dtype.hi - dtype.lo - self.pick((0, 0, 1)), 1)
        sign = self.rng.choice([-1, 1], self.per(x.type.channels)) if self.chance(0.4) else 1
        base = 0 if dtype == BIPOLAR else dtype.lo - zero
        return count, {"sign": sign, "base": base}, {**declared, "zero": zero}

    def threshold(self, x):
        count, attributes, declared = self.staircase(x)
        seen = (np.int64(self.values[x]) * attributes["sign"]).reshape(-1, x.type.channels)
        at = self.rng.choice(seen, count).T + self.rng.integers(0, 2, count)
        if self.chance(0.2):
            at[0, -1], at[-1, 0] = x.bounds.magnitude + 300, -x.bounds.magnitude - 300
        at = np.sort(at if self.chance(0.8) else at[0])
        return self.add(ops.IntThreshold(at, **attributes), x, **declared)

    def spaced_threshold(self, x):
        count, attributes, declared = self.staircase(x)
        signed = np.int64(self.values[x]) * attributes["sign"]
        mean, deviation = np.atleast_1d(*self.spread(signed, self.per(x.type.channels)))
        ratios, shift = np.cumsum(self.rng.integers(1, 4, count)), self.between(0, 8)
        gamma = np.ceil(3 * deviation * 2**shift / ratios[-1])
        delta = np.rint(mean * 2**shift - gamma * ratios.mean())
        self.need(np.abs([gamma, delta]).max() < 2**31)
        op = ops.SpacedThreshold(ratios, gamma, delta, shift, **attributes)
        return self.add(op, x, **declared)

    def table(self, x):
        dtype = self.dtype("i8 i8 u8 u8 u4 i2 i16 u16 i24")
        declared = self.declared(dtype, x.type.channels)
        lo, hi = x.bounds.least, x.bounds.greatest
        if self.chance(0.3):
            lo, hi = lo + (hi - lo) // 5, hi - (hi - lo) // 5
        shift = max((hi - lo).bit_length() - self.pick((4, 8, 9)), 0)
        rows = (x.type.channels,) if np.ndim(declared["zero"]) else self.per(x.type.channels)
        stored = self.draw(dtype, (*rows, ((hi - lo) >> shift) + 2))
        entries = stored - np.asarray(declared["zero"])[..., None]
        op = ops.Table(entries, lo, shift)
        if lo < 0 < hi and entries.flat[0] % 3 == 0:
            op = replace(op, start=0, mirrored=True)
        if entries.ndim == 1 and shift and op.span <= 2**16 and entries[0] % 2:
            # A parabola whose bow is under its rise stays between its entries.
            op = replace(op, bows=op.rises * np.resize([3, -2, 0, 1, -3], len(entries)) // 4)
        return self.add(op, x, **declared)

    def arithmetic(self, x):
        op = self.pick((ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, ops.Div))
        if self.chance(0.35):
            dtype = self.dtype("i4 i8 u8 i16")
            other = self.constant(self.draw(dtype, self.broadcast_shape(x)), dtype=dtype)
        else:
            other = self.partner(x)
            other = self.max(other) if self.chance(0.3) else other
        if op is ops.Div:
            x = self.exact(ops.Mul(), x, self.constant(1000, dtype=DType.parse("i16")))
        return self.narrow(self.exact(op(), *self.rng.permutation([x, other])))

    def gate(self, x):
        """Squeeze and excite."""
        self.need(len(x.shape) == 3)
        pooled = self.rescale(self.exact(ops.Sum((0, 1)), x))
        return self.rescale(self.exact(ops.Mul(), x, self.table(self.branch(pooled))))

    def sum_pool(self, x):
        size, sliding = self.window(x)
        return self.narrow(self.exact(ops.SumPool(size, **sliding), x))

    def sum(self, x):
        return self.narrow(self.exact(ops.Sum(self.axes(x)), x))
