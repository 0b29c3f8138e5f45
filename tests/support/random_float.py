"""Random float networks, over every float op, with or without quantizers."""

import math
import typing

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, DType
from qir.ir.rounding import Rounding
from tests.support.random_grower import PROBES, Grower

_ACTIVATIONS = (
    *(ops.Relu(),) * 6,
    *(ops.Clip(0, 6), ops.Clip(-1, 1), ops.HardSwish(), ops.Silu()) * 2,
    *(ops.LeakyRelu(0.1), ops.Elu(0.7), ops.Gelu(), ops.Gelu(True), ops.Sigmoid(), ops.Tanh()),
)
_SMOOTH = (ops.Softplus(), ops.Erf(), ops.Abs(), ops.Sin(), ops.Cos(), ops.Power(2))
_OF_POSITIVES = (ops.Log(), ops.Exp(), ops.Power(0.5), ops.Power(-1))


class FloatGrower(Grower):
    """`steps` (floor, ceil, round) is left out unless asked for: it magnifies rounding noise."""

    LAYERS = (
        *("conv",) * 7,
        *("depthwise", "dense", "residual", "max_pool", "avg_pool", "function") * 2,
        *("arithmetic", "gate", "sum_pool", "reduce", "max", "softmax", "resample", "batch_norm"),
        *("reshape", "transpose", "slice", "take", "pad", "concat"),
    )

    def __init__(self, seed, quantized=False):
        super().__init__(seed)
        self.quantized = quantized

    def first(self):
        if self.chance(0.5):
            return super().first()
        planes = self.input((self.pick((1, 3, 5)), self.between(4, 9), self.between(4, 11)))
        self.activations.append(self.add(ops.Transpose((1, 2, 0)), planes))
        return self.activations[-1]

    def input(self, shape):
        x = self.graph.input("x", shape)
        self.values[x] = np.float32(self.rng.standard_normal((PROBES, *shape)))
        return self.quantizer(x)

    def reals(self, x):
        return x.type.real(self.values[x])

    def quantizer(self, x):
        if not self.quantized:
            return x
        per = self.pick(((), (), x.shape[-1:]))
        reals = self.reals(x).reshape(-1, x.type.channels)
        if self.chance(0.2):
            dtype = DType.parse(self.pick(("bipolar", "u2", "i3")))
            count = 1 if dtype == BIPOLAR else dtype.hi - dtype.lo
            at = np.sort(self.rng.normal(reals.mean(), reals.std() + 0.1, (*per, count)))
            strict, sign = self.rng.random(count) < 0.5, self.rng.choice([-1, 1], per)
            op = ops.Threshold(at, strict, sign=sign, base=0 if dtype == BIPOLAR else dtype.lo)
            return self.add(op, x, dtype=dtype, step=self.rng.uniform(0.3, 1))
        dtype = DType.parse(self.pick(("i8", "i8", "u8", "u8", "i4", "u3", "i16")))
        lo, hi = min(reals.min(), 0), max(reals.max(), 0.1)
        step = (hi - lo) / (dtype.hi - dtype.lo) * self.rng.uniform(0.8, 1.2, per)
        zero = np.clip(dtype.lo - np.rint(lo / step), dtype.lo, dtype.hi)
        rounding = self.pick(typing.get_args(Rounding)) if self.chance(0.3) else "half_even"
        op = ops.Quantize(rounding, lo=self.pick((None, None, dtype.lo + 1)))
        return self.add(op, x, dtype=dtype, step=step, zero=zero)

    def weights(self, reals):
        if not self.quantized:
            return self.constant(reals, name="w")
        dtype = DType.parse(self.pick(("i8", "i8", "i4", "i2")))
        step = np.abs(reals).max(tuple(range(1, reals.ndim)), keepdims=True) / dtype.hi
        return self.constant(np.rint(reals / step), name="w", dtype=dtype, step=step)

    def linear(self, op, x, weight_shape, attributes):
        power = np.mean(self.reals(x) ** 2) * math.prod(weight_shape[1:])
        operands = [x, self.weights(self.rng.normal(0, max(power, 0.1) ** -0.5, weight_shape))]
        if self.chance(0.7):
            operands.append(self.constant(self.rng.normal(0, 0.3, weight_shape[0]), name="b"))
        y = self.add(op(**attributes), *operands)
        y = self.batch_norm(y) if self.chance(0.4) else y
        return self.quantizer(self.activation(y) if self.chance(0.75) else y)

    def batch_norm(self, x):
        reals, count = self.reals(x).reshape(-1, x.type.channels), x.type.channels
        gamma = self.rng.uniform(0.5, 1.5, count) * self.rng.choice([1, 1, 1, -1], count)
        statistics = (gamma, self.rng.normal(0, 0.3, count), reals.mean(0), reals.var(0) + 0.1)
        return self.add(ops.BatchNorm(1e-3), x, *map(self.constant, statistics))

    def activation(self, x):
        if self.chance(0.06):
            return self.add(ops.LeakyRelu(self.rng.uniform(-0.1, 0.5, x.type.channels)), x)
        return self.add(self.pick(_ACTIVATIONS), x)

    def positive(self, x):
        return self.add(ops.Add(), self.add(ops.Sigmoid(), x), self.constant(0.5))

    def function(self, x):
        if self.chance(0.4):
            return self.quantizer(self.add(self.pick(_OF_POSITIVES), self.positive(x)))
        return self.quantizer(self.add(self.pick(_SMOOTH), x))

    def steps(self, x):
        return self.add(self.pick((ops.Floor(), ops.Ceil(), ops.Round())), x)

    def residual(self, x):
        return self.quantizer(self.activation(self.add(ops.Add(), self.branch(x), self.earlier(x))))

    def arithmetic(self, x):
        op = self.pick((ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, ops.Div))
        if self.chance(0.5):
            other = self.constant(self.rng.uniform(0.5, 1.5, self.broadcast_shape(x)))
        else:
            other = self.positive(self.partner(x)) if op is ops.Div else self.partner(x)
        operands = (x, other) if op is ops.Div else self.rng.permutation([x, other])
        return self.quantizer(self.add(op(), *operands))

    def gate(self, x):
        """Squeeze and excite."""
        self.need(len(x.shape) == 3)
        excited = self.branch(self.add(ops.Mean((0, 1)), x))
        return self.quantizer(self.add(ops.Mul(), x, self.add(ops.Sigmoid(), excited)))

    def avg_pool(self, x):
        size, sliding = self.window(x)
        pads = sliding["pads"]
        counted = self.pick(((0, 0, 0, 0), pads, (*pads[:2], 0, 0)))
        return self.quantizer(self.add(ops.AvgPool(size, counted, **sliding), x))

    def sum_pool(self, x):
        size, sliding = self.window(x)
        return self.batch_norm(self.add(ops.SumPool(size, **sliding), x))

    def reduce(self, x):
        if self.chance(0.3):
            return self.batch_norm(self.add(ops.Sum(self.axes(x)), x))
        return self.quantizer(self.add(ops.Mean(self.axes(x)), x))

    def softmax(self, x):
        return self.add(ops.Softmax(self.pick((self.axis(x), len(x.shape) - 1))), x)

    def resample(self, x):
        axis = self.axis(x)
        last = x.shape[axis] - 1
        where = np.linspace(0, last, self.between(1, 2 * last + 2))
        below, fraction = np.floor(where), where % 1
        indices = np.stack([below, np.minimum(below + 1, last)], -1)
        return self.add(ops.Resample(axis, indices, np.stack([1 - fraction, fraction], -1)), x)
