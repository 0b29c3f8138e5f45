"""Networks that are already in fixed point keep their widths, but for the layers lowered."""

import pytest

import qir
from qir.ir import Stage
from tests.mixed.networks import classifier, mixed, samples, scores, size, widths
from tests.support.random_graphs import random_inputs, random_quantized_graph

PIPELINES = ["calibrate(weights=6,activations=7,edges=2)", "int8(weights=6,activations=7,edges=2)"]


def fixed_point(pipeline):
    graph = classifier()
    return qir.compile(graph, pipeline, calib=samples(graph, 128, 0)[0])


def structure(program):
    return {(x["name"], x["op"], x["activation_bits"]) for x in qir.show(program)["layers"]}


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_only_the_lowered_layer_changes(pipeline, labels, tmp_path):
    source, path = fixed_point(pipeline), tmp_path / "widths.toml"
    program = mixed(source, f"by=drift,low=3,count=1,save='{path}'", labels)
    assert sorted(widths(program).values()) == [3, 6, 6, 6, 6]
    assert structure(program) == structure(qir.compile(source, "lower,prune"))
    assert scores(program, source).sqnr > 10
    replayed = qir.compile(source, path, calib=samples(source, 128, 0)[0])
    assert qir.to_text(replayed) == qir.to_text(program)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_limits_are_held_against_the_fixed_point_network(pipeline):
    source = fixed_point(pipeline)
    program = mixed(source, "min_sqnr=18")
    assert 18 <= scores(program, source).worst_sqnr < 25
    assert max(widths(program).values()) <= 6 and size(program) < 0.75 * size(source)


def test_an_integer_program_that_fits_is_left_as_it_is():
    source = fixed_point("int8")
    assert qir.to_text(mixed(source, f"weight_bytes={size(source)}")) == qir.to_text(source)


@pytest.mark.parametrize("lowering", ["", "fold,fixpoint"])
@pytest.mark.parametrize("seed", range(6))
def test_random_quantized_networks_hold_their_limit(seed, lowering):
    graph = random_quantized_graph(seed)
    x = random_inputs(graph, 32, seed)
    source = qir.compile(graph, lowering, calib=x)
    program = qir.compile(source, "mixed(min_sqnr=10)", calib=x)
    assert program.stage is Stage.INTEGER and qir.evaluate(program, x, source).sqnr >= 10
    assert all(bits <= widths(source)[name] for name, bits in widths(program).items())


def test_an_int8_tflite_model_is_narrowed(zoo):
    source = qir.load(zoo / "models" / "ad01_int8.tflite")
    data = {"calib": zoo / "data" / "ad01_calib.npz", "eval": zoo / "data" / "ad01_test.npz"}
    program = qir.compile(source, f"mixed(weight_bytes={size(source) // 2})", **data)
    assert size(program) <= size(source) // 2
    assert qir.evaluate(program, data["eval"], source).sqnr > 25
