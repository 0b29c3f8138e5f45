"""Limits hold for the finished program, whichever strategy proposes the widths."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pytest

import qir
from qir.cli import main
from qir.errors import BudgetError, PipelineError
from qir.ir import Stage
from qir_passes.mixed.strategies.base import Ranking
from qir_passes.mixed.strategies.by_loss import knapsack
from tests.mixed.networks import (
    chain,
    classifier,
    convolutional,
    mixed,
    samples,
    scores,
    size,
    widths,
)
from tests.support.random_graphs import random_float_graph, random_inputs

STRATEGIES = ["budget", "raise", "drift"]


@dataclass(frozen=True)
class Backwards(Ranking):
    """Lower the last layers first."""

    name = "backwards"

    def statistics(self, search):
        return {name: -i for i, name in enumerate(search.widest)}


class Plugin:
    @qir.hookimpl
    def qir_strategies(self):
        return [Backwards]


def uniform(graph, bits, **settings):
    return qir.compile(
        graph, f"int8(weights={bits},edges=2)", calib=samples(graph, 128, 0)[0], goal=0, **settings
    )


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`qir compile` on the classifier, giving the exit code and standard error."""
    monkeypatch.chdir(tmp_path)
    graph = classifier()
    qir.save(graph, "model.qir")
    np.savez("calib.npz", x=samples(graph, 128, 0)[0])
    np.savez("eval.npz", **dict(zip("xy", samples(graph, 500, 1), strict=True)))

    def run(*arguments):
        code = main(["compile", "model.qir", "--calib", "calib.npz", *arguments])
        return code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("by", STRATEGIES)
def test_max_drop_holds_on_the_search_data_and_on_new_data(by):
    graph = classifier(softmax=by == "raise")
    program = mixed(graph, f"by={by},max_drop=1.5")
    assert program.stage is Stage.INTEGER
    for found in (scores(program, graph), scores(program, graph, 20_000, seed=2)):
        assert found.against_top1 - found.top1 <= 1.5
    assert size(program) < 0.8 * size(uniform(graph, 8))


def test_the_margin_costs_size_and_can_be_given_up():
    graph = classifier()
    sizes = [size(mixed(graph, f"max_drop=4,margin={m}", False, 200)) for m in ("none", 3)]
    assert sizes[0] < sizes[1]


def test_without_labels_the_drop_is_disagreement():
    graph = classifier()
    assert 95 <= scores(mixed(graph, "max_drop=5", labels=False), graph).agreement < 99.5


def test_without_eval_the_calibration_samples_serve_and_the_user_is_told(command):
    code, err = command("-p", "mixed(max_drop=3)", "-o", "out.qir")
    assert code == 0 and "calibration samples" in err and "--eval" in err


@pytest.mark.parametrize("by", ["budget", "raise"])
def test_min_sqnr_serves_a_regression_model(by):
    graph = chain(4, outputs=1)
    assert 25 <= scores(mixed(graph, f"by={by},min_sqnr=25", labels=False), graph).worst_sqnr < 32
    with pytest.raises(PipelineError, match="min_sqnr"):
        mixed(graph, "max_drop=1", labels=False)


def test_a_callers_metric_replaces_top1():
    graph = chain(4, outputs=1)
    x = samples(graph, 300, 1)[0]
    targets = qir.build(graph)(x)

    def closeness(outputs, labels):
        return -np.abs(outputs - labels).mean()

    program = mixed(graph, "max_drop=0.1", eval=(x, targets), metric=closeness)
    assert 0.025 < -closeness(qir.build(program)(x), targets) <= 0.1


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
@pytest.mark.parametrize("bits", [3, 4])
def test_budget_beats_uniform_widths_of_the_same_size(bits, target):
    graph = classifier()
    plain = uniform(graph, bits, target=target)
    program = mixed(graph, f"by=budget,weight_bytes={size(plain, target)}", target=target)
    assert 0.9 * size(plain, target) < size(program, target) <= size(plain, target)
    assert scores(program, graph, seed=2).sqnr > scores(plain, graph, seed=2).sqnr + 1
    assert widths(program)["faint"] == 2
    if target == "cortex-m4":  # which packs 3 bits as it does 4
        assert 3 not in widths(program).values()


def test_raise_widens_the_layers_that_lose_most():
    found = widths(mixed(classifier(), "by=raise,min_sqnr=22"))
    assert found.pop("faint") == 2 and min(found.values()) >= 3


