"""ONNX's own node tests, for every op that the frontend has a rule for."""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import qir
from qir.errors import UnsupportedError
from qir_frontends.onnx.ops import RULES

# Every input of these is data. For the other ops, all inputs but the first are weights.
ALL_DATA = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Concat", "Where", "And", "Or"),
    *("Xor", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
# These only make constants, so a test of one alone has no input.
NO_DATA = {"Constant", "ConstantOfShape", "Range"}


def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    covered = {name for domain, name in RULES if domain == "ai.onnx"} - NO_DATA
    return [c for c in cases if "_expanded" not in c.name and op_of(c) in covered]


def op_of(case):
    return case.model.graph.node[0].op_type


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def run_case(case, folder):
    """Raise `AssertionError` for a wrong result, and `QirError` for a refusal."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = case.data_sets[0]
    given = dict(zip((x.name for x in model.graph.input), inputs, strict=True))
    for name in [] if op_of(case) in ALL_DATA else list(given)[1:]:
        model.graph.initializer.append(numpy_helper.from_array(_array(given[name]), name))
    onnx.save(model, folder / "case.onnx")
    graph = qir.load(folder / "case.onnx")
    feeds = {x.name: _array(given[x.name]).astype("f").reshape(-1, *x.shape) for x in graph.inputs}
    results = qir.build(graph).run(feeds)
    for output, wanted in zip(model.graph.output, map(_array, expected), strict=True):
        result = results[output.name]
        assert wanted.shape in (result.shape, result.shape[1:]), (result.shape, wanted.shape)
        rtol = 2e-3 if wanted.dtype.itemsize > 2 or wanted.dtype.kind in "iub" else 1e-2
        np.testing.assert_allclose(result.reshape(wanted.shape), wanted.astype("f"), rtol, 1e-5)


@functools.cache
def node_outcomes():
    """Each test's op, and its refusal if it has one. A wrong result raises."""
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for case in node_cases():
            try:
                run_case(case, Path(folder))
                outcomes[case.name] = op_of(case), None
            except UnsupportedError as error:
                outcomes[case.name] = op_of(case), str(error)
            except AssertionError as error:
                raise AssertionError(case.name) from error
    return outcomes
