"""Few-bit networks with every kind of quantizer, weights and wiring, against their executors."""

import itertools

import numpy as np
import onnx
import pytest

import qir
from tests.end_to_end.checks import assert_same_everywhere, least_sqnr, outputs_of
from tests.support.few_bit_blocks import ACTIVATIONS, BODIES, WEIGHTS, few_bit_model, quant
from tests.support.onnx_models import Model
from tests.support.qonnx_executor import qonnx_outputs

HEADS = ("linear", "Softmax", "LogSoftmax")
CHOICES = map(itertools.cycle, (WEIGHTS, BODIES, (2, 1), HEADS))
CASES = list(zip(ACTIVATIONS, *CHOICES, strict=False))


def saved(case, folder):
    """The model's file, and samples for it."""
    m, y, shape = few_bit_model(*case)
    proto = m.proto(y)
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, 1, [1, 5]))
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx", m.random(3, *shape)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_order_of_passes_keeps_the_results(case, tmp_path):
    path, x = saved(case, tmp_path)
    source, expected = qir.load(path), qonnx_outputs(path, x)
    for pipeline in ("fold,compact", "fixpoint,fold", "fold,fixpoint"):
        (y,) = outputs_of(qir.compile(source, pipeline), x)
        # Rounding can move a value across a threshold, in a rare sample.
        each = [least_sqnr([a], [b]) for a, b in zip(expected, y, strict=True)]
        assert np.median(each) > 55, pipeline


@pytest.mark.parametrize("case", CASES[::5], ids=str)
def test_backends_and_files_agree(case, tmp_path):
    path, x = saved(case, tmp_path)
    assert_same_everywhere(qir.compile(qir.load(path)), x, tmp_path)


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, x, level: m.Sub(m.Mul(level, 1.7), 0.9),  # one level spans the output's range
        lambda m, x, level: m.Div(level, m.Add(m.Sigmoid(x), 0.5)),  # by a far finer divisor
    ],
)
def test_one_bit_levels_keep_their_meaning_in_wide_results(finish, tmp_path):
    m = Model()
    source, x = m.input("batch", 8), m.random(4, 8)
    path = m.save(tmp_path, finish(m, source, quant(m, source, 1.0, 1, signed=0)))
    program = qir.compile(qir.load(path))
    assert least_sqnr(outputs_of(qir.load(path), x), outputs_of(program, x)) > 60
    assert_same_everywhere(program, x, tmp_path)


def test_a_layer_weighs_wide_and_narrow_channels_alike(tmp_path):
    m = Model()
    source, x = m.input("batch", 8), m.random(4, 8)
    joined = m.Concat(quant(m, source, 2.0**-13, 16), quant(m, source, 1.0, 2), axis=1)
    path = m.save(tmp_path, m.MatMul(joined, m.random(16, 3)))
    program = qir.compile(qir.load(path))
    assert least_sqnr(outputs_of(qir.load(path), x), outputs_of(program, x)) > 60


def test_a_fine_value_keeps_its_scale_beside_a_coarse_one(tmp_path):
    m = Model()
    source, x = m.input("batch", 64), m.random(8, 64)
    fine = m.Clip(m.Mul(quant(m, source, 0.013, 8), 0.7), -0.9, 0.9)
    path = m.save(tmp_path, quant(m, m.Add(fine, quant(m, source, 0.87, 3)), 0.23, 5))
    program = qir.compile(qir.load(path))
    assert (outputs_of(qir.load(path), x)[0] == outputs_of(program, x)[0]).mean() > 0.99
    assert_same_everywhere(program, x, tmp_path)
