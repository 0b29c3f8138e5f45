"""From float models with state or loops to integer programs."""

import json

import numpy as np
import pytest

import qir
from benchmarks.streaming_models import RATE, STREAMING, speech
from qir import ops
from qir.cli import main
from qir.ir import Stage
from qir.testing import graph_of
from tests.streaming.test_recurrent_layers import onnx_layer
from tests.streaming.test_state import LEAKY_SUM, packed_model
from tests.support.onnx_models import Model

RNG = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


def decibels(got, wanted):
    return 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum())


def cell(kind, folder, steps=1):
    """A layer that passes its state in and out, over `steps` at a time."""
    m = Model()
    rows, names = {"RNN": 8, "GRU": 24, "LSTM": 32}[kind], "hc"[: 1 + (kind == "LSTM")]
    inputs = m.input(steps, 1, 3), m.random(1, rows, 3), m.random(1, rows, 8) / 4
    states = [m.input(1, 1, 8, name=name) for name in names]
    ys = getattr(m, kind)(*inputs, "", "", *states, outputs=1 + len(states), hidden_size=8)
    path = m.save(folder, m.MatMul(ys[0], m.random(8, 2)), *ys[1:])
    return qir.load(path, state=dict(zip(names, ys[1:], strict=True)))


@pytest.mark.parametrize(
    ("kind", "steps", "pipeline"),
    [
        *((kind, 1, "int8") for kind in ("RNN", "GRU", "LSTM")),
        ("LSTM", 3, "int8"),
        ("LSTM", 3, "fixpoint"),
        ("GRU", 1, "calibrate,stepsearch,equalize,lower"),
    ],
)
def test_a_cell_stays_close_over_a_recording(kind, steps, pipeline, tmp_path):
    graph = cell(kind, tmp_path, steps)
    shape = graph.data_inputs[0].shape
    program = qir.compile(graph, pipeline, calib=[normal(60, *shape), normal(40, *shape)], goal=0)
    x = normal(80, *shape).clip(-2, 2)
    got = qir.build(program)(x)
    assert program.stage is Stage.INTEGER and decibels(got, qir.build(graph)(x)) > 28
    np.testing.assert_allclose(qir.build(program, "onnxruntime")(x), got, 1e-6, 1e-7)
    if pipeline == "int8" and kind == "LSTM":
        np.testing.assert_array_equal(qir.build(program, "native")(x), got)


@pytest.mark.parametrize(("kind", "pipeline"), [("GRU", "int8"), ("LSTM", "w4a8")])
def test_a_loop_is_an_integer_program_of_its_own(kind, pipeline, tmp_path):
    m, ys, _ = onnx_layer(kind, 6, direction="bidirectional")
    graph, x = qir.load(m.save(tmp_path, ys[0])), normal(64, 6, 1, 3)
    program = qir.compile(graph, pipeline, calib=x, goal=0)
    bodies = [node.op.body for node in program.nodes if isinstance(node.op, ops.IntScan)]
    layers = [node for body in bodies for node in body.nodes if isinstance(node.op, ops.Dense)]
    assert len(bodies) == 2 and min(x.inputs[1].type.dtype.bits for x in layers) == int(
        pipeline[1] if "w" in pipeline else 8
    )
    got = qir.build(program)(x)
    assert decibels(got, qir.build(graph)(x)) > (30 if pipeline == "int8" else 15)
    qir.save(program, tmp_path / "p.qir")
    np.testing.assert_array_equal(qir.build(qir.load(tmp_path / "p.qir"), "native")(x), got)
    qir.save(program, tmp_path / "p.onnx", format="onnx(form=qdq)")
    runtime = pytest.importorskip("onnxruntime")
    (exported,) = runtime.InferenceSession(tmp_path / "p.onnx").run(None, {"x": x})
    assert decibels(exported, got) > 30


def test_a_delay_line_shares_its_step_with_what_enters_it(tmp_path):
    graph = qir.load(packed_model(tmp_path), state={"cache": "cache_out"})
    program, x = qir.compile(graph, calib=normal(200, 2, 1, 3), goal=0), normal(50, 2, 1, 3)
    (line, shifted), _ = program.state.items()
    window = shifted.inputs[0]
    assert isinstance(shifted.op, ops.Slice) and window.inputs[0] is line
    assert line.type.dtype.bits == 8 and window.type == line.type.with_shape(window.shape)
    assert decibels(qir.build(program)(x), qir.build(graph)(x)) > 25


