"""Recurrent layers from ONNX and PyTorch, against onnxruntime and PyTorch."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import UnsupportedError
from tests.support.onnx_models import Model, onnxruntime_outputs

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def onnx_layer(kind, steps=5, batch=1, first_states=False, peepholes=False, **attributes):
    """A model, its results, and the arrays to feed it."""
    m, size = Model(), 4
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, results = GATES[kind] * size, 2 + (kind == "LSTM")
    feeds = {m.input(steps, batch, 3): m.random(steps, batch, 3)}
    weights = m.random(count, rows, 3), m.random(count, rows, size) / 2, m.random(count, 2 * rows)
    states = [m.random(count, batch, size) if first_states else "" for _ in range(results - 1)]
    more = [m.random(count, 3 * size)] if peepholes else []
    ys = getattr(m, kind)(
        "x", *weights, "", *states, *more, outputs=results, hidden_size=size, **attributes
    )
    return m, ys, feeds


ONNX_CASES = [
    *(
        (kind, {"direction": way})
        for kind in GATES
        for way in ("forward", "reverse", "bidirectional")
    ),
    *((kind, {"batch": 3, "first_states": True}) for kind in GATES),
    *((kind, {"steps": 1, "first_states": True, "direction": "bidirectional"}) for kind in GATES),
    *((kind, {"clip": 0.7}) for kind in GATES),
    ("GRU", {"linear_before_reset": 1, "first_states": True}),
    ("LSTM", {"peepholes": True, "first_states": True}),
    ("LSTM", {"input_forget": 1}),
    ("RNN", {"activations": ["Relu"]}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
            "activation_alpha": [0.3, 0.1, 0.8],
            "activation_beta": [0.4, 1.5],
        },
    ),
]


@pytest.mark.parametrize(("kind", "options"), ONNX_CASES, ids=str)
def test_onnx_layers_match_onnxruntime(kind, options, tmp_path):
    m, ys, feeds = onnx_layer(kind, **options)
    graph = qir.load(path := m.save(tmp_path, *ys))
    for backend in ("numpy", "onnxruntime"):
        results = qir.build(graph, backend)(feeds["x"])
        for ours, theirs in zip(results, onnxruntime_outputs(path, feeds), strict=True):
            np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, 1e-4, 1e-5)


def test_a_layer_is_one_loop_whatever_its_length(tmp_path):
    sizes = set()
    for steps in (4, 400):
        m, ys, _ = onnx_layer("LSTM", steps)
        graph = qir.load(m.save(tmp_path, ys[0]))
        (loop,) = (node for node in graph.nodes if isinstance(node.op, ops.Scan))
        sizes.add((len(graph.nodes), len(loop.op.body.nodes)))
    assert len(sizes) == 1


@pytest.mark.parametrize(("direction", "index"), [("forward", -1), ("reverse", 0), ("forward", 2)])
def test_only_the_last_step_is_kept_if_only_that_is_read(direction, index, tmp_path):
    m, ys, feeds = onnx_layer("GRU", direction=direction)
    graph = qir.load(path := m.save(tmp_path, m.Gather(ys[0], np.array(index))))
    (loop,) = (node for node in graph.nodes if isinstance(node.op, ops.Scan))
    assert loop.op.is_final == (index != 2)
    (theirs,) = onnxruntime_outputs(path, feeds)
    np.testing.assert_allclose(qir.build(graph)(feeds["x"]).ravel(), theirs.ravel(), 1e-4, 1e-5)


def test_lengths_that_depend_on_the_data_are_refused(tmp_path):
    m = Model()
    inputs = m.input(5, 1, 3), m.random(1, 4, 3), m.random(1, 4, 4), ""
    y = m.RNN(*inputs, m.input(1, name="lengths", dtype=np.int32), hidden_size=4)
    with pytest.raises(UnsupportedError, match="sequence_lens must be constant"):
        qir.load(m.save(tmp_path, y))


def test_a_loop_survives_the_text_form(tmp_path):
    m, ys, feeds = onnx_layer("LSTM", direction="bidirectional")
    graph = qir.load(m.save(tmp_path, *ys))
    text = qir.to_text(graph)
    assert text.count("body ") == 2 and qir.to_text(qir.parse(text)) == text
    qir.save(graph, tmp_path / "m.qir")
    again = qir.build(qir.load(tmp_path / "m.qir"))(feeds["x"])
    for ours, theirs in zip(again, qir.build(graph)(feeds["x"]), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        ("GRU", {"num_layers": 2, "bias": False}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
        ("LSTMCell", {}),
        ("GRUCell", {}),
        ("RNNCell", {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_pytorch_layers_match_pytorch(kind, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    is_cell = kind.endswith("Cell")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            given = options if is_cell else options | {"batch_first": True}
            self.layer = getattr(torch.nn, kind)(3, 4, **given)

        def forward(self, x):
            if is_cell:
                state = self.layer(x[:, 1], self.layer(x[:, 0]))
                return torch.cat(state, 1) if kind == "LSTMCell" else state
            y, last = self.layer(x)
            return torch.cat([y.flatten(1), (last[1] if kind == "LSTM" else last)[-1]], 1)

    net, x = Net().eval(), torch.randn(6, 5, 3)
    graph = qir.load(net, x[:2])
    for backend in ("numpy", "torch"):
        np.testing.assert_allclose(qir.build(graph, backend)(x), net(x).detach(), 1e-4, 1e-5)
