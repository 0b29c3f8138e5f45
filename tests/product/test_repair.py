"""`compile` measures its result on samples that it did not fit, and repairs it."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import qir
from qir.accuracy.attribution import Cause
from qir.accuracy.comparison import Kind
from qir.accuracy.remedies import Leeway, remedies
from qir.errors import AccuracyError
from qir.testing import graph_of
from tests.support.small_networks import TUNING, network

RNG = np.random.default_rng(0)
X, UNSEEN = RNG.normal(size=(2, 200, 6)).astype(np.float32)


def weights(*shape):
    return np.round(RNG.normal(size=shape), 3).tolist()


PLAIN = graph_of(
    f"x = input() : f32[6]  a = dense(x, {weights(16, 6)})  b = relu(a)"
    f"y = dense(b, {weights(2, 16)})  output y"
)
# `b` is a large common signal and a faint one, and `y` takes the common one away again.
FAINT = graph_of(
    "x = input() : f32[6]  a = dense(x, [[60, 1, 0, 0, 0, 0], [60, 0, 0, 0, 0, 0]])  "
    "b = leaky_relu(a, slope=0.5)  y = dense(b, [[1, -1]])  output y"
)


def decibels(program, source, x=UNSEEN):
    got, wanted = qir.build(program)(x), qir.build(source)(x).astype(float)
    return (10 * np.log10(wanted.var(0) / np.square(got - wanted).mean(0))).min()


def widths(program):
    layers = qir.show(program)["layers"]
    return {x["name"]: (x["weight_bits"], x["activation_bits"]) for x in layers if x["weight_bits"]}


@pytest.fixture
def warnings(caplog):
    return lambda: [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]


def test_small_networks_reach_25_decibels_on_unseen_samples(tmp_path):
    figures = {}
    for case in (network(name) for name in TUNING if name.endswith(("-0", "-1"))):
        onnx.save(case.model, tmp_path / "model.onnx")
        program = qir.compile(qir.load(tmp_path / "model.onnx"), calib=case.calib)
        figures[case.name] = case.worst_sqnr(qir.build(program).run(case.test).values())
    # With heavy tails, one of the test samples is now and then far beyond all of the calibration's.
    short = {name: figure for name, figure in figures.items() if figure < 25}
    assert len(short) <= 0.05 * len(figures) and min(figures.values()) > 20, short


def test_a_good_first_guess_is_kept_and_its_figure_holds_on_new_samples(warnings):
    program = qir.compile(PLAIN, calib=X)
    assert qir.to_text(program) == qir.to_text(qir.compile(PLAIN, calib=X, goal=0))
    assert not program.accuracy.repairs and not warnings()
    many = np.random.default_rng(1).normal(size=(5000, 6)).astype(np.float32)
    assert program.accuracy.worst_sqnr == pytest.approx(decibels(program, PLAIN, many), abs=3)


def test_the_passes_never_see_the_samples_that_are_measured():
    seen = []

    @dataclass(frozen=True)
    class Spy(qir.Pass):
        name = "spy"

        def run(self, graph, context):
            seen.extend(context.calib.read(np.arange(len(context.calib))).x["x"][:, 0])

    found = qir.compile(PLAIN, [Spy(), "int8"], calib=X).accuracy
    assert found.held_out and len(set(seen)) + found.samples == len(X)
    assert not qir.compile(PLAIN, calib=X[:9]).accuracy.held_out


@pytest.mark.parametrize("pipeline", ["int8", "int8-fast", "pow2", "calibrate,lower"])
def test_the_cause_is_found_and_repaired(pipeline):
    first, program = (qir.compile(FAINT, pipeline, calib=X, goal=goal) for goal in (0, None))
    assert decibels(first, FAINT) < 15 and decibels(program, FAINT) > 28
    found = program.accuracy
    assert found.first_guess == first.accuracy.worst_sqnr and found.worst_sqnr >= 30
    assert any("result of 'b'" in repair.cause for repair in found.repairs)
    assert found.cost.operations > 0


def test_a_higher_goal_buys_more():
    assert decibels(qir.compile(PLAIN, calib=X, goal=55), PLAIN) > 53


def test_a_pinned_width_stays_and_the_warning_names_its_layer(tmp_path, warnings):
    path = tmp_path / "pinned.toml"
    path.write_text('[[layers]]\nname = "a"\nactivations = 8\n')
    assert widths(qir.compile(FAINT, path, calib=X))["y"][1] == 8
    (text,) = warnings()
    assert "output 'y' has an SQNR of only" in text and "'b' to 8 bits" in text


def test_few_bit_and_portable_presets_are_not_undone():
    deep = graph_of(
        f"x = input() : f32[6]  a = dense(x, {weights(8, 6)})  b = relu(a)"
        f"c = dense(b, {weights(8, 8)})  d = relu(c)  y = dense(d, {weights(2, 8)})  output y"
    )
    assert widths(qir.compile(deep, "w4a4", calib=X, goal=40))["c"] == (4, 4)
    assert set(widths(qir.compile(FAINT, "int8-portable", calib=X)).values()) == {(8, 8)}


def test_a_useless_default_program_is_an_error(warnings):
    # No width holds a signal that is a billionth of what it is added to.
    lost = graph_of(
        "x = input() : f32[6]  a = dense(x, [[1, 0, 0, 0, 0, 0]])  b = mul(a, 3e8)  c = sin(b)"
        "output c"
    )
    with pytest.raises(AccuracyError, match="useless, as output 'c' has an SQNR of only"):
        qir.compile(lost, calib=X)
    assert qir.compile(lost, calib=X, goal=0).accuracy.worst_sqnr < 6 and not warnings()
    qir.compile(lost, "int8-fast", calib=X)
    assert "output 'c'" in warnings()[0]


def test_samples_on_which_the_output_barely_varies_draw_a_warning(warnings):
    text = f"x = input() : f32[6]  a = dense(x, {weights(8, 6)}, {weights(8)})  b = tanh(a)"
    source = graph_of(f"{text}  y = dense(b, {weights(2, 8)}, [900, 5000])  output y")
    qir.compile(source, calib=X)
    assert not warnings()  # an offset is no fault
    qir.compile(source, calib=X / 255)
    assert "barely varies" in warnings()[0] and "scale=" in warnings()[0]


def test_the_summary_and_json_tell_what_was_repaired(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qir.save(FAINT, "m.qir")
    np.save("x.npy", X)
    result = cli("compile", "m.qir", "--calib", "x.npy", "--json", "--report", "r.html")
    found = json.loads(result.out)["accuracy"]
    assert found["held_out"] and found["first_guess"] < 15 < 30 <= found["outputs"][0]["sqnr"]
    assert f"SQNR {found['worst_sqnr']:.1f} dB, on 40 held-out samples" in result.err
    assert "repaired  from" in result.err and "slower kernels" in result.err
    assert ">Repairs<" in Path("r.html").read_text()

    # The repairs are ordinary overrides.
    tables = (
        f"[[layers]]\nname = {json.dumps(x['layer'])}\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in x["options"].items())
        for x in found["repairs"]
    )
    Path("p.toml").write_text("goal = 0\n" + "".join(tables))
    replayed = qir.compile(FAINT, "p.toml", calib=X)
    assert qir.to_text(replayed) == qir.to_text(qir.compile(FAINT, calib=X))


def test_a_streamed_program_is_measured_and_repaired_over_its_window(tmp_path):
    source = graph_of(
        f"x = input() : f32[1, 6, 1]  a = conv(x, {weights(4, 1, 3, 1)})  b = relu(a)"
        f"c = conv(b, {weights(2, 1, 4, 4)})  output c"
    )
    x, page = X[:, None, :, None], tmp_path / "r.html"
    whole = qir.compile(source, "int8", calib=x, goal=45)
    streamed = qir.compile(source, "int8,stream", calib=x, eval=x, goal=45, report=page)
    assert streamed.state and streamed.accuracy == whole.accuracy and whole.accuracy.repairs


def test_a_forgotten_scale_draws_a_warning(project, warnings):
    qir.compile(qir.load("model.onnx", scale=1 / 255), "int8-fast", calib="samples.npz")
    assert not any("--scale" in text or "scale=" in text for text in warnings())
    qir.compile(qir.load("model.onnx"), "int8-fast", calib="samples.npz")
    assert "saturated" in warnings()[-1]


def test_the_operands_of_a_concatenation_are_widened_together():
    source = graph_of(
        "x = input() : f32[6]  a = dense(x, [[60, 1, 0, 0, 0, 0], [60, 0, 0, 0, 0, 0]])"
        f"b = relu(a)  c = dense(x, {weights(2, 6)})  d = relu(c)  e = concat(b, d, axis=0)"
        "y = dense(e, [[1, -1, 0.1, 0.1]])  output y"
    )
    program = qir.compile(source, calib=X)
    assert len({x.type.dtype.bits for x in program.named["e"].inputs}) == 1
    assert decibels(program, source) > 28


@pytest.mark.parametrize(("bits", "offered"), [(12, [16]), (16, [])])
def test_a_short_table_is_refined_only_as_far_as_that_helps(bits, offered):
    source = graph_of(
        f"x = input() : f32[6]  a = dense(x, {weights(16, 6)})  b = silu(a)"
        f"y = dense(b, {weights(2, 16)})  output y"
    )
    pipeline = f"calibrate(weights=16, activations={bits}),lower"
    program = qir.compile(source, pipeline, calib=X, goal=0)
    nodes = program["a"], program["b.x"]
    cause = Cause(Kind.WEIGHTS, program["b.q"], nodes, np.ones(1), 100, 1, 1)
    ladder = remedies(cause, program, Leeway(source))
    assert [remedy.options["b"]["activations"] for remedy in ladder] == offered


def test_an_argmax_is_judged_by_the_scores_that_it_ranks():
    source = graph_of(
        f"x = input() : f32[6]  a = dense(x, {weights(9, 6)})  y = arg_top_k(a, axis=0)  output y"
    )
    program = qir.compile(source, calib=X)
    assert 30 <= program.accuracy.worst_sqnr < 50 and not program.accuracy.repairs
    got, wanted = (qir.build(graph)(UNSEEN) for graph in (program, source))
    assert qir.evaluate(program, (UNSEEN, wanted)).top1 == pytest.approx(
        100 * np.mean(got == wanted)
    )
