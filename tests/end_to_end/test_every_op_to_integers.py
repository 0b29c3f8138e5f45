"""Each op that edge models use, from a float ONNX file to an integer program."""

import itertools

import numpy as np
import pytest

import qir
from tests.end_to_end.checks import assert_same_everywhere, least_sqnr, outputs_of
from tests.support.onnx_blocks import BLOCKS, PLACES, SHAPES, model_with
from tests.support.onnx_models import Model, onnxruntime_outputs

# The least SQNR in dB, well under what the widths allow: a fault costs far more.
FLOORS = {
    "int8": 20,
    "int8-fast": 20,
    "int8-portable": 18,
    "pow2": 15,
    "w4a8": 12,
    "quantize(weights=16, activations=16)": 50,
    "quantize(accumulator=16)": 18,
}
CASES = [
    (kind, block, place, pipeline)
    for (kind, block), place, pipeline in zip(
        ((kind, block) for kind in BLOCKS for block in BLOCKS[kind]),
        itertools.cycle(PLACES),
        itertools.cycle(FLOORS),
    )
    if (block, place) not in (("normalize", "after_relu"), ("layer_norm", "after_relu"))
]


def samples(shape, count=256):
    return np.float32(np.random.default_rng(0).standard_normal((count, *shape)))


def sqnr(path, program, x):
    return least_sqnr(onnxruntime_outputs(path, {"x": x}), outputs_of(program, x))


def saved(folder, *choice):
    m, outputs = model_with(*choice)
    return m.save(folder, *outputs)


@pytest.mark.parametrize(("kind", "block", "place", "pipeline"), CASES)
def test_the_program_is_close_to_the_source(kind, block, place, pipeline, tmp_path):
    path, x = saved(tmp_path, kind, block, place), samples(SHAPES[kind], 32)
    program = qir.compile(qir.load(path), pipeline, calib=x)
    assert sqnr(path, program, x) > FLOORS[pipeline]


@pytest.mark.parametrize(
    ("kind", "block", "place", "pipeline"),
    [*CASES[::50], ("image", "pad_with_value", "first", "int8")],  # once miscompiled for AVX-512
)
def test_backends_and_files_agree(kind, block, place, pipeline, tmp_path):
    path, x = saved(tmp_path, kind, block, place), samples(SHAPES[kind], 8)
    assert_same_everywhere(qir.compile(qir.load(path), pipeline, calib=x), x * 3, tmp_path)


@pytest.mark.parametrize("input_range", [None, (-5, 5)])
@pytest.mark.parametrize(
    ("kind", "block", "place"),
    [
        ("signal", "hardswish", "last"),  # a bend that lies between the midpoints of a table
        ("image", "gelu", "last"),
        ("signal", "square", "first"),  # a 64-bit product that a reshape hands to a layer
        ("signal", "softsign", "first"),
        ("vector", "concat_last_axis", "between"),  # an accumulator beside a 16-bit value
        ("vector", "log_softmax", "last"),
    ],
)
def test_fixpoint_needs_no_samples(kind, block, place, input_range, tmp_path):
    path = saved(tmp_path, kind, block, place)
    program = qir.compile(qir.load(path), "fixpoint", input_range=input_range)
    assert sqnr(path, program, samples(SHAPES[kind], 8)) > 45


def test_a_sum_of_wide_squares_does_not_overflow(tmp_path):
    path, x = saved(tmp_path, "signal", "instance_norm", "after_relu"), samples(SHAPES["signal"])
    assert sqnr(path, qir.compile(qir.load(path), "fixpoint", calib=x), x) > 30


def test_a_divisor_may_round_to_zero(tmp_path):
    path, x = saved(tmp_path, "vector", "normalize", "after_relu"), samples(SHAPES["vector"])
    assert sqnr(path, qir.compile(qir.load(path), calib=x), x) > 10


@pytest.mark.parametrize("size", [1e-4, 1, 1e6])
@pytest.mark.parametrize(("pipeline", "floor"), [("int8", 30), ("fixpoint", 55)])
def test_values_may_be_tiny_or_huge(pipeline, floor, size, tmp_path):
    m, x = Model(), samples((6,)) * np.float32(size)
    hidden = m.HardSwish(m.MatMul(m.input("batch", 6), m.random(6, 6)))
    path = m.save(tmp_path, m.MatMul(hidden, m.random(6, 3)))
    assert sqnr(path, qir.compile(qir.load(path), pipeline, calib=x), x) > floor