def test_raw_samples_enter_a_delay_line_as_they_are():
    graph = graph_of("""
        x = input() : f32[1]  past = state(next=rest) : f32[3]
        window = concat(past, x, axis=0)  rest = slice(window, starts=[1], stops=[4], strides=[1])
        y = dense(window, [[0.001, 0.002, -0.003, 0.004]])  output y  output rest""")
    x = RNG.integers(-9000, 9000, (100, 1), np.int16)
    program = qir.compile(graph, calib=x, goal=0)
    assert [(str(node.type.dtype), node.type.step) for node in program.inputs] == [("i16", 1)] * 2
    assert decibels(qir.build(program)(x), qir.build(graph)(x)) > 30


def test_a_state_that_grows_saturates_and_keeps_its_small_values():
    graph = graph_of("""
        x = input() : f32[2]  c = state(next=sum) : f32[2]
        sum = add(c, x)  y = tanh(sum)  output y  output sum""")
    steps = np.stack([np.ones(3000), np.diff(np.sin(np.arange(3001) / 3))], 1)
    program = qir.compile(graph, "int8(activations=16)", calib=steps[:100], goal=0)
    error = np.abs(qir.build(program, "native")(steps) - np.tanh(steps.cumsum(0)))
    assert error[:, 0].max() < 1e-3 and error[:, 1].max() < 0.05


def test_a_float_state_needs_recordings():
    with pytest.raises(qir.QirError, match="'total' has no known range; give sample inputs"):
        qir.compile(graph_of(LEAKY_SUM), "fixpoint")


def test_the_commands_take_state_and_recordings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    packed_model(tmp_path)
    recordings = [normal(count, 2, 1, 3) for count in (30, 50)]
    for name, x in zip("ab", recordings, strict=True):
        np.save(name, x)
    assert main(["compile", "model.onnx", "--calib", "a.npy"]) != 0
    assert "--state cache=cache_out" in capsys.readouterr().err
    given = "--state cache=cache_out --calib a.npy --calib b.npy -o given.qir"
    assert not main(["compile", "model.onnx", *given.split()])
    (tmp_path / "p.toml").write_text('calib = ["a.npy", "b.npy"]\nstate = {cache = "cache_out"}')
    assert not main(["compile", "model.onnx", "-c", "p.toml", "-o", "filed.qir"])
    program = qir.load("given.qir")
    assert qir.to_text(program) == qir.to_text(qir.load("filed.qir"))

    assert not main(["run", "given.qir", "b.npy", "-o", "y.npz", "--trace", "trace.npz"])
    (y,) = np.load("y.npz").values()
    np.testing.assert_array_equal(y, qir.build(program)(recordings[1]))
    capsys.readouterr()
    assert not main(["eval", "given.qir", "b.npy", "--against", "model.onnx", "--json"])
    source = qir.build(qir.load("model.onnx", state={"cache": "cache_out"}))
    sqnr = json.loads(capsys.readouterr().out)["sqnr"]
    assert sqnr == pytest.approx(decibels(y, source(recordings[1])), abs=0.1)
    shown = qir.show(program)
    assert [len(shown[key]) for key in ("inputs", "outputs", "state")] == [1, 1, 2]


@pytest.mark.parametrize("name", ["imu_gru", "imu_lstm"])
def test_recurrent_classifiers_keep_their_accuracy(name, zoo):
    cases = zoo.parent / "cases"
    calib, test = (np.load(cases / f"imu_int16_{part}.npz") for part in ("calib", "test"))
    mean = [196.85, -394.72, 16389.74, -14.815, 8.017, 120.026]
    std = [5393.9, 2697.9, 1800.1, 180.31, 30.495, 9.143]
    fit, x = ((each["x"].swapaxes(1, 2) - mean) / std for each in (calib, test))
    graph = qir.load(cases / f"{name}.onnx")
    scores = qir.evaluate(qir.compile(graph, calib=fit), (x, test["y"]), graph)
    assert scores.against_top1 > 40 and abs(scores.top1 - scores.against_top1) <= 1


@pytest.mark.parametrize("name", ["silero_vad", "dtln_1"])
def test_published_models_reach_30_db_on_another_recording(name, zoo):
    model = STREAMING[name]
    graph, x = model.load(), model.steps(speech("noisy")[: 4 * RATE])
    program = qir.compile(graph, calib=model.steps(speech("talk")[: 20 * RATE]))
    assert decibels(qir.build(program, "native")(x), qir.build(graph, "onnxruntime")(x)) > 30
