"""Refinement by gradient."""

import logging
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import qir
from qir import Target, WeightLimit, ops
from qir.errors import PipelineError
from qir.ir import constant_values
from qir_passes.quantization.refinement.least_squares import Grids, coupled, nearest_filters, pose
from tests.quantization.networks import (
    Net,
    decibels,
    layers,
    overriding,
    quality,
    residual_net,
    samples,
)
from tests.transformers.networks import sentences, text_encoder

pytest.importorskip("torch")

from qir_passes.quantization.distillation import lessons, tuning, views
from qir_passes.quantization.distillation.teacher import Teacher

BEST = "calibrate(weights=3),errorfeedback,distill,lower,prune"


@pytest.fixture(autouse=True)
def short_lessons(monkeypatch):
    monkeypatch.setattr(lessons, "_MOST_TURNS", 25)
    monkeypatch.setattr(lessons, "_MOST_VIEWS", 4)


def test_it_beats_error_feedback_on_unseen_samples():
    graphs = map(residual_net, range(3))
    gains = [quality(x, BEST) - quality(x, BEST.replace("distill,", "")) for x in graphs]
    # The error of one of them is that of clipped activations, which no rounding helps.
    assert min(gains) > -0.1 and np.mean(gains) > 1.5


def test_equal_inputs_give_an_equal_program_that_runs_exactly():
    graph = residual_net()
    x = samples(graph)
    first, second = (qir.compile(graph, "w4a8-best", calib=x) for _ in range(2))
    assert qir.to_text(first) == qir.to_text(second)
    assert qir.to_text(first) != qir.to_text(qir.compile(graph, "w4a8", calib=x))
    assert (qir.build(first, "native")(x) == qir.build(first, "numpy")(x)).all()
    assert layers(first)["first"].inputs[1].type.dtype.bits == 4


def test_what_held_out_samples_do_not_confirm_is_dropped(monkeypatch):
    monkeypatch.setattr(lessons.Lessons, "_round", lambda self: None)
    monkeypatch.setattr(tuning, "_FILTER_RATE", 1e3)
    graph = residual_net()
    kept, given = (
        qir.compile(graph, x, calib=samples(graph)) for x in (BEST, BEST.replace("distill,", ""))
    )
    assert qir.to_text(kept) == qir.to_text(given)


def test_tuning_mends_a_wrong_bias(monkeypatch):
    monkeypatch.setattr(lessons.Lessons, "_round", lambda self: None)
    monkeypatch.setattr(lessons, "_MOST_TURNS", 100)
    graph, rough = residual_net(), "calibrate(weights=3, correct_bias=false)"
    assert quality(graph, f"{rough},distill,lower") > quality(graph, f"{rough},lower") + 3


@pytest.mark.parametrize(
    ("options", "count", "message"),
    [("minutes=1e-9", 64, "stopped at its budget"), ("", 8, "under 16 samples")],
)
def test_it_says_why_it_could_do_nothing(caplog, options, count, message):
    graph = residual_net()
    with caplog.at_level(logging.WARNING, "qir"):
        qir.compile(graph, f"distill({options})", calib=samples(graph, count))
    assert message in caplog.text


def test_a_budget_must_be_positive():
    with pytest.raises(PipelineError, match="minutes must be more than 0"):
        qir.compile(residual_net(), "distill(minutes=0)")


def test_pinned_widths_and_the_targets_limits_hold(tmp_path):
    @dataclass(frozen=True)
    class Pairs(Target):
        name = "pairs"

        def weight_limit(self, layer):
            return WeightLimit(2, 6) if layer.name == "second" else None

    graph, plugin = residual_net(), SimpleNamespace(qir_targets=qir.hookimpl(lambda: [Pairs]))
    pipeline = overriding(tmp_path, "calibrate(weights=4),distill", {"name": "first", "weights": 6})
    result = qir.compile(graph, pipeline, calib=samples(graph), target="pairs", plugins=[plugin])
    assert result["first"].inputs[1].type.dtype.bits == 6
    pairs = constant_values(result["second"].inputs[1]).reshape(-1, 2)
    assert max(np.maximum(sign * pairs, 0).sum(1).max() for sign in (1, -1)) <= 6


@pytest.mark.parametrize(
    ("pipeline", "goal"), [("w4a8-best", 90), ("mixed(weight_bytes=4000, then=w4a8-best)", 0)]
)
def test_repairs_and_searches_distill_only_their_result(monkeypatch, pipeline, goal):
    runs = []
    monkeypatch.setattr(lessons.Lessons, "run", lambda self, deadline: runs.append(self))
    graph = residual_net()
    qir.compile(graph, pipeline, calib=samples(graph), goal=goal)
    assert len(runs) == 1


def test_tokens_and_masks_are_left_as_they_are():
    graph = text_encoder(blocks=1)
    x, unseen = sentences(graph, 64, 0), sentences(graph, 32, 1)
    real = unseen["mask"] > 0
    quick, best = (
        qir.build(qir.compile(graph, preset, calib=x, goal=0))(unseen)[real]
        for preset in ("w4a8", "w4a8-best")
    )
    wanted = qir.build(graph)(unseen)[real]
    assert decibels(wanted, best) > decibels(wanted, quick) - 0.2


def test_an_output_may_have_the_name_of_an_earlier_node():
    net = Net(1, 12)
    last = net.dense(net.relu(net.dense(net.relu(net.dense(net.x, 32)), 32)), 4, name="y0")
    graph = net.done(net.op(ops.Reshape((4,)), last))
    assert quality(graph, BEST) > quality(graph, BEST.replace("distill,", ""))


def test_a_move_is_natural_if_the_answer_stays():
    """The model tells the top of a picture from its bottom, and averages across it."""
    net = Net(16, 16, 1)
    rows = net.op(ops.Reshape((16,)), net.op(ops.Mean((1,)), net.x))
    graph, found = net.done(net.dense(rows, 8)), []

    @dataclass(frozen=True)
    class Look(qir.Refinement):
        name = "look"

        def refine(self, graph, data, context):
            found.extend(views.Augmenter(graph, Teacher(graph, data, context), data).moves)

    plugin = SimpleNamespace(qir_passes=qir.hookimpl(lambda: [Look]))
    x = np.float32(net.random.normal(size=(32, 16, 16, 1)))
    qir.compile(graph, "look", calib=x, plugins=[plugin])
    assert found == [views.Move(1, mirrors=False), views.Move(1, mirrors=True)]


def test_coupled_filters_cancel_each_others_errors():
    random = np.random.default_rng(0)
    x, weights = (np.float32(random.normal(size=s)) for s in ((1, 2000, 20), (1, 20, 48)))
    readers = random.normal(size=(48, 4))  # the next layer sees four sums of the filters
    problem = pose(10 * x, np.zeros((1, 2000, 48), np.float32))
    grids = Grids(*(np.full((1, 1, 48), value, np.float32) for value in (0.5, -8, 7)))

    def search(*given):
        return nearest_filters(*given, None, polishes=False)

    alone, _ = search(problem, weights, grids)
    together, _ = coupled(search, problem, weights, grids, readers @ readers.T)
    noise = [np.square(x @ (whole / 2 - weights) @ readers).sum() for whole in (alone, together)]
    assert noise[1] < noise[0] / 2
