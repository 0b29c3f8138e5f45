""".pt2 files are read as data, and pickles are never opened."""

import contextlib
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import qir
from qir.errors import ModelError, QirError

torch = pytest.importorskip("torch")
nn = torch.nn

WEIGHTS = "weights_config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(True), nn.AdaptiveAvgPool2d(1)).eval()
    module.to(memory_format=torch.channels_last)
    path, auto = tmp_path_factory.mktemp("pt2") / "net.pt2", torch.export.Dim.AUTO
    shapes = ({0: auto, 2: auto},)
    program = torch.export.export(module, (torch.randn(2, 2, 6, 5),), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return module, path


def rewritten(path, folder, suffix, change):
    """A copy of the archive in which `change` has been applied to the members ending so."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "changed.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return folder / "changed.pt2"


class Marker:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_dynamic_sizes_come_from_the_example_or_from_dims(saved):
    module, path = saved
    assert qir.load(path).inputs[0].shape == (2, 6, 5)
    x = torch.randn(3, 2, 9, 5)
    result = qir.build(qir.load(path, dims={"input.2": 9}))(x)
    np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)


def test_reading_needs_no_torch(saved):
    code = "import sys, qir; qir.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, saved[1]], check=True)


def test_bfloat16_weights(tmp_path):
    module = nn.Linear(4, 3).bfloat16()
    program = torch.export.export(module, (torch.randn(1, 4).bfloat16(),))
    torch.export.save(program, tmp_path / "half.pt2")
    x = torch.randn(2, 4)
    result = qir.build(qir.load(tmp_path / "half.pt2"))(x)
    np.testing.assert_allclose(result, module.float()(x).detach(), atol=1e-5)


def test_pickles_are_never_opened(saved, tmp_path):
    marker = Marker(tmp_path / "unpickled")
    qir.load(rewritten(saved[1], tmp_path, "model.pt", lambda _: pickle.dumps(marker)))
    flagged = rewritten(
        saved[1], tmp_path, WEIGHTS, lambda x: x.replace(b'pickle": false', b'pickle": true')
    )
    torch.save(marker, tmp_path / "checkpoint.pt")
    (tmp_path / "old.pth").write_bytes(pickle.dumps(marker))
    for path in (flagged, tmp_path / "checkpoint.pt", tmp_path / "old.pth"):
        with pytest.raises(ModelError, match=r"pickle.*torch\.export\.save"):
            qir.load(path)
    assert not marker.path.exists()


@pytest.mark.parametrize(
    ("key", "number", "message"),
    [("sizes", 10**12, "limit"), ("strides", 10**6, "truncated"), ("strides", -1, "truncated")],
)
def test_a_tensor_cannot_reach_outside_its_data(saved, tmp_path, key, number, message):
    def change(data):
        config = json.loads(data)
        config["config"]["0.weight"]["tensor_meta"][key][0]["as_int"] = number
        return json.dumps(config)

    with pytest.raises(ModelError, match=message):
        qir.load(rewritten(saved[1], tmp_path, WEIGHTS, change))


def test_damaged_files_raise_only_qir_errors(saved, tmp_path):
    data, rng = saved[1].read_bytes(), np.random.default_rng(0)
    (tmp_path / "cut.pt2").write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelError, match="truncated"):
        qir.load(tmp_path / "cut.pt2")

    def change(text):
        model, places = json.loads(text), []
        pending = [model["graph_module"]]
        while pending:
            item = pending.pop()
            for key in item if isinstance(item, dict) else range(len(item)):
                places.append((item, key))
                pending += [item[key]] * isinstance(item[key], dict | list)
        item, key = places[rng.integers(len(places))]
        item[key] = [None, -1, 10**12, "x", [], {}, 0.5][rng.integers(7)]
        return json.dumps(model)

    for _ in range(300):
        with contextlib.suppress(QirError):
            qir.load(rewritten(saved[1], tmp_path, "model.json", change))
