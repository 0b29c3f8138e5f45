import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import qir

pytestmark = pytest.mark.usefixtures("project")

BINARY = "examples/binary_net/model.onnx"
PIXELS = ("--scale", "1/255", "--input-range", "0:255")


def test_a_few_bit_model_goes_through_text_to_c(cli):
    assert cli("compile", BINARY, "-p", "", *PIXELS, "-o", "source.qir").code == 0
    result = cli("compile", "source.qir", "-o", "m.qir", "-o", "m.c", "--eval", "test.npz")
    assert (result.code, result.out) == (0, "")
    assert "integer-only" in result.err and "top-1" in result.err
    assert Path("m.h").exists()

    shown = json.loads(cli("show", "m.qir", "--json").out)
    assert shown["integer_only"] and shown["weight_bytes"] > 0 and shown["arena_bytes"] > 0
    assert shown["letters"] == cli("show", "m.qir", "--letters").out.strip()
    second = [layer for layer in shown["layers"] if layer["op"] == "conv"][1]
    assert (second["weight_bits"], second["activation_bits"]) == (1, 2)
    assert 8 < second["accumulator_bits"] <= (3 * 144).bit_length() + 1
    assert second["name"] in cli("show", "m.qir").out


def test_standard_output_is_a_whole_model(cli):
    Path("piped.qir").write_text(cli("compile", BINARY, "-p", "").out)
    assert qir.to_text(qir.load("piped.qir")) == qir.to_text(qir.load(BINARY))


def test_eval_agrees_with_a_direct_computation(cli):
    cli("compile", "model.onnx", *PIXELS, "-p", "fixpoint(q=5)", "-o", "m.qir")
    cli("run", "m.qir", "test.npz", "-o", "y.npy")
    scores = json.loads(cli("eval", "m.qir", "test.npz", "--against", "model.onnx", "--json").out)
    data, got = np.load("test.npz"), np.load("y.npy")
    feed = {"image": data["x"].transpose(0, 3, 1, 2) / np.float32(255)}
    (wanted,) = onnxruntime.InferenceSession("model.onnx").run(None, feed)
    keys = "samples", "top1", "against_top1", "agreement", "sqnr"
    assert {key: scores[key] for key in keys} == pytest.approx(
        {
            "samples": 200,
            "top1": 100 * np.mean(got.argmax(1) == data["y"]),
            "against_top1": 100 * np.mean(wanted.argmax(1) == data["y"]),
            "agreement": 100 * np.mean(got.argmax(1) == wanted.argmax(1)),
            "sqnr": 10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2)),
        },
        abs=0.01,
    )


def test_a_float_model_gets_int8_and_traces_integers(cli):
    result = cli(
        "compile",
        "model.onnx",
        "--scale",
        "1/255",
        "--calib",
        "samples.npz",
        "-o",
        "m.qir",
        "--eval",
        "test.npz",
        "--json",
    )
    summary = json.loads(result.out)
    assert summary["integer_only"] and summary["eval"]["agreement"] > 95
    assert cli("run", "m.qir", "samples.npz", "--trace", "t.npz", "-o", "y.npz").code == 0
    trace = np.load("t.npz")
    assert {layer["name"] for layer in summary["layers"]} <= set(trace)
    assert all(x.dtype.kind in "iu" and len(x) == 64 for x in trace.values())
    assert np.load("y.npz")["logits"].shape == (64, 10)


def test_outputs_cut_the_model_and_the_one_that_it_is_compared_with(cli):
    cli("compile", "model.onnx", "-p", "", "--outputs", "r1,features", "-o", "m.qir")
    assert list(qir.load("m.qir").outputs) == ["r1", "features"]
    assert "identical" in cli("eval", "m.qir", "samples.npz", "--against", "model.onnx").out


def test_a_file_names_data_beside_it_and_the_command_line_wins(cli):
    Path("settings").mkdir()
    text = 'passes = "prune"\neval = "../test.npz"\nscale = 2\nmean = [1]'
    Path("settings/p.toml").write_text(text)
    result = cli("compile", "model.onnx", "-c", "settings/p.toml", "--mean", "-3", "-o", "m.qir")
    assert "on 200 samples" in result.err
    assert qir.load("m.qir").meta == {"scale": (2,), "mean": (-3,)}


def test_print_after_goes_to_standard_error(cli):
    result = cli("compile", BINARY, "--input-range", "-1:1", "--print-after", "fold")
    assert result.err.count("# after") == 1 and "# after fold\nqir 1" in result.err
    assert qir.parse(result.out).stage is qir.Stage.INTEGER


def test_passes_lists_options_and_providers(cli):
    listing = cli("passes").out
    assert "fixpoint(q=none" in listing and "[qir " in listing and "int8" in listing
    assert "q=none  (a whole number or none)" in cli("passes", "fixpoint").out
    assert "passes = " in cli("passes", "int8").out


def test_bench_measures_each_layer(cli):
    cli("compile", "examples/plugin/model.qir", "-p", "fixpoint", "-o", "m.qir")
    assert json.loads(cli("bench", "m.qir", "--json").out)["layers"]
    assert "hidden" in cli("bench", "m.qir").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile gone.onnx", "gone.onnx: there is no such file"),
        ("compile test.npz", "a model is a"),
        ("compile weights.pth", "pickle"),
        ("compile model.onnx", "--calib"),
        ("compile model.onnx -p prune -o m.txt", "end its name with one of"),
        ("compile model.onnx -p prune -o gone/m.qir", "there is no folder gone"),
        ("compile model.onnx -p prune -o m.c", "integer-only"),
        ("compile model.onnx -p prune --target cortexm4", "did you mean 'cortex-m4'"),
        ("compile model.onnx -p prune --print-after prun", "did you mean 'prune'"),
        ("compile model.onnx -p prune --format onnx", "fits none of the outputs"),
        ("compile model.onnx -p prune --outputs featurs", "features"),
        ("compile model.onnx --callib samples.npz", "did you mean '--calib'"),
        ("compiel model.onnx", "did you mean 'compile'"),
        ("run model.onnx model.onnx", "expected a .npy or .npz file"),
        ("run model.onnx test.npz -b nunpy", "did you mean 'numpy'"),
        ("eval model.onnx test.npz --against examples/plugin/model.qir", "expects [N, 2]"),
        ("bench model.onnx", "only integer programs"),
        ("passes fixpiont", "did you mean 'fixpoint'"),
    ],
)
def test_bad_input_gets_a_short_message_and_changes_no_file(command, message, cli):
    Path("weights.pth").touch()
    Path("old.qir").write_text("earlier")
    before = set(Path().iterdir())
    result = cli(*command.split(), *(["-o", "old.qir"] if command.startswith("compile") else []))
    assert (result.code, result.out) == (2, "")
    assert message in result.err and len(result.err.splitlines()) <= 3
    assert Path("old.qir").read_text() == "earlier" and set(Path().iterdir()) == before


def test_help_imports_nothing_heavy():
    call = [sys.executable, "-X", "importtime", "-m", "qir", "--help"]
    result = subprocess.run(call, capture_output=True, text=True, check=True)
    assert "compile" in result.stdout
    assert not any(name in result.stderr for name in ("numpy", "pluggy", "lark", "rich"))
