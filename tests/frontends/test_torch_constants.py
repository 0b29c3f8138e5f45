"""What PyTorch computes from constants alone, and what only looks constant."""

import json

import numpy as np
import pytest

import qir
from qir.errors import ModelError, UnsupportedError
from tests.frontends.test_torch_files import rewritten
from tests.support.onnx_models import layer_ops

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.support.torch_modules import Function, checked  # noqa: E402


def saved(module, x, folder):
    torch.export.save(torch.export.export(module, (x,)), folder / "model.pt2")
    return folder / "model.pt2"


def constant_ops(x):
    rows, columns = torch.meshgrid(torch.arange(4) + 0.5, torch.linspace(-1, 1, 4), indexing="ij")
    steps = torch.arange(16).view(4, 4)
    constants = [rows, columns, torch.eye(4), steps.cumsum(1), steps % 3, (steps * 0.3).fmod(1)]
    constants += [torch.ones(4, 4).triu(1), torch.outer(rows[:, 0], columns[0]), steps & 5]
    constants += [steps >> 1, columns.atan(), columns.sort(1, descending=True).indices]
    constants += [steps.max(1).indices, torch.hann_window(4), (steps + 2**25) // 3 % 7]
    constants += [torch.linalg.inv(torch.eye(4) + rows), torch.logspace(0, 1, 4, dtype=torch.float)]
    constants += [steps[steps[0], steps[0].flip(0)], steps.to(torch.uint8) * 50]
    return [x + constant for constant in constants]


def test_any_op_on_constants_is_evaluated(tmp_path):
    module, x = Function(constant_ops), torch.randn(2, 4, 4)
    assert set(layer_ops(checked(module, x))) == {"add"}
    checked(module, x, saved(module, x[:1], tmp_path))


def test_random_numbers_are_no_constants():
    with pytest.raises(UnsupportedError, match="random"):
        qir.load(Function(lambda x: x + torch.randn(3)), torch.randn(1, 3))


@pytest.mark.parametrize(
    ("op", "argument", "message"),
    [
        ("aten.from_file", None, "no such op"),
        ("aten._print", {"as_string": "hello"}, "no such op"),
        ("other.eye", {"as_int": 3}, "no such op"),
        ("aten.eye", {"as_int": 10**6}, "limit"),
    ],
)
def test_a_file_can_call_only_pure_ops_of_a_sane_size(tmp_path, op, argument, message):
    def change(text):
        model = json.loads(text)
        node = model["graph_module"]["graph"]["nodes"][0]
        node["target"] = f"torch.ops.{op}.default"
        node["inputs"][0]["arg"] = argument or {"as_string": str(tmp_path / "absent")}
        return json.dumps(model)

    path = saved(Function(lambda x: x + torch.eye(3)), torch.randn(1, 3, 3), tmp_path)
    with pytest.raises((ModelError, UnsupportedError), match=message):
        qir.load(rewritten(path, tmp_path, "model.json", change))


def test_integers_wrap():
    def function(x):
        signed = x.int() - 100
        return (
            x + 200,
            3 - x,
            x * x,
            (x.int() * 3).to(torch.int8),
            x % 7,
            (x * 1.5).short(),
            signed // 5,
            signed % 5,
            signed.fmod(5),
        )

    checked(Function(function), torch.arange(256, dtype=torch.uint8).view(4, 64), tolerance=0)


class Stored(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain, self.calls = step, torch.zeros(1, 3), 0
        self.register_buffer("kept", torch.tensor([[0.5, -2.0, 3.0]]))

    def forward(self, x):
        return self.step(self, x)


def assigned(self, x):
    y = x + self.kept
    self.kept = x
    return y


def written_last(self, x):
    y = x + self.kept
    self.kept[:, 1:] = x[:, :2]
    return y


def reset_after_use(self, x):
    y = x + self.kept
    self.kept.zero_()
    return y


def in_a_plain_tensor(self, x):
    self.plain = self.plain + x
    return self.plain


def in_a_number(self, x):
    self.calls += 1
    return x * self.calls


STATEFUL = [assigned, written_last, reset_after_use, lambda self, x: x + self.kept.add_(1)]


def growing(self, x):
    self.kept = torch.cat([self.kept, x])
    return self.kept.sum(0, keepdim=True)


def stream_of(module, x):
    with torch.no_grad():
        return np.concatenate([module(step[None]).numpy().copy() for step in x])


@pytest.mark.parametrize("step", STATEFUL)
def test_a_buffer_that_is_updated_is_state(step):
    x = torch.randn(5, 3)
    for module in (Stored(step), nn.Sequential(Stored(step))):
        graph = qir.load(module, x[:1])
        assert (len(graph.state), list(graph.data_outputs)) == (1, ["output"])
        np.testing.assert_allclose(qir.build(graph)(x), stream_of(module, x), 1e-5)


class Smoother(nn.Module):
    """A causal convolution with its own history, then a moving average that is a step late."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 3)
        for name, shape in (("past", (1, 2, 2)), ("mean", (4,)), ("late", (4,)), ("noted", (4,))):
            self.register_buffer(name, torch.rand(shape))

    def forward(self, x):
        window, y = torch.cat([self.past, x], 2), self.late[None] * 1
        self.past.copy_(window[:, :, 1:])
        self.late.copy_(self.mean)
        self.mean.mul_(0.5).add_(self.conv(window).flatten())
        self.noted.add_(self.mean)
        return y


@pytest.mark.parametrize("route", ["module", "file", "functional file"])
def test_states_that_feed_each_other_compile(tmp_path, route):
    torch.manual_seed(0)
    module, x = Smoother().requires_grad_(False), torch.randn(60, 2, 1)
    if route != "module":
        program = torch.export.export(module, (x[:1],))
        program = program if route == "file" else program.run_decompositions({})
        torch.export.save(program, tmp_path / "model.pt2")
    graph = qir.load(module, x[:1]) if route == "module" else qir.load(tmp_path / "model.pt2")
    assert {node.name.partition(".")[0] for node in graph.state} == {"past", "mean", "late"}
    expected = stream_of(module, x)
    np.testing.assert_allclose(qir.build(graph)(x), expected, atol=1e-5)
    if route == "module":
        np.testing.assert_allclose(qir.build(qir.compile(graph, calib=x))(x), expected, atol=0.1)


@pytest.mark.parametrize("step", [in_a_plain_tensor, in_a_number, growing])
def test_state_that_no_trace_follows_is_refused(step):
    for module in (Stored(step), nn.Sequential(Stored(step))):
        with pytest.raises(UnsupportedError, match=r"keeps state in '(0\.)?(kept|plain|calls)'"):
            qir.load(module, torch.randn(1, 3))


def cached(self, x):
    self.plain = torch.arange(3.0)
    return x + self.plain


def only_noted(self, x):
    self.kept.add_(x)
    return x * 2


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x: x * self.kept.clamp_(-1, 1),
        lambda self, x: self.kept.copy_(x) * 2,
        cached,
        only_noted,
    ],
)
def test_a_write_that_changes_no_later_call_is_no_state(step):
    x = torch.randn(1, 3)
    result = qir.build(qir.load(Stored(step), x))(x)
    np.testing.assert_allclose(result, Stored(step)(x))
