"""Where quantizers go, and what each option and override makes of them."""

from pathlib import Path

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import DataError, PipelineError
from qir.ir import Stage
from qir.quantization import float_network
from qir.testing import assert_same_results, check_pass
from tests.quantization.networks import (
    Net,
    decibels,
    layers,
    overriding,
    quality,
    residual_net,
    samples,
)
from tests.support.random_graphs import random_float_graph, random_inputs

PRESETS = ["int8", "int8-fast", "int8-portable", "w4a8", "w4a4", "pow2"]
EXAMPLES = Path(__file__).parents[2] / "examples" / "pipelines"


def compiled(pipeline, graph=None):
    graph = graph or residual_net()
    return qir.compile(graph, pipeline, calib=samples(graph))


def widths(program):
    """Each layer's input and weight bits."""
    return {
        name: tuple(x.type.dtype.bits for x in node.inputs[:2])
        for name, node in layers(program).items()
    }


def test_batch_norms_fold_without_changing_results():
    assert "B" not in qir.patterns.letters(check_pass("foldbn", residual_net()))


def test_scales_and_shifts_fold_in_any_order():
    check_pass(
        "foldbn",
        "x = input() : f32[2]  d = dense(x, [[1, 2], [3, 4]])  a = sub([1, 2], d)"
        "  b = div(a, [2, -4])  y = mul(3, b)  output y",
        "x = input() : f32[2]  d = dense(x, [[-1.5, -3], [2.25, 3]], [1.5, -1.5])  output y = d",
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_give_equal_integer_programs_for_equal_inputs(preset):
    first, second = compiled(preset), compiled(preset)
    assert first.stage is Stage.INTEGER
    assert qir.to_text(first) == qir.to_text(second)
    assert layers(first).keys() == layers(residual_net()).keys()


@pytest.mark.parametrize(("preset", "least"), [("int8", 22), ("int8-portable", 18), ("pow2", 15)])
def test_random_graphs_stay_close_to_float(preset, least):
    for seed in range(25):
        graph = random_float_graph(seed)
        x = random_inputs(graph, 48, seed)
        program = qir.compile(graph, preset, calib=x)
        assert program.stage is Stage.INTEGER
        actual = qir.build(program).run(x)
        for name, expected in qir.build(graph).run(x).items():
            assert not expected.any() or decibels(expected, actual[name]) > least, seed


def test_only_outputs_and_pooled_vectors_are_wider_than_the_preset():
    program = compiled("w4a4")
    inner = dict.fromkeys(["first", "second", "third", "shortcut"], (4, 4))
    assert widths(program) == {"stem": (8, 8), **inner, "head": (12, 8)}
    assert program["y0"].type.dtype.bits == 16


def test_a_residual_add_rounds_once_and_stores_its_other_branch_narrow():
    adds = [
        x for x in compiled("int8").nodes if isinstance(x.op, ops.Rescale) and len(x.inputs) == 2
    ]
    assert [sorted(x.type.dtype.bits for x in add.inputs) for add in adds] == [[8, 32]] * 2


def test_int8_has_unsigned_activations_and_symmetric_weights():
    for layer in layers(compiled("int8")).values():
        x, weights = layer.inputs[:2]
        assert not x.type.dtype.signed and not weights.type.zero.any()
        assert weights.bounds.magnitude <= 127


def test_portable_has_one_step_for_each_tensor_even_a_joined_one():
    net = Net(6, 6, 3)
    parts = [net.relu(net.conv(net.x, 4, gains=gain)) for gain in (1, 5)]
    for graph in (residual_net(), net.done(net.conv(net.op(ops.Concat(2), *parts), 3))):
        stored = [x for x in compiled("int8-portable", graph).nodes if not x.is_constant]
        assert all(
            x.type.step.size == x.type.zero.size == 1 for x in stored if x.type.dtype.bits <= 16
        )


@pytest.mark.parametrize(
    "pipeline", ["pow2", "calibrate(pow2=true),stepsearch,errorfeedback,lower"]
)
def test_powers_of_two_need_no_multiplier(pipeline):
    program = compiled(pipeline)
    rescales = [x.op for x in program.nodes if isinstance(x.op, ops.Rescale)]
    assert rescales and all(
        (np.bitwise_count(m) <= 1).all() for op in rescales for m in op.multipliers
    )


@pytest.mark.parametrize("kind", ["weights", "activations"])
def test_each_width_beats_the_one_before(kind):
    other = "activations" if kind == "weights" else "weights"
    found = [
        quality(residual_net(), f"quantize({kind}={bits},{other}=16)") for bits in (2, 4, 7, 10, 16)
    ]
    assert found == sorted(found) and found[-1] > 65


def test_symmetry_and_zero_points():
    program = compiled("quantize(symmetric=true, weight_steps=tensor, activation_steps=tensor)")
    assert not any(x.type.zero.any() for x in program.nodes)
    assert all(layer.type.step.size == 1 for layer in layers(program).values())
    for steps in ("channel", "tensor"):
        pipeline = f"calibrate(weight_zero=true, weight_steps={steps}),errorfeedback,lower"
        assert compiled(pipeline)["first"].inputs[1].type.zero.any()
        assert quality(residual_net(), pipeline) > 33


def test_the_example_recipe_fits_a_narrow_accumulator():
    recipe = EXAMPLES / "integer_blocks.toml"
    for layer in layers(compiled(recipe)).values():
        assert layer.type.dtype.bits == 16 and layer.op.product_shift > 0
    assert quality(residual_net(), recipe) > 20


def test_the_other_examples_run():
    assert widths(compiled(EXAMPLES / "per_layer.toml"))["first"] == (6, 4)
    assert compiled(EXAMPLES / "integer_blocks_raised.toml").stage is Stage.INTEGER


def test_overrides_by_name_and_by_pattern(tmp_path):
    overrides = (
        {"pattern": "CBA", "weights": 5},
        {"name": "stem", "weights": 3},  # the later one wins, and beats the preset's edges
        {"name": "first_norm", "activations": 6},
        {"name": "second", "activations": 3},  # through the add and the ReLU that follow it
    )
    found = widths(compiled(overriding(tmp_path, "w4a8", *overrides)))
    assert found["stem"] == (8, 3) and found["first"] == (8, 5)
    assert found["second"] == (6, 4) and found["third"] == (3, 4)


@pytest.mark.parametrize(
    ("override", "message"), [({"weights": 17}, "2 to 16"), ({"fuse": False}, "whole model")]
)
def test_a_bad_override_is_refused(tmp_path, override, message):
    with pytest.raises(PipelineError, match=message):
        compiled(overriding(tmp_path, "int8", {"name": "first", **override}))


@pytest.mark.parametrize(
    "pipeline", ["quantize(weights=1)", "quantize(calibrator=kll)", "errorfeedback(rows=0)"]
)
def test_a_bad_option_is_refused(pipeline):
    with pytest.raises(PipelineError):
        compiled(pipeline)


@pytest.mark.parametrize("pipeline", ["int8", "stepsearch", "equalize"])
def test_data_is_asked_for(pipeline):
    with pytest.raises(DataError, match="calib="):
        qir.compile(residual_net(), pipeline)


def test_passes_come_in_any_order():
    def text(pipeline):
        return qir.to_text(compiled(pipeline))

    wanted = text("calibrate(weights=4),stepsearch(candidates=3),biascorrect,lower,prune")
    assert text("stepsearch(candidates=3),biascorrect,quantize(weights=4)") == wanted
    assert text("calibrate(weights=4),biascorrect,stepsearch(candidates=3),lower,prune") == wanted
    assert text("calibrate,equalize,lower") == text("equalize,calibrate,lower")


def test_the_float_network_survives_refinement_and_the_text_form():
    refined = qir.parse(qir.to_text(compiled("calibrate(weights=3),errorfeedback")))
    assert_same_results(residual_net(), float_network(refined), tolerance=1e-5)


def test_a_model_keeps_its_own_quantizers():
    net = Net(6)
    dtype = qir.ir.DType.parse("i4")
    weights = net.graph.add(
        ops.Quantize(), net.graph.constant(net.weights(5, 6)), dtype=dtype, step=0.125
    )
    graph = net.done(net.dense(net.relu(net.op(ops.Dense(), net.x, weights, name="own")), 3))
    kept = compiled("int8", graph)["own"].inputs[1].type
    assert (kept.dtype, kept.step) == (dtype, 0.125)
    assert quality(graph, "int8") > 35


def test_range_is_not_spent_on_what_a_later_relu_discards():
    net = Net(8, 8, 2)
    pooled = net.op(ops.MaxPool((2, 2), strides=(2, 2)), net.conv(net.x, 4, "conv"))
    staged = compiled("calibrate", net.done(net.conv(net.relu(pooled), 2)))
    assert not staged["conv.q"].type.zero.any()