def test_ample_memory_gives_the_plain_program():
    graph = classifier()
    program = mixed(graph, "weight_bytes=1000000,arena_bytes=1000000")
    assert qir.to_text(program) == qir.to_text(uniform(graph, 8))


def test_arena_bytes_narrows_only_the_activations_that_it_must():
    graph = convolutional()
    arena = qir.show(uniform(graph, 8))["arena_bytes"] - 100
    shown = qir.show(mixed(graph, f"arena_bytes={arena},weight_bytes=4000", count=50))
    assert shown["arena_bytes"] <= arena and shown["weight_bytes"] <= 4000
    assert {x["activation_bits"] for x in shown["layers"] if x["weight_bits"]} == {4, 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("min_sqnr=90", r"min_sqnr=90: the best .* SQNR of \d\d\.\d dB"),
        ("weight_bytes=100", r"weight_bytes=100: the best .* 1,\d+ B of weights \(5 at 2 bits"),
        ("arena_bytes=10", r"arena_bytes=10: the best .* \d+ B of arena"),
        ("weight_bytes=1400,max_drop=1", r"the best .* a drop of \d"),
    ],
)
def test_a_limit_that_cannot_be_met_tells_the_best_reached(options, message):
    with pytest.raises(BudgetError, match=message):
        mixed(classifier(), options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs a limit"),
        ("by=rase,max_drop=1", "did you mean 'raise'"),
        ("max_drop=-1", "at least 0"),
        ("max_drop=1,low=1", "2 <= low"),
        ("max_drop=1,low=6,high=4", "low <= high"),
        ("by=raise,count=2", "takes no count"),
        ("by=drift,count=6", "5 layers can be lowered"),
        ("max_drop=1,then=calibrate", "end it with lower"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(PipelineError, match=message):
        mixed(classifier(), options, count=50)


@pytest.mark.parametrize("then", ["int8-fast", "int8-portable", "pow2", "[calibrate,lower]"])
def test_any_quantizing_pipeline_can_be_searched_over(then):
    graph = classifier()
    assert 1600 < size(mixed(graph, f"weight_bytes=2000,then={then}")) <= 2000


def test_a_plugin_adds_a_strategy():
    found = widths(mixed(chain(4), "by=backwards,count=2,low=3", plugins=[Plugin()]))
    assert found == {"l0": 8, "l1": 8, "l2": 3, "last": 3}


def test_bisection_takes_log2_of_the_layers(tmp_path):
    graph, path = chain(15), tmp_path / "widths.toml"

    def lowering(options):
        return mixed(graph, f"by=backwards,spare_first=true,{options}", plugins=[Plugin()])

    limit = scores(lowering("count=5"), graph).worst_sqnr - 1e-6
    found = lowering(f"min_sqnr={limit},margin=none,save='{path}'")
    lowered = [*widths(found).values()].count(4)
    assert int(re.search(r"in (\d+) trials", path.read_text())[1]) <= 5
    assert scores(lowering(f"count={lowered + 1}"), graph).worst_sqnr < limit
    assert limit <= scores(found, graph).worst_sqnr


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
def test_saved_widths_replay_to_the_same_program_and_can_be_edited(tmp_path, target):
    graph, path = convolutional(), tmp_path / "widths.toml"
    calib = samples(graph, 128, 0)[0]
    arena = qir.show(uniform(graph, 8), target)["arena_bytes"] - 100
    options = f"weight_bytes=3000,arena_bytes={arena},save='{path}'"
    program = mixed(graph, options, count=50, target=target, scale=0.5)
    assert qir.to_text(qir.compile(graph, path, calib=calib)) == qir.to_text(program)
    path.write_text(re.sub(r'("head"\nweights =) \d', r"\1 7", path.read_text()))
    assert widths(qir.compile(graph, path, calib=calib)) == widths(program) | {"head": 7}


def test_a_width_that_the_user_pins_is_kept(tmp_path):
    graph, path = classifier(), tmp_path / "pipeline.toml"
    text = 'passes = ["mixed(weight_bytes=3500)"]\n[[layers]]\nname = "{}"\nweights = 8\n'
    path.write_text(text.format("faint"))
    program = qir.compile(graph, path, calib=samples(graph, 128, 0)[0])
    assert widths(program)["faint"] == 8 and size(program) <= 3500
    path.write_text(text.format("feint"))
    with pytest.raises(PipelineError, match="did you mean 'faint'"):
        qir.compile(graph, path, calib=samples(graph, 128, 0)[0])


def test_a_sweep_prints_the_front(command):
    code, err = command("--eval", "eval.npz", "-p", "mixed(sweep=4)", "-o", "out.qir")
    rows = re.findall(r"note: +([\d,]+) +[\d.]+% +(-?[\d.]+) +-?[\d.]+\n", err)
    assert code == 0 and len(rows) == 4
    assert (np.diff([(int(b.replace(",", "")), float(db)) for b, db in rows], axis=0) > 0).all()


def test_a_failed_search_writes_nothing(command, tmp_path):
    code, err = command("-p", "mixed(min_sqnr=90,save=widths.toml)", "-o", "out.qir")
    assert code == 2 and "the best that it reached" in err
    assert not {"widths.toml", "out.qir"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_fit_their_budget(seed):
    graph = random_float_graph(seed)
    calib = random_inputs(graph, 24, seed)
    budget = max(size(qir.compile(graph, "int8(weights=5)", calib=calib)), 1)
    program = qir.compile(
        graph, f"mixed(by={STRATEGIES[seed % 3]},weight_bytes={budget})", calib=calib
    )
    assert program.stage is Stage.INTEGER and size(program) <= budget


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_finds_what_trying_everything_does(seed):
    rng = np.random.default_rng(seed)
    items = [
        {key: (int(rng.integers(1, 40)), rng.random()) for key in range(rng.integers(1, 5))}
        for _ in range(5)
    ]
    spare = int(rng.integers(0, 60))
    room = spare + sum(min(item.values())[0] for item in items)

    def totals(keys):
        return np.sum([item[key] for item, key in zip(items, keys, strict=True)], 0)

    fitting = [loss for used, loss in map(totals, itertools.product(*items)) if used <= room]
    used, loss = totals(knapsack(items, spare))
    assert used <= room and loss == pytest.approx(min(fitting))


@pytest.mark.parametrize("metric", [None, lambda y, labels: 100 * np.mean(y.argmax(1) == labels)])
def test_too_few_samples_give_the_widest_program(metric):
    graph = classifier()
    x = samples(graph, 400, 1)[0]
    ranked = np.sort(y := qir.build(graph)(x))
    clear = np.argsort(ranked[:, -2] - ranked[:, -1])[:20]  # no width changes their class
    program = mixed(graph, "max_drop=1", eval=(x[clear], y[clear].argmax(1)), metric=metric)
    assert set(widths(program).values()) == {8}


def test_the_targets_flash_and_ram_are_limits():
    graph = convolutional()
    plain = qir.show(uniform(graph, 8, target="cortex-m4"), "cortex-m4")
    flash, arena = plain["flash_bytes"] - 1500, plain["arena_bytes"] - 100
    target = f"cortex-m4(flash={flash},ram={arena + 512})"
    shown = qir.show(mixed(graph, "", count=50, target=target), "cortex-m4")
    assert 0.85 * flash < shown["flash_bytes"] <= flash and shown["arena_bytes"] <= arena


@pytest.mark.parametrize("limit", ["max_drop=2", "min_sqnr=14"])
def test_budget_is_never_larger_than_raise(limit):
    sizes = [size(mixed(chain(6), f"by={by},{limit}", count=400)) for by in ("budget", "raise")]
    assert sizes[0] <= sizes[1]


def test_saved_widths_keep_the_passes_before_mixed(tmp_path):
    graph, path = convolutional(), tmp_path / "widths.toml"
    calib = samples(graph, 40, 0)[0]
    program = qir.compile(graph, f"equalize,mixed(weight_bytes=3000,save='{path}')", calib=calib)
    assert qir.to_text(qir.compile(graph, path, calib=calib)) == qir.to_text(program)


def test_what_no_width_of_weights_could_mend_is_repaired_first():
    graph = chain(8, outputs=1)
    with pytest.raises(BudgetError):
        mixed(graph, "min_sqnr=36,high=12", labels=False, count=300)
    program = mixed(graph, "min_sqnr=36,high=12", labels=False, count=300, goal=None)
    assert scores(program, graph, seed=2).worst_sqnr > 35.5
