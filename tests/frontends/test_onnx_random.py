"""Random chains of layers and layout changes, against onnxruntime."""

import math

import numpy as np
import pytest

import qir
from tests.support.onnx_models import Model, checked_import, onnxruntime_outputs


class Chain:
    """Each step takes the value `y` of `shape`, batch apart, and returns the next of both."""

    def __init__(self, m):
        self.m, self.pick = m, lambda items: items[m.rng.integers(len(items))]

    def number(self, lo, hi):
        return int(self.m.rng.integers(lo, hi + 1))

    def transpose(self, y, shape):
        order = self.m.rng.permutation(len(shape)).tolist()
        return self.m.Transpose(y, perm=[0, *(i + 1 for i in order)]), [shape[i] for i in order]

    def reshape(self, y, shape):
        left, new = math.prod(shape), []
        for _ in range(self.number(0, 3)):
            new.append(self.pick([d for d in range(1, left + 1) if left % d == 0]))
            left //= new[-1]
        return self.m.Reshape(y, [0, *new, -1]), [*new, left]

    def scale(self, y, shape):
        operand = self.m.random(*(self.pick([1, n]) for n in shape[self.number(0, len(shape)) :]))
        return self.pick([self.m.Mul, self.m.Sub, self.m.Max, self.m.PRelu])(y, operand), shape

    def residual(self, y, shape):
        other, _ = self.transpose(y, shape)
        return self.m.Add(y, self.m.Reshape(other, [0, *shape])), shape

    def gate(self, y, shape):
        axes = self.m.rng.permutation(len(shape))[: self.number(1, len(shape))] + 1
        reduce = self.pick([self.m.ReduceMean, self.m.ReduceMax, self.m.ReduceMin])
        return self.m.Mul(self.m.Sigmoid(reduce(y, axes)), y), shape

    def concat(self, y, shape):
        axis = self.number(1, len(shape))
        other = self.m.Softmax(y, axis=self.number(1, len(shape)))
        return self.m.Concat(other, y, axis=axis), self.resized(shape, axis, 2 * shape[axis - 1])

    def slice(self, y, shape):
        axis, step = self.number(1, len(shape)), self.pick([1, 2, -1, -2])
        start, end = self.number(0, shape[axis - 1] - 1), 10**6 * step
        length = len(range(shape[axis - 1])[start:end:step])
        return self.m.Slice(y, [start], [end], [axis], [step]), self.resized(shape, axis, length)

    def pad(self, y, shape):
        axis, pads = self.number(1, len(shape)), [self.number(0, 2), self.number(0, 2)]
        y = self.m.Pad(y, pads, 0.5, [axis], mode=self.pick(["constant", "edge"]))
        return y, self.resized(shape, axis, shape[axis - 1] + sum(pads))

    def dense(self, y, shape):
        return self.m.MatMul(y, self.m.random(shape[-1], 3) / shape[-1]), [*shape[:-1], 3]

    def batch_norm(self, y, shape):
        return self.m.BatchNormalization(y, *np.abs(self.m.random(4, shape[0])) + 0.5), shape

    def conv(self, y, shape):
        if len(shape) not in (2, 3):
            return y, shape
        rank, groups = len(shape) - 1, self.pick([1, shape[0]])
        size, stride, dilation = (self.number(1, 3) for _ in range(3))
        window = {"strides": [stride] * rank, "dilations": [dilation] * rank, "group": groups}
        span = (size - 1) * dilation + 1
        if self.number(0, 1):
            weights = self.m.random(2 * groups, shape[0] // groups, *[size] * rank) / shape[0]
            y = self.m.Conv(y, weights, pads=[span - 1] * rank + [0] * rank, **window)
            return y, [2 * groups, *((n - 1) // stride + 1 for n in shape[1:])]
        pads, extra = [self.number(0, span - 1)] * rank + [0] * rank, self.number(0, stride - 1)
        weights = self.m.random(shape[0], 2, *[size] * rank) / shape[0]
        y = self.m.ConvTranspose(y, weights, pads=pads, output_padding=[extra] * rank, **window)
        return y, [2 * groups, *((n - 1) * stride + span - pads[0] + extra for n in shape[1:])]

    @staticmethod
    def resized(shape, axis, length):
        return [*shape[: axis - 1], length, *shape[axis:]]

    STEPS = (transpose, reshape, scale, residual, gate, concat, slice, pad, dense, batch_norm, conv)


def random_model(seed, batch):
    m = Model(seed=seed)
    chain = Chain(m)
    first = shape = [chain.pick([1, 2, 3, 4, 6]) for _ in range(chain.number(1, 3))]
    y = m.Identity(m.input(batch, *shape))
    for _ in range(8):
        if math.prod(shape) < 2000:
            y, shape = chain.pick(Chain.STEPS)(chain, y, shape)
    return m, y, first


@pytest.mark.parametrize("batch", ["n", 3])
def test_random_chains_match_onnxruntime(tmp_path, batch):
    for seed in range(150):
        m, y, shape = random_model(seed, batch)
        checked_import(m.save(tmp_path, y), m.random(3, *shape))


@pytest.mark.parametrize("alignment", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resizing_picks_the_elements_that_onnxruntime_does(tmp_path, alignment, rounding):
    options = {"coordinate_transformation_mode": alignment, "nearest_mode": rounding}
    for length in (6, 7, 14, 20, 26):
        m = Model()
        x = m.input(1, 1, length)
        outputs = [m.Resize(x, "", "", [1, 1, size], **options) for size in range(1, 48)]
        outputs += [m.Resize(x, "", [1, 1, scale], **options) for scale in (0.6, 0.7, 1.3, 1.7)]
        checked_import(m.save(tmp_path, *outputs), m.random(1, 1, length))


def test_a_first_axis_that_is_no_batch_makes_the_whole_tensor_a_sample(tmp_path):
    for seed in range(30):
        m, y, shape = random_model(seed, 3)
        path, x = m.save(tmp_path, m.Softmax(y, axis=0)), m.random(3, *shape)
        result = qir.build(qir.load(path))(x[None])
        np.testing.assert_allclose(result, onnxruntime_outputs(path, {"x": x}), atol=1e-4)
