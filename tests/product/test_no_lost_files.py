"""No output replaces an input or another output."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import qir
from qir.errors import OutputError

FAST = "model.onnx -p int8-fast --calib samples.npz"


@pytest.fixture
def folder(project):
    onnx.save(onnx.load("model.onnx"), "split.onnx", save_as_external_data=True, location="w.onnx")
    qir.save(qir.load("model.onnx"), "m.qir")
    Path("renamed.qir").write_text(Path("m.qir").read_text())
    np.save("x.npy", np.load("samples.npz")["x"][:2])
    Path("pictures").mkdir()
    Image.new("L", (28, 28)).save("pictures/a.png")
    Path("p.toml").write_text('passes = ["mixed(sweep=2, save=p.toml)"]')
    Path("plugin.py").write_text("import qir\n@qir.hookimpl\ndef qir_passes(): return []")
    Path("soft.onnx").symlink_to("model.onnx")
    Path("dangling.qir").symlink_to("new.qir")
    os.link("model.onnx", "hard.onnx")
    return project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_clashing_outputs_are_refused_and_nothing_changes(cli, folder):
    before = contents(folder)
    for command, victim in [
        ("compile model.onnx -p foldbn -o model.onnx", "the model"),
        ("compile model.onnx -p foldbn -o soft.onnx", "the model"),
        ("compile soft.onnx -p foldbn -o hard.onnx", "the model"),
        ("compile split.onnx -p foldbn -o w.onnx", "the model's weights"),
        ("compile renamed.qir -p foldbn -o m.qir", "the model's weights"),
        ("compile m.qir -p foldbn --report m.qir", "the model"),
        (f"compile {FAST} --report samples.npz", "the data"),
        ("compile model.onnx --calib pictures --report pictures/a.png", "a picture"),
        ("compile model.onnx --calib samples.npz -c p.toml", "the pipeline file"),
        (f"compile {FAST} --plugin plugin.py --report plugin.py", "a plugin"),
        (f"compile {FAST} -o q.c --report q.h", "another output"),
        ("compile m.qir -p foldbn -o q.qir --report q.qir.safetensors", "another output"),
        ("compile m.qir -p foldbn -o new.qir -o dangling.qir", "another output"),
        ("run m.qir x.npy -o x.npy", "the data"),
        ("run m.qir x.npy --trace m.qir.safetensors", "the model's weights"),
        ("run m.qir x.npy -o y.npz --trace y.npz", "another output"),
    ]:
        result = cli(*command.split())
        assert result.code == 2 and f"would replace {victim}" in result.err, command
    with pytest.raises(OutputError, match="would replace the data"):
        qir.compile(qir.load("m.qir"), "foldbn", calib="x.npy", report="x.npy")
    assert contents(folder) == before


def test_a_qir_file_can_be_rewritten_in_place(cli, folder):
    assert cli("compile", "m.qir", "-p", "int8-fast", "--calib", "x.npy", "-o", "m.qir").code == 0
    assert qir.load("m.qir").stage is qir.Stage.INTEGER
