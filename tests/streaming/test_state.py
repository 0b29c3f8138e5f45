"""State that a model passes in and out: tying it, and running with it."""

import pickle

import numpy as np
import pytest

import qir
from qir import ops
from qir.data import open_data
from qir.errors import ModelError
from qir.state import play, suggestion, tie, with_state
from qir.testing import graph_of
from tests.support.onnx_models import Model, onnxruntime_outputs

RNG = np.random.default_rng(0)
LEAKY_SUM = """
    x = input() : f32[2]
    total = state(next=after, initial=[1, 2]) : f32[2]
    kept = mul(total, 0.5)
    after = add(kept, x)
    y = mul(after, 2)
    output y
    output after
"""


def leaky_sum(x):
    total, results = np.array([1.0, 2.0]), []
    for row in x:
        total = total / 2 + row
        results.append(2 * total)
    return np.array(results)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_a_runner_keeps_state_until_it_is_reset(backend):
    run, x = qir.build(graph_of(LEAKY_SUM), backend), RNG.normal(size=(7, 2))
    first = [*run(x[:3]), run(x[3])]
    copy = pickle.loads(pickle.dumps(run))
    np.testing.assert_allclose([*first, *run(x[4:])], leaky_sum(x), 1e-5)
    copy.reset()
    run.reset()
    np.testing.assert_allclose([copy(x), run(x)], [leaky_sum(x)] * 2, 1e-5)


def test_each_recording_starts_from_a_reset():
    graph, recordings = graph_of(LEAKY_SUM), [RNG.normal(size=(n, 2)) for n in (3, 9, 1, 5)]
    wanted, runner = np.concatenate(list(map(leaky_sum, recordings))), qir.build(graph)
    data = with_state(open_data(recordings, graph), graph, qir.build)
    # A stretch from the middle of a recording starts in the state that the data holds.
    for chosen in (np.arange(18), np.array([2, 6, 7, 8, 12, 15, 16])):
        got = np.zeros((len(chosen), 2))
        for played in play(runner, data.subset(chosen)):
            got[played.indices] = played.outputs["y"]
        np.testing.assert_allclose(got, wanted[chosen], 1e-5)


def packed_model(folder):
    """A delay line in NCHW and a running sum, packed into one tensor as exporters do."""
    m = Model()
    x, cache = m.input(1, 2, 1, 3), m.input(2, 1, 2, 2, 3, name="cache")
    line, total = (m.Gather(cache, np.array(i)) for i in (0, 1))
    window = m.Concat(line, m.Relu(m.Conv(x, m.random(2, 2, 1, 1))), axis=2)
    filtered = m.Conv(window, m.random(2, 2, 3, 1))
    total = m.Add(m.Mul(total, 0.5), filtered)
    parts = m.Slice(window, [1], [3], [2]), total
    m.Concat(*(m.Unsqueeze(part, [0]) for part in parts), axis=0)
    m.nodes[-1].output[0] = "cache_out"
    return m.save(folder, m.Tanh(total), "cache_out")


def test_a_packed_state_is_split_into_a_delay_line_and_the_rest(tmp_path):
    path, x = packed_model(tmp_path), np.float32(RNG.normal(size=(6, 2, 1, 3)))
    graph = tie(qir.load(path), {"cache": "cache_out"})
    (line, shifted), (total, _) = graph.state.items()
    assert (
        line.shape[-3:] == total.shape[-3:] == (2, 3, 2)
    )  # channels last, as the layers read them
    assert isinstance(shifted.op, ops.Slice) and shifted.inputs[0].inputs[0] is line
    cache, wanted = np.zeros((2, 1, 2, 2, 3), np.float32), []
    for row in x:
        y, cache = onnxruntime_outputs(path, {"x": row[None], "cache": cache})
        wanted.append(y[0])
    np.testing.assert_allclose(qir.build(graph)(x), wanted, 1e-4, 1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_splitting_keeps_the_results_of_any_shuffle(seed):
    rng, graph = np.random.default_rng(seed), qir.Graph()
    x, s = graph.input("x", (3,)), graph.input("s", (9,))
    order = rng.permutation(9) if seed % 2 else np.arange(9)
    a, b, c = (graph.add(ops.Take(0, part), s) for part in order.reshape(3, 3))
    mixed = graph.add(ops.Add(), graph.add(ops.Mul(), a, x), b if seed % 3 else a)
    y = graph.add(ops.Tanh(), graph.add(ops.Sub(), mixed, c) if seed % 5 else mixed)
    pool = graph.add(ops.Concat(0), s, x, y)
    graph.set_outputs({"y": y, "next": graph.add(ops.Take(0, rng.permutation(15)[:9]), pool)})
    first, steps = rng.normal(size=9), rng.normal(size=(8, 3))
    run, state, wanted = qir.build(graph), first, []
    for row in steps:
        y, state = run(row, state)
        wanted.append(y)
    got = qir.build(tie(graph, {"s": "next"}, {"s": first}))(steps)
    np.testing.assert_array_equal(got, wanted)


def test_likely_pairs_are_suggested(tmp_path):
    graph = qir.load(packed_model(tmp_path))
    assert suggestion(graph).endswith("--state cache=cache_out")
    assert suggestion(tie(graph, {"cache": "cache_out"})) is None
    two = "input_1 = input() : f32[2]  {0} = input() : f32[2]  {1} = add(input_1, {0})  output {1}"
    assert suggestion(graph_of(two.format("input_2", "output_1"))) is None
    assert suggestion(graph_of(two.format("h", "hn"))).endswith("--state h=hn")


def test_a_cell_whose_only_result_is_its_state_keeps_that_output():
    graph = graph_of("x = input() : f32[1] h = input() : f32[1] y = add(x, h) output y")
    assert qir.build(tie(graph, {"h": "y"}))([[1], [2], [3]]).ravel().tolist() == [1, 3, 6]


def test_a_cut_keeps_the_state_that_it_needs():
    graph = graph_of(LEAKY_SUM + "z = relu(x) output z")
    assert not graph.cut(["z"]).state and len(graph.cut(["z"]).inputs) == 1
    assert qir.build(graph.cut(["kept"]))([[1, 1], [0, 0]]).tolist() == [[0.5, 1], [0.75, 1]]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (
            {"x": "cache_out"},
            r"input 'x' is \[2, 1, 3\], but output 'cache_out' is \[2, 1, 2, 2, 3\]",
        ),
        ({"cach": "cache_out"}, "did you mean 'cache'"),
        ({"cache": "cache_ou"}, "did you mean 'cache_out'"),
        ({"x": "cache_out", "cache": "cache_out"}, "every input would be state"),
    ],
)
def test_wrong_pairs_are_refused(pairs, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        tie(qir.load(packed_model(tmp_path)), pairs)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("s = state(next=n) : i8[2]", "there is no output 'n'"),
        ("s = state(next=y) : i8[3] z = rescale(x, multipliers=(1)) : i8 output z", "next value"),
        (
            "s = state(next=y) : i16[2] z = rescale(x, multipliers=(1)) : i8 output z",
            "needs the type",
        ),
        ("s = state(next=y) : i32[2]", "24 bits at most"),
    ],
)
def test_the_verifier_holds_a_state_to_its_next_value(lines, message):
    with pytest.raises(ModelError, match=message):
        graph_of(f"x = input() : i8[2] {lines} output y = x")
