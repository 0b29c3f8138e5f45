"""The one-file plugins of `examples/`."""

import ast

import numpy as np
import pytest

import qir
from qir.patterns import letters
from qir.testing import check_pass
from tests.product.conftest import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_what_is_public(path):
    public = {"qir", "qir_backends.c", *(f"qir.{name}" for name in qir.SUBMODULES)}
    for statement in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            module = getattr(statement, "module", None) or statement.names[0].name
            assert module in public or not module.startswith("qir")


def test_convolutions_merge_unless_padding_or_another_reader_forbids():
    random, graph = np.random.default_rng(0), qir.Graph()

    def conv(x, size, **attributes):
        weights = graph.constant(random.normal(size=(4, size, size, x.shape[-1])))
        return graph.add(qir.ops.Conv(**attributes), x, weights, graph.constant([1, 2, 3, 4]))

    three = conv(conv(conv(graph.input("x", (6, 5, 3)), 3, pads=(1, 1, 1, 1)), 1), 1)
    padded = conv(three, 1, pads=(1, 0, 0, 0))
    graph.set_outputs({"a": padded, "b": conv(padded, 1)})
    merged = check_pass("merge", graph, plugins=[EXAMPLES / "merge_convolutions.py"])
    assert letters(merged) == "CC C"
