"""Scores of models that are not classifiers, against direct computations."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qir
from qir.errors import DataError
from qir.testing import graph_of

RNG = np.random.default_rng(0)


def identity(*shape, then="mul(x, 1)"):
    return graph_of(f"x = input() : f32{list(shape)}  y = {then}  output y")


def test_neither_a_large_column_nor_an_offset_hides_an_error():
    x = RNG.normal(size=(100, 3)) * [1e4, 1, 1] + [0, 0, 1000]
    rounded = identity(3, then="quantize(x) : i32 {step=0.5}")
    scores = qir.evaluate(rounded, x, identity(3))
    noise = np.square(np.rint(2 * np.float32(x)) / 2 - np.float32(x)).mean(0)
    columns = 10 * np.log10(x.var(0, ddof=1) / noise)
    assert scores.outputs[0].columns == pytest.approx(columns, abs=0.01)
    assert scores.sqnr > 80 > 20 > scores.worst_sqnr == pytest.approx(columns.min(), abs=0.01)
    assert scores.agreement is None


def test_a_detectors_scores_count_apart_from_its_boxes():
    head = "x = input() : f32[50, 40]  s = sigmoid(x)  b = mul(x, 300)  c = concat(b, s, axis=1)"
    source = graph_of(f"{head}  output y = c")
    program = graph_of(f"{head}  q = quantize(c) : i16 {{step=0.1}}  output y = q")
    scores = qir.evaluate(program, RNG.normal(size=(4, 50, 40)), source)
    assert scores.outputs[0].sqnr > 70 and 15 < scores.worst_sqnr < 19
    assert "40 probabilities of output 'y'" in scores.outputs[0].worst


@pytest.mark.parametrize("width", [1, 3])
def test_real_targets_make_a_regression(width):
    x = RNG.normal(size=(50, width)) * 10
    y = np.rint(x + RNG.normal(size=x.shape))  # whole numbers, which are still no classes
    scores = qir.evaluate(identity(width), (x, y), identity(width))
    explained = 100 * np.mean(1 - np.square(x - y).mean(0) / y.var(0))
    assert scores.metrics == pytest.approx({"r2": explained, "rmse": np.mean((x - y) ** 2) ** 0.5})
    assert scores.top1 is None and scores.agreement is None


@pytest.mark.parametrize("then", ["mul(x, 1)", "sigmoid(x)"])
@pytest.mark.parametrize(("shape", "key"), [((1,), "accuracy"), ((5,), "f1"), ((4, 4), "iou")])
def test_one_logit_several_labels_and_masks(shape, key, then):
    x = RNG.normal(size=(60, *shape))
    said, true = x > 0, x + RNG.normal(size=x.shape) > 0
    metrics = qir.evaluate(identity(*shape, then=then), (x, true.squeeze())).metrics
    both, either = (said & true).sum(), (said | true).sum()
    wanted = {"accuracy": (said == true).mean(), "f1": 2 * both / (both + either)}
    assert next(iter(metrics)) == key
    assert metrics[key] == pytest.approx(100 * wanted.get(key, both / either))


def test_a_class_at_each_place():
    x, y = RNG.normal(size=(8, 3, 5, 6)), RNG.integers(0, 3, (8, 5, 6))
    y[:, 0] = 255  # to be ignored
    said, true = x.argmax(1)[:, 1:], y[:, 1:]
    each = [((said == c) & (true == c)).sum() / ((said == c) | (true == c)).sum() for c in range(3)]
    metrics = qir.evaluate(identity(3, 5, 6), (x, y)).metrics
    assert metrics == pytest.approx(
        {"iou": 100 * np.mean(each), "accuracy": 100 * np.mean(said == true)}
    )


def test_a_callers_metric_and_a_plugins(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.arange(8.0).reshape(4, 2)
    scores = qir.evaluate(
        identity(2), x, identity(2, then="mul(x, 2)"), metric=lambda y, _: y.max()
    )
    assert (scores.metrics, scores.against_metrics) == ({"metric": 7}, {"metric": 14})

    Path("plugin.py").write_text(
        "import qir\n"
        "class Peak(qir.Metric):\n"
        "    name = 'peak'\n"
        "    def __call__(self, outputs, labels): return outputs.max()\n"
        "@qir.hookimpl\n"
        "def qir_metrics(): return [Peak]\n"
    )
    qir.save(identity(2), "m.qir")
    np.save("x.npy", x)
    result = cli("eval", "m.qir", "x.npy", "--plugin", "plugin.py", "--metric", "peak", "--json")
    assert json.loads(result.out)["metrics"] == {"peak": 7}


def test_calibration_ignores_labels_that_it_does_not_need(tmp_path):
    graph, x = identity(2), RNG.normal(size=(6, 2))
    np.savez(tmp_path / "words.npz", x=x, y=["cat"] * 6)
    boxes = [(x[i : i + 2], [{"boxes": np.ones((i, 4))}] * 2, "file") for i in (0, 2, 4)]
    plain = qir.to_text(qir.compile(graph, calib=x))
    for calib in (tmp_path / "words.npz", boxes, (x, np.ones(5))):
        assert qir.to_text(qir.compile(graph, calib=calib)) == plain
        with pytest.raises(DataError):
            qir.evaluate(graph, calib)


def test_results_show_in_a_notebook_with_names_as_text():
    source = graph_of('x = input() : f32[2]  "<b>" = mul(x, 3)  output "<b>"')
    program = qir.compile(source, calib=(x := RNG.normal(size=(30, 2))))
    errors = qir.layer_errors(program, x, source)
    for result in (program.accuracy, qir.evaluate(program, x, source), errors):
        assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()


def test_folders_for_only_some_classes_are_no_labels(tmp_path):
    graph = graph_of("x = input() : f32[1, 1, 3]  y = mul(x, 1)  output y")
    for name, colour in (("green", "lime"), ("red", "red"), ("blue", "blue")):
        (tmp_path / name).mkdir()
        Image.new("RGB", (1, 1), colour).save(tmp_path / name / "a.png")
        assert (qir.evaluate(graph, tmp_path).top1 is None) == (name != "blue")


@pytest.mark.parametrize(
    ("width", "tail", "classifies"),
    [(10, "relu(a)", True), (10, "normalize(a, axes=[0])", False), (200, "relu(a)", None)],
)
def test_an_embedding_is_not_taken_for_class_scores(width, tail, classifies):
    """Class scores are held to a far lower goal, and are compared by their argmax."""
    rng = np.random.default_rng(0)
    graph = graph_of(f"x = input() : f32[{width}]  a = mul(x, 2.0)  y = {tail}  output y")
    x = np.float32(rng.normal(5, 1, (64, width)))
    assert (qir.evaluate(graph, x, against=graph).agreement is not None) == bool(classifies)
    if classifies is None:  # the same width, where each sample has a winner
        x[np.arange(64), rng.integers(width, size=64)] += 8
        assert qir.evaluate(graph, x, against=graph).agreement == 100
