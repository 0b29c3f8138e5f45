"""Ranking layers by how far their weights move."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import qir
from qir.compiler import Compilation, Settings
from qir.errors import DataError
from qir.ir.evaluate import constant_reals
from qir.plugins.registry import Registry
from tests.mixed.networks import classifier, convolutional, mixed, samples, widths

# The mean square of each layer's movement, as its fourth root, out of order on purpose.
MOVES = {"0.weight": 3, "3.weight": 1, "6.weight": 4, "8.weight": 2}


def statistics(graph, options, calib, **context):
    pipeline = f"mixed(by=drift,count=0,then=int8-fast,{options})"
    compilation = Compilation.prepare(graph, pipeline, Settings(calib), Registry(), **context)
    compilation.run()
    return compilation.context.findings["drift"]


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 4, 3), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 5))
    net[1].weight.data.fill_(100)  # folding this would make the first layer seem to move most
    return net.eval()


@pytest.fixture(scope="module")
def imported(module):
    return qir.load(module, (torch.zeros(2, 3, 6, 6),))


def layer_of(graph, parameter):
    return graph.readers(graph[parameter])[0].name


def moved(module, times):
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    for name, amount in MOVES.items():
        state[name] += times * 1e-3 * amount * torch.randn_like(state[name]).sign()
    return state


def write(state, path):
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".safetensors":
        save_file(arrays, path)
    else:
        torch.save({"epoch": 1, "model": {f"module.{k}": v for k, v in state.items()}}, path)
    return f"'{path}'"


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt"])
def test_checkpoints_are_compared_in_the_sources_layout(module, imported, tmp_path, suffix):
    files = [write(moved(module, i), tmp_path / f"{i}{suffix}") for i in (1, 2)]
    found = statistics(imported, f"checkpoints=[{','.join(files)}]", samples(imported, 8, 0)[0])
    expected = {layer_of(imported, k): (1 + 4) / 2 * (1e-3 * v) ** 2 for k, v in MOVES.items()}
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "lowered"),
    [("count=2", ["3.weight", "8.weight"]), ("count=2,spare_first=true", ["8.weight", "0.weight"])],
)
def test_the_layers_that_move_least_are_lowered(module, imported, tmp_path, options, lowered):
    file = write(moved(module, 1), tmp_path / "last.npz")
    found = widths(mixed(imported, f"by=drift,low=3,high=6,checkpoints={file},{options}", count=8))
    assert found == {layer_of(imported, k): 3 if k in lowered else 6 for k in MOVES}


def test_a_model_exported_with_folded_norms_starts_from_the_first_checkpoint(
    module, imported, tmp_path
):
    folded, calib = qir.compile(imported, "foldbn"), samples(imported, 8, 0)[0]
    first = layer_of(imported, "0.weight")
    folded.rename(folded[first].inputs[1], "0.weight")
    files = [write(moved(module, i), tmp_path / f"{i}.npz") for i in (0, 1)]
    found = statistics(folded, f"checkpoints=[{','.join(files)}]", calib)
    assert found[first] == pytest.approx(9e-6, rel=1e-3)
    with pytest.raises(DataError, match="two or more checkpoints"):
        statistics(folded, f"checkpoints={files[0]}", calib)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_bad_checkpoints_are_refused_and_run_no_code(imported, tmp_path):
    (tmp_path / "code.pt").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    (tmp_path / "cut.safetensors").write_bytes(b"123")
    np.savez(tmp_path / "other.npz", kernel=np.zeros(3))
    np.savez(tmp_path / "shape.npz", **{"0.weight": np.zeros((2, 2))})
    np.savez(tmp_path / "nan.npz", **{"8.weight": np.full((5, 16), np.nan)})
    messages = {
        "code.pt": "holds more than tensors",
        "cut.safetensors": "damaged",
        "other.npz": "none of the model's weights",
        "shape.npz": r"its shape is \[2, 2\]",
        "nan.npz": "must be finite",
        "absent.npz": "no such file",
    }
    for name, message in messages.items():
        with pytest.raises(DataError, match=message):
            mixed(imported, f"by=drift,count=1,checkpoints='{tmp_path / name}'", count=8)
    assert not (tmp_path / "ran").exists()


def test_training_moves_weights_as_pytorch_would(module, imported):
    x, y = samples(imported, 15, 0)  # so few that none is held out
    y = (y + 1) % 5
    found = statistics(imported, "cycles=1", (x, y))
    loss = nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y))
    slopes = torch.autograd.grad(loss, [module.get_parameter(name) for name in MOVES])
    ratios = [
        found[layer_of(imported, k)] / g.square().mean() for k, g in zip(MOVES, slopes, strict=True)
    ]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-3)


@pytest.mark.parametrize("labels", [True, False])
def test_a_layer_that_hardly_counts_moves_least_and_the_model_keeps_its_weights(labels):
    graph = classifier()
    x, y = samples(graph, 128, 0)
    found = statistics(graph, "", (x, y) if labels else x)
    assert min(found, key=found.get) == "faint" and found["faint"] > 0
    program = mixed(graph, "by=drift,count=0", labels)
    assert qir.to_text(program) == qir.to_text(qir.compile(graph, "int8", calib=x, goal=0))


def test_movement_without_labels_is_that_of_the_weights_before_folding():
    # Scaling a layer up and its batch norm down leaves the folded network as it was.
    plain, scaled = convolutional(), convolutional(gamma=1 / 8)
    second = scaled["second"]
    weights = scaled.constant(8 * constant_reals(second.inputs[1]))
    scaled.update(second, inputs=(second.inputs[0], weights))
    x = samples(plain, 32, 0)[0]
    before, after = (statistics(graph, "cycles=1", x) for graph in (plain, scaled))
    shrunk = (after["second"] / after["third"]) / (before["second"] / before["third"])
    assert shrunk == pytest.approx(1 / 64, rel=0.05)


def test_a_callers_loss_is_trained_on():
    graph = classifier()
    x, y = samples(graph, 64, 0)
    found = statistics(graph, "", (x, y), loss=lambda outputs, labels: 0 * outputs[0, labels[0]])
    assert set(found.values()) == {0}


def test_harm_weighs_movement_by_the_noise_of_rounding(module, imported, tmp_path):
    moved = {name: module.get_parameter(name).detach().numpy() for name in MOVES}
    np.savez(tmp_path / "moved.npz", **{name: w + 0.01 for name, w in moved.items()})
    options = f"statistic=harm,checkpoints='{tmp_path / 'moved.npz'}'"
    found = statistics(imported, options, samples(imported, 8, 0))
    for name, w in moved.items():
        peaks = np.abs(w).reshape(len(w), -1).max(1)
        assert found[layer_of(imported, name)] == pytest.approx(1e-4 * np.mean(peaks**2), 1e-3)
