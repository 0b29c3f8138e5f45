"""The one-file plugins of `examples/`."""

import ast

import numpy as np
import onnxruntime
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


@pytest.mark.parametrize(("dim", "via_onnx"), [(-1, False), (1, True), (2, True)])
def test_a_new_op_goes_from_a_float_model_to_c_and_onnx(dim, via_onnx, tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv1d(2, 6, 3), torch.nn.Linear(60, 4)

        def forward(self, x):
            return self.head(self.conv(x).relu().cumsum(dim).flatten(1))

    torch.manual_seed(0)
    net, x, plugins = Net().eval(), torch.randn(96, 2, 12), [EXAMPLES / "cumulative_sum.py"]
    if via_onnx:
        torch.onnx.export(net, (x[:1],), tmp_path / "float.onnx", dynamo=False)
    source = (tmp_path / "float.onnx",) if via_onnx else (net, (x[:1],))
    program = qir.compile(qir.load(*source, plugins=plugins), calib=x[:64], plugins=plugins)
    assert "cumulative" in [node.op.name for node in program.nodes]

    y, expected = qir.build(program)(x[64:]), net(x[64:]).detach().numpy()
    assert np.square(y - expected).sum() < 1e-3 * np.square(expected).sum()
    np.testing.assert_array_equal(qir.build(program, "c")(x[64:]), y)
    qir.save(program, tmp_path / "integer.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "integer.onnx")
    np.testing.assert_array_equal(session.run(None, {program.inputs[0].name: x[64:].numpy()})[0], y)
    qir.save(program, tmp_path / "integer.qir")
    assert qir.to_text(qir.load(tmp_path / "integer.qir", plugins=plugins)) == qir.to_text(program)
