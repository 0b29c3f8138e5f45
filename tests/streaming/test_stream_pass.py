"""`stream` against the windowed program, slid over a long recording."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import UnsupportedError
from qir.summary import operations

torch = pytest.importorskip("torch")
nn = torch.nn


class Tcn(nn.Module):
    """Dilated residual blocks, made causal in the two ways that people use."""

    def __init__(self, chomp, head):
        super().__init__()
        self.chomp, self.head = chomp, head
        self.first, self.last = nn.Conv1d(3, 8, 1), nn.Linear(8, 4)
        self.convs = nn.ModuleList(
            nn.Conv1d(8, 8, 3, dilation=d, padding=2 * d * chomp) for d in (1, 2, 4, 8)
        )

    def forward(self, x):
        x = self.first(x)
        for conv in self.convs:
            reach = 2 * conv.dilation[0]
            y = conv(x)[..., :-reach] if self.chomp else conv(nn.functional.pad(x, (reach, 0)))
            x = x + torch.relu(y)
        return self.head(self, x)


def last(net, x):
    return net.last(x[..., -1])


def compiled(module, *shape):
    graph = qir.load(module.eval(), (torch.zeros(1, *shape),))
    return qir.compile(graph, "int8-fast", np.random.default_rng(0).normal(size=(16, *shape)))


def check(program, axis, backend="numpy", pipeline="stream"):
    """Returns the streaming program, after comparing it on every full window."""
    (window,) = program.inputs
    length, streamed = window.shape[axis], qir.compile(program, pipeline)
    shape = (*window.shape[:axis], length + 12, *window.shape[axis + 1 :])
    recording = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    windows = np.stack([recording.take(range(t, t + length), axis) for t in range(13)])
    frames = np.stack(np.split(recording, length + 12, axis))
    expected, got = qir.build(program)(windows), qir.build(streamed, backend)(frames)[length - 1 :]
    newest = tuple(slice(-n, None) for n in got.shape)  # of an output that is a sequence
    np.testing.assert_array_equal(got, expected[newest])
    assert len(np.unique(got)) > 4
    return streamed


@pytest.mark.parametrize("chomp", [False, True])
@pytest.mark.parametrize("head", [last, lambda net, x: torch.tanh(x)], ids=["last", "sequence"])
def test_a_dilated_tcn_gives_the_same_integers_for_a_tenth_of_the_work(chomp, head):
    torch.manual_seed(0)
    program = compiled(Tcn(chomp, head), 3, 40)
    streamed = check(program, axis=1, backend="native" if chomp else "numpy")
    before, after = (sum(map(operations, graph.live_nodes)) for graph in (program, streamed))
    assert before > 10 * after


@pytest.mark.parametrize("seed", range(8))
def test_strides_pools_and_heads_over_the_whole_window(seed):
    torch.manual_seed(seed)
    pick, layers = np.random.default_rng(seed).choice, []
    for channels in (1, 4, 4):
        size, stride, dilation = (int(pick(x)) for x in ([1, 2, 3], [1, 2], [1, 2]))
        conv = nn.Conv2d(channels, 4, (size, 3), (stride, 1), (0, 1), (dilation, 1))
        layers += [conv, [nn.ReLU(), nn.Hardswish(), nn.MaxPool2d((2, 1), 1)][pick(3)]]
    body = nn.Sequential(*layers, *[nn.AdaptiveAvgPool2d(1)] * (seed % 2), nn.Flatten())
    width = body(torch.zeros(1, 1, 47, 5)).shape[1]
    check(compiled(nn.Sequential(body, nn.Linear(width, 3)), 1, 47, 5), axis=1)


def test_branches_of_unlike_delays_are_aligned():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(2, 2, 5)

        def forward(self, x):
            return torch.cat([self.conv(x) + x[..., 2:-2], x[..., 1:-3]], 1)

    torch.manual_seed(0)
    check(compiled(Centred(), 2, 12), axis=1, pipeline="stream(axis=1)")


@pytest.mark.parametrize(
    ("module", "length", "message"),
    [
        (nn.Conv1d(3, 2, 3, padding=1), 9, "not causal"),
        (Tcn(False, last), 20, "covers the receptive field"),
        (Tcn(False, lambda net, x: x.mean(-1)), 40, "padding before the oldest frame"),
        (nn.Linear(9, 2), 9, "no convolution"),
    ],
)
def test_a_model_that_would_give_other_integers_is_refused(module, length, message):
    with pytest.raises(UnsupportedError, match=message):
        qir.compile(compiled(module, 3, length), "stream")


def test_a_constant_that_changes_with_the_position_keeps_its_layer_on_the_whole_window():
    graph = qir.Graph()
    x = graph.input("x", (1, 6, 2), qir.DType.parse("i8"), step=0.05)
    weights = graph.constant(np.arange(8).reshape(2, 1, 2, 2), dtype=qir.DType.parse("i8"))
    y = graph.add(ops.Rescale((1,), 4), graph.add_exact(ops.Conv(), x, weights), dtype=x.type.dtype)
    places = graph.constant(np.arange(5).reshape(5, 1), dtype=x.type.dtype)
    graph.set_outputs({"y": graph.add_exact(ops.Add(), y, places)})
    assert check(graph, axis=1).outputs["y"].shape == (1, 5, 2)
