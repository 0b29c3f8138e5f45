"""Every file that a release wrote opens, whole, and computes what it did."""

import numpy as np
import pytest

import qir

NAMES = ["digits_folded", "digits_integer"]
NAMES += [f"kws_{stage}" for stage in ("float", "int8", "mixed", "quantized", "tflite")]


@pytest.fixture
def released(zoo):
    return zoo.parent / "released" / "1"


@pytest.mark.parametrize("name", NAMES)
def test_a_released_program_computes_what_it_did_before_and_after_saving(name, released, tmp_path):
    arrays, graph = np.load(released / "expected.npz"), qir.load(released / f"{name}.qir")
    qir.save(graph, tmp_path / "again.qir")
    # Only sums of floats can depend on the machine.
    tolerance = 0 if graph.stage == "integer" else 1e-4
    for each in (graph, qir.load(tmp_path / "again.qir")):
        y = qir.build(each)(arrays[name.partition("_")[0]])
        np.testing.assert_allclose(y, arrays[name], 0, tolerance)


def test_a_released_pipeline_gives_the_widths_that_it_did(released, zoo):
    def widths(graph):
        return [x.inputs[1].type.dtype for x in graph.nodes if x.has(qir.Trait.WEIGHTED)]

    calib = np.load(zoo / "data" / "kws_calib.npz")["x"][:32]
    program = qir.compile(qir.load(released / "kws_float.qir"), released / "kws_widths.toml", calib)
    assert widths(program) == widths(qir.load(released / "kws_mixed.qir"))
