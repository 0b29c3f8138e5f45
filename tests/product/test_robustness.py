"""Damaged and oversized input is a `QirError`, and a failure leaves earlier outputs whole."""

import os
import random
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qir
from qir.data import open_data
from qir.files import write_files
from qir.pipeline.config import read_config
from qir.pipeline.plan import plan
from qir.plugins.registry import Registry
from qir.testing import graph_of
from tests.support.random_graphs import (
    random_float_graph,
    random_integer_graph,
    random_quantized_graph,
)

ROUNDS = int(os.environ.get("QIR_FUZZ_ROUNDS", "150"))
ODD = [
    *"()[]{}=,:@#\"'\\\n\0é-",
    *("0", "-1", "64", "1e999", "nan", "9" * 30, str(2**63), "[]", "[[]]", "()", "none", "true"),
    *("bipolar", "i64", "u1", "f32", "input", "const", "1.5", '""', "[1, 1]", "[[1]]"),
]
PIPELINE = "fold(pattern='C.*Q'),int8(weights=4),mixed(then=[quantize(calibrator=kl)],count=2)"
CONFIG = """
version = 1
passes = ["fold", {name = "fixpoint", q = 9}]
mean = [0.5, 0.5]
calib = "data.npz"
[[layers]]
pattern = "CBQ"
q = 8
"""


def mutants(text, seed, count=ROUNDS):
    """`text` with a token or two dropped, swapped for others or for odd ones, or cut short."""
    rng, tokens = random.Random(seed), re.findall(r"[\w.]+|\s+|.", text)
    solid = [i for i, token in enumerate(tokens) if token.strip()]
    words = [i for i in solid if tokens[i][0].isalnum()]
    for _ in range(count):
        changed = list(tokens)
        for _ in range(rng.choice((1, 1, 2))):
            options = ("", rng.choice(ODD), rng.choice(ODD), tokens[rng.choice(words)])
            changed[rng.choice(rng.choice((solid, words)))] = rng.choice(options)
        yield "".join(changed[: rng.choice(solid)] if rng.random() < 0.05 else changed)


def damaged(contents, seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        changed = bytearray(contents)
        for _ in range(rng.choice((1, 2, 8))):
            # Structure sits at the two ends of these formats, and numbers in between.
            at = rng.randrange(min(len(changed), rng.choice((150, 700, len(changed)))))
            changed[rng.choice((at, -at))] = rng.randrange(256)
        yield changed[: rng.randrange(len(changed))] if rng.random() < 0.2 else changed


def refused(attempts, read):
    """How many of `attempts` raise a `QirError`. Any other exception fails the test."""
    count = 0
    for attempt in attempts:
        try:
            read(attempt)
        except qir.QirError:
            count += 1
        except Exception as error:
            error.add_note(f"on {attempt!r}"[:3000])
            raise
    return count


@pytest.mark.parametrize("make", [random_float_graph, random_quantized_graph, random_integer_graph])
def test_fuzzed_text(make):
    for seed in range(ROUNDS // 15):
        text = qir.to_text(make(seed))
        assert refused(mutants(text, seed, 15), qir.parse)


def test_fuzzed_pipelines(tmp_path):
    registry, path = Registry(), tmp_path / "p.toml"

    def read_file(text):
        path.write_text(text)
        plan(read_config(path), registry, qir.Stage.FLOAT)

    assert refused(mutants(PIPELINE, 0), lambda text: plan(text, registry, qir.Stage.FLOAT))
    assert refused(mutants(CONFIG, 0), read_file)


@pytest.mark.parametrize("name", ["model.onnx", "m.qir", "m.qir.safetensors", "d.npz", "d.npy"])
def test_damaged_files(name, project):
    graph = qir.load("model.onnx")
    qir.save(graph, "m.qir")
    np.savez_compressed("d.npz", x=np.ones((2, 1, 28, 28)), y=[0, 1])
    np.save("d.npy", np.ones((1, 28, 28), np.uint8))

    def read(contents):
        Path(name).write_bytes(contents)
        if name.startswith("d"):
            open_data(name, graph).read(np.arange(1))
        else:
            qir.load(name.removesuffix(".safetensors"))

    assert refused(damaged(Path(name).read_bytes(), 0, ROUNDS // 3), read)


@pytest.mark.parametrize(
    "line",
    [
        "y = input() : f32[1000000, 1000000]",
        "y = const(0) : f32[1000000000000]",
        "y = pad(x, before=[0, 0, 0], after=[1000000, 1000000, 0])",
        "y = max_pool(x, window=[1000000000000, 1], pads=[1000000000000, 0, 0, 0])",
        "y = const(" + "[" * 100_000 + "]" * 100_000 + ")",
        "y = rescale(x, multipliers=" + "(" * 20_000 + ")" * 20_000 + ")",
        "y = const(" + "9" * 100_000 + ") : i64",
    ],
    ids=lambda line: line[:30],
)
def test_text_past_the_limits(line):
    with pytest.raises(qir.QirError) as caught:
        graph_of(f"x = input() : f32[1, 1, 1]\n{line}\noutput y")
    assert len(str(caught.value)) < 400


def test_pipelines_past_the_limits(tmp_path):
    graph = graph_of("x = input() : f32[1]  output x")
    (path := tmp_path / "p.toml").write_text("passes = " + "[" * 100_000 + "]" * 100_000)
    for pipeline in (path, "a(b=" * 5000 + "c" + ")" * 5000, "prune," * 100_000):
        with pytest.raises(qir.QirError, match=r"nest|at most"):
            qir.compile(graph, pipeline)


def test_an_array_that_only_claims_to_be_huge(tmp_path):
    with (path := tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 1)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(qir.QirError, match="too short for its shape"):
        open_data(path, graph_of("x = input() : f32[1]  output x"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_full_disk_leaves_both_files_of_a_model(project):
    qir.save(qir.load("examples/binary_net/model.onnx"), "m.qir")
    before = contents(project)
    result = subprocess.run(
        [sys.executable, "-B", "-m", "qir", "compile", "model.onnx", "-p", "", "-o", "m.qir"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert result.stderr == "qir: error: cannot write m.qir.safetensors: File too large\n"
    assert contents(project) == before


@pytest.mark.parametrize(("during", "left"), [("write_bytes", b"old"), ("replace", b"new")])
def test_ctrl_c_leaves_all_old_files_or_all_new_ones(during, left, tmp_path, monkeypatch):
    paths = [tmp_path / "a", tmp_path / "b"]
    write_files(dict.fromkeys(paths, b"old"))
    method = getattr(Path, during)
    monkeypatch.setattr(Path, during, lambda *a: (method(*a), signal.raise_signal(signal.SIGINT)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        write_files(dict.fromkeys(paths, b"new"))
    signal.signal(signal.SIGINT, handler)
    assert contents(tmp_path) == {"a": left, "b": left}


def test_ctrl_c_ends_a_command_quietly(project, cli, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("qir.compiler.run_pipeline", interrupted)
    assert cli("compile", "model.onnx", "-p", "", "-o", "m.qir") == (130, "", "qir: interrupted\n")
    assert not Path("m.qir").exists()
