"""Functions over many octaves: against Python's integers and float64, and on every backend."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import DType, Graph

BACKENDS = ["numpy", "native", "onnxruntime"]


def relative_error(expected, got):
    return np.abs(np.float64(got) / expected - 1).max()


def near_powers_of_two(bits):
    near = [(1 << i) + d for i in range(bits - 1) for d in (-2, -1, 0, 1, 2)]
    return [x for x in [*near, *(-x for x in near)] if abs(x) < 1 << bits - 1] + [-1 << bits - 1]


def of_digits(graph, count, bits):
    """A wide integer from inputs of 21 bits each, since a runner takes and gives float32."""
    digits = [
        graph.input(f"d{i}", (count,), DType.parse("i21" if i == 2 else "u21")) for i in range(3)
    ]
    op = ops.Rescale([1 << 21 * i for i in range(3)])
    return graph.add(op, *digits, dtype=DType.integer(bits, signed=True))


def digits_of(numbers):
    parts = [[x & 2**21 - 1, x >> 21 & 2**21 - 1, x >> 42] for x in numbers]
    return {f"d{i}": np.float32([column]) for i, column in enumerate(zip(*parts, strict=True))}


def exactly(graph, y, backend, inputs):
    """The integers of `y`, fetched in two halves."""
    high = graph.add_exact(ops.Rescale((1,), 24, rounding="floor"), y)
    low = graph.add(ops.Rescale((1, -(1 << 24))), y, high, dtype=DType.parse("u24"))
    graph.set_outputs({"high": high, "low": low})
    high, low = (np.int64(x[0]) for x in qir.build(graph, backend).run(inputs).values())
    return ((high << 24) + low).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("bits", "result"), [(20, "u16"), (32, "i32"), (62, "i47")])
def test_bit_length_and_shift_agree_with_python(backend, bits, result):
    numbers, dtype = near_powers_of_two(bits) * 4, DType.parse(result)
    rng = np.random.default_rng(bits)
    amounts = [
        int(rng.choice([rng.integers(-62, 63), rng.integers(-3, 18) - x.bit_length()]))
        for x in numbers
    ]
    amounts = np.clip(amounts, -62, 62).tolist()
    graph = Graph()
    x = of_digits(graph, len(numbers), bits)
    n = graph.constant(amounts, dtype=DType.parse("i8"))
    shifted = graph.add(ops.Shift(), x, n, dtype=dtype)
    length = graph.add(ops.BitLength(), x, dtype=DType.parse("u8"))
    total = graph.add_exact(ops.Add(), shifted, length)
    expected = [
        min(max(((x << n + 63) + (1 << 62)) >> 63, dtype.lo), dtype.hi) + max(x, 0).bit_length()
        for x, n in zip(numbers, amounts, strict=True)
    ]
    assert exactly(graph, total, backend, digits_of(numbers)) == expected


def compiled(op, x, *others):
    """`op` of integer inputs that hold `x` exactly, as a program and as float64."""
    graph = Graph()
    operands = [
        graph.input(f"x{i}", (x.shape[1],), DType.parse("i32"), 2.0**-12)
        for i in range(1 + len(others))
    ]
    graph.set_outputs({"y": graph.add(op, *operands)})
    inputs = {node.name: np.float32(v) for node, v in zip(operands, (x, *others), strict=True)}
    program = qir.compile(graph, "fixpoint", calib=inputs)
    results = [qir.build(program, backend).run(inputs)["y"] for backend in BACKENDS]
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])
    return results[0], op.compute(*(np.float64(v) for v in inputs.values()))


def octaves(lo, hi, seed=0):
    return np.rint(2 ** np.random.default_rng(seed).uniform(lo + 12, hi + 12, (1, 500))) / 2**12


def test_log_is_accurate_over_thirty_octaves():
    got, expected = compiled(ops.Log(), octaves(-12, 18))
    assert np.abs(got - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("exponent", "span"), [(0.5, 30), (-0.5, 30), (1 / 3, 30), (-1, 16), (3, 6), (1.7, 10)]
)
def test_powers_keep_their_relative_precision(exponent, span):
    x = octaves(18 - span, 18)
    x = x * np.where(np.arange(500) % 2, -1, 1) if exponent == round(exponent) else x
    graph = Graph()
    y = graph.add(ops.Power(exponent), graph.input("x", (500,), DType.parse("i32"), 2.0**-12))
    graph.set_outputs({"y": graph.add(ops.Log(), graph.add(ops.Abs(), y)), "power": y})
    got = qir.build(qir.compile(graph, "fixpoint", calib=np.float32(x))).run({"x": np.float32(x)})
    assert relative_error(x**exponent, got["power"]) < 5e-4


def test_the_root_of_zero_is_zero():
    got, _ = compiled(ops.Power(0.5), np.array([[0, 4, 1e4]]))
    np.testing.assert_allclose(got, [[0, 2, 100]], 2e-4)


@pytest.mark.parametrize("middle", [-30, 0, 17, 60])
def test_exp_gives_results_of_any_size(middle):
    got, expected = compiled(ops.Exp(), middle + np.arange(-64, 64)[None] / 64)
    assert relative_error(expected, got) < 1e-3


def test_a_quotient_of_numbers_of_any_size():
    divisor = octaves(-4, 17) * np.where(np.arange(500) % 2, -1, 1)
    got, expected = compiled(
        ops.Div(), np.rint(divisor * octaves(-1, 1, 1) * 2**12) / 2**12, divisor
    )
    assert relative_error(expected, got) < 5e-4


@pytest.mark.parametrize("divisors", [1, 3])
def test_quotients_keep_the_precision_of_channels_of_unlike_size(divisors):
    graph, steps = Graph(), np.array([1e-9, 1, 1e6])
    a = graph.input("a", (3,), DType.parse("i24"), steps)
    y = graph.add(ops.Div(), a, graph.input("b", (divisors,), DType.parse("i24"), 2.0**-20))
    graph.set_outputs({"y": graph.add(ops.Quantize(), y, dtype=DType.parse("i16"), step=steps)})
    rng = np.random.default_rng(0)
    x = rng.integers(10**4, 2 * 10**4, (16, 3)) * steps, rng.uniform(1, 2, (16, divisors))
    got = qir.build(qir.compile(graph, "lower"), "numpy")(*x)
    assert relative_error(x[0] / x[1], got) < 5e-4


@pytest.mark.parametrize("op", [ops.Sin(), ops.Cos(), ops.Floor(), ops.Ceil(), ops.Round()])
def test_functions_that_repeat_need_no_range(op):
    graph = Graph()
    graph.set_outputs({"y": graph.add(op, graph.input("x", (500,)))})
    x = np.float32(np.random.default_rng(0).integers(-(2**18), 2**18, (1, 500)) / 8)
    got = qir.build(qir.compile(graph, "fixpoint"))(x)
    np.testing.assert_allclose(got, op.function(np.float64(x)), atol=2e-4)


def test_a_function_that_no_table_follows_is_refused():
    class Ripple(ops.Pointwise):
        name = "ripple"

        def function(self, x):
            return np.sin(x)

    graph = Graph()
    graph.set_outputs({"y": graph.add(Ripple(), graph.input("x", (4,), range=(-3e4, 3e4)))})
    with pytest.raises(qir.QirError, match="no table follows"):
        qir.compile(graph, "fixpoint")


def test_a_log_power_spectrum_keeps_its_quiet_frames():
    rng, graph = np.random.default_rng(0), Graph()
    x = graph.input("x", (32,), DType.parse("i16"), 2.0**-15)
    re, im = (graph.add(ops.Dense(), x, graph.constant(rng.normal(size=(8, 32)))) for _ in range(2))
    power = graph.add(ops.Add(), *(graph.add(ops.Power(2), part) for part in (re, im)))
    bands = graph.add(
        ops.Dense(), power, graph.constant(rng.random((3, 8))), graph.constant([1e-9] * 3)
    )
    graph.set_outputs({"y": graph.add(ops.Log(), bands)})
    loudness = 2.0 ** rng.uniform(2, 13, (64, 1))
    samples = np.float32(np.rint(rng.uniform(-4, 4, (64, 32)) * loudness) / 2**15)
    got = qir.build(qir.compile(graph, "fixpoint"))(samples)
    assert np.abs(got - qir.build(graph)(samples)).max() < 0.01


def energy_network(rng):
    """A layer, some squares or magnitudes, layers that keep their ratios, and a function that
    needs the small ones: all at any scale."""
    graph = Graph()

    def constant(*shape, signed=False):
        draws = rng.normal(size=shape) if signed else rng.uniform(0.1, 1, shape)
        return graph.constant(draws * 10 ** rng.uniform(-3, 3))

    def energy():
        y = graph.add(ops.Dense(), x, constant(6, 5, signed=True))
        op = [ops.Power(2), ops.Power(2), ops.Abs(), ops.Power(4), None][rng.integers(5)]
        return graph.add(op, y) if op else graph.add(ops.Mul(), y, y)

    x = graph.input("x", (4, 4, 5))
    y = graph.add(ops.Mean((0,)), energy())
    steps = [
        lambda: graph.add(ops.Mul(), y, constant(y.shape[-1])),
        lambda: graph.add(ops.Dense(), y, constant(6, y.shape[-1])),
        lambda: graph.add(ops.Add(), y, graph.add(ops.Transpose((0, 1, 2)), y)),
        lambda: graph.add(ops.AvgPool((1, 2), pads=(0, 0, 0, 1)), y),
        lambda: graph.add(ops.MaxPool((1, 2), pads=(0, 1, 0, 0)), y),
        lambda: graph.add(ops.Concat(2), y, graph.add(ops.Mul(), y, graph.constant(3.0))),
        lambda: graph.add(ops.Clip(1e-20), y),
        lambda: graph.add(ops.Power(0.5), y),
    ]
    for step in rng.integers(len(steps), size=rng.integers(4)):
        y = steps[step]()
    ends = [
        lambda: graph.add(ops.Log(), y),
        lambda: graph.add(ops.Log(), graph.add(ops.Power(-0.5), y)),
        lambda: graph.add(ops.Power(1 / 3), y),
        lambda: graph.add(ops.Div(), y, graph.add(ops.Sum((2,)), y)),
    ]
    graph.set_outputs({"y": ends[rng.integers(len(ends))]()})
    return graph


@pytest.mark.parametrize("seed", range(40))
def test_random_energies_over_40_decibels_of_loudness(seed):
    rng = np.random.default_rng(seed)
    graph = energy_network(rng)
    x = np.float32(rng.normal(size=(64, 4, 4, 5)) * 10 ** rng.uniform(-1, 1, (64, 1, 1, 1)))
    program = qir.compile(
        graph, "fixpoint" if seed % 2 else "quantize(activations=16)", calib=x[:48]
    )
    expected, got = (qir.build(g, "numpy")(x[48:]) for g in (graph, program))
    assert 10 * np.log10(expected.var() / np.mean((got - expected) ** 2)) > (40 if seed % 2 else 25)


def test_a_declared_range_keeps_the_small_values_under_a_logarithm():
    graph = Graph()
    graph.set_outputs({"y": graph.add(ops.Log(), graph.input("x", (3,), range=(0, 1e6)))})
    x = np.float32([[1.045, 30, 9e5]])
    np.testing.assert_allclose(qir.build(qir.compile(graph, "fixpoint"))(x), np.log(x), atol=1e-3)
