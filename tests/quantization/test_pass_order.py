"""Passes that start again from the float network lose nothing that came before them."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import qir
from qir import ops
from qir.quantization import float_network, is_placed
from tests.quantization.networks import Net, quality, residual_net, samples

ROOT = Path(__file__).parents[2]
RELEASED = ROOT.parent / "shared" / "released" / "1" / "kws_quantized.qir"


@dataclass(frozen=True)
class Coarsen(qir.Pass):
    """Give the input a step of one eighth."""

    name = "coarsen"

    def run(self, graph, context):
        graph.update(graph.sole_reader(graph.inputs[0]), step=0.125, zero=128)


@dataclass(frozen=True)
class Log(qir.Refinement):
    """Coarsen, and say so in a file."""

    name = "log"
    path: Path | None = None

    def refine(self, graph, data, context):
        Coarsen().run(graph, context)
        context.files[self.path] = b"refined"


PLUGIN = SimpleNamespace(__name__="order", qir_passes=qir.hookimpl(lambda: [Coarsen, Log]))


def compiled(graph, pipeline):
    return qir.compile(graph, pipeline, calib=samples(graph), plugins=[PLUGIN])


def test_a_quantizer_of_the_model_is_its_own_whatever_its_name():
    net = Net(6)
    a, dtype = net.dense(net.x, 5, "a"), qir.DType.parse("i2")
    own = net.graph.add(ops.Quantize(), a, name="a.q", dtype=dtype, step=0.5)
    graph = net.done(net.dense(net.relu(net.dense(own, 4)), 3))
    assert compiled(graph, "calibrate,equalize,lower")["a.q"].type.dtype == dtype


def test_edits_to_steps_outlive_equalize():
    graph = residual_net()
    assert compiled(graph, "calibrate,coarsen,equalize,lower").inputs[0].type.step == 0.125
    saved = qir.parse(qir.to_text(compiled(graph, "calibrate,coarsen")))
    assert compiled(saved, "equalize,lower").inputs[0].type.step == 0.125


def test_a_refinement_can_have_a_path_for_an_option(tmp_path):
    program = compiled(residual_net(), [Log(path=tmp_path / "log"), "quantize(weights=4)"])
    assert program.inputs[0].type.step == 0.125
    assert (tmp_path / "log").read_text() == "refined"


def test_names_mean_nothing():
    graph = compiled(residual_net(), "calibrate,errorfeedback")
    for number, node in enumerate(graph.nodes[1:]):
        graph.rename(node, f"n{number}")
    assert float_network(qir.parse(qir.to_text(graph))).stage is qir.Stage.FLOAT


def test_a_file_of_the_first_release_gets_roles():
    text = """qir 1
        meta quantized_by = ("calibrate {}",)
        x = input() : f32[2]
        x.q = quantize(x) : u8 {step=0.5}
        w = const([[1, 2]])
        w.fix_1 = add(w, [[0.25, 0]])
        w.q = quantize(w.fix_1) : i8 {step=0.25}
        y = dense(x.q, w.q)
        output y"""
    plain = float_network(graph := qir.parse(text))
    assert not graph.meta and plain.stage is qir.Stage.FLOAT
    assert qir.build(plain)(np.float32([0.1, 1])) == pytest.approx(2.1)


@pytest.mark.skipif(not RELEASED.exists(), reason="the files of the first release are absent")
def test_the_released_calibrated_model_can_be_calibrated_again():
    graph = qir.load(RELEASED)
    assert sum(map(is_placed, graph.nodes)) == sum(x.op.name == "quantize" for x in graph.nodes)
    program = qir.compile(graph, "int8-fast", calib=samples(graph, 8))
    assert {x.inputs[1].type.dtype.bits for x in program.nodes if x.op.name == "conv"} == {8}


def test_the_example_learns_a_better_rounding():
    pytest.importorskip("torch")
    plugins, start = [ROOT / "examples" / "learned_rounding.py"], "calibrate(weights=3)"
    learned = quality(residual_net(), f"{start},learnround,lower", plugins=plugins)
    assert learned > quality(residual_net(), f"{start},lower") + 2
