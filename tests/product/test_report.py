import fnmatch
import json
import re
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import qir
from qir.display import short_names
from qir.testing import graph_of

pytestmark = pytest.mark.usefixtures("project")

CALIBRATED = ("model.onnx", "--scale", "1/255", "--calib", "samples.npz", "--eval", "test.npz")
NARROW = 'passes = "quantize"\n[[layers]]\nname = "conv2"\nweights = 3\n'


def test_errors_are_those_of_a_direct_computation():
    source = graph_of("x = input() : f32[50]  a = mul(x, 2)  b = mul(a, 3)  output b")
    program = graph_of(
        "x = input() : f32[50]  a = mul(x, 2)  a.q = quantize(a) : i4 {step=0.125, origin=a}"
        "b = mul(a.q, 3)  b.q = quantize(b) : i8 {step=0.1, origin=b}  output b = b.q"
    )
    x = np.random.default_rng(0).uniform(-1, 1, (20, 50)).astype(np.float32)
    layers = qir.layer_errors(program, x, source).layers
    a = np.clip(np.rint(16 * x), -8, 7) / 8
    b = np.rint(3 * a / np.float32(0.1)) * 0.1

    def decibels(wanted, got):
        return pytest.approx(10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2)), 1e-3)

    assert layers["a.q"].own_sqnr == decibels(2 * x, a)
    assert layers["b.q"].own_sqnr == decibels(3 * a, b)
    assert layers["b.q"].cumulative_sqnr == decibels(6 * x, b)
    assert layers["a.q"].clipped == pytest.approx(100 * np.mean(np.rint(16 * x) != 8 * a))
    assert layers["a.q"].histogram == np.bincount((8 * a + 8).astype(int).ravel()).tolist()
    first, second = np.sum((3 * (a - 2 * x)) ** 2), np.sum((b - 3 * a) ** 2)
    assert layers["a.q"].error_share == pytest.approx(100 * first / (first + second), 1e-3)


def test_a_tensor_is_compared_with_the_channels_that_pruning_kept():
    text = "x = input() : f32[2]  a = dense(x, {})  b = tanh(a)  y = dense(b, {})  output y"
    source = graph_of(text.format([[1, 2], [3, 1], [2, -2], [0, 1]], [[1, 0, 2, 0]]))
    program = graph_of(text.format([[1, 2], [2, -2]], [[1, 2]]))
    data = np.random.default_rng(0).normal(size=(9, 2))
    layers = qir.layer_errors(program, data, source).layers
    assert min(layers[name].cumulative_sqnr for name in "aby") > 100


def test_equalized_channels_are_no_error():
    source = qir.load("model.onnx", scale=1 / 255)
    program = qir.compile(source, "equalize", calib="samples.npz")
    assert not np.allclose(
        *(qir.build(g.cut(["relu1"]))(np.ones((28, 28))) for g in (source, program))
    )
    layers = qir.layer_errors(program, "samples.npz", source).layers
    assert min(layers[name].cumulative_sqnr for name in ("relu1", "relu2", "classifier")) > 90


def test_the_advice_finds_a_narrow_layer_and_its_lines_repair_it(cli):
    Path("p.toml").write_text(NARROW)
    first = cli(
        "compile", *CALIBRATED, "-c", "p.toml", "--report", "r.html", "--json", "-o", "m.qir"
    )
    lines = unescape(re.search(r"<pre>(.*?)</pre>", Path("r.html").read_text(), re.S)[1])
    assert lines == '[[layers]]\nname = "conv2"\nweights = 8'
    assert "from the 3-bit weights of &#x27;conv2&#x27;" in Path("r.html").read_text()
    shown = cli("show", "m.qir", "--against", "model.onnx", "--eval", "test.npz").out
    assert "cost 720 B more of weights" in shown and " 0% of the error" not in shown
    assert "own dB" in shown and lines.split("\n\n")[0] in shown

    Path("p.toml").write_text(NARROW + lines)
    second = cli("compile", *CALIBRATED, "-c", "p.toml", "--json")
    assert json.loads(second.out)["eval"]["sqnr"] > json.loads(first.out)["eval"]["sqnr"] + 10


@pytest.mark.parametrize("data", [(), ("--eval", "x.npy")])
def test_the_page_is_offline_and_names_stay_text(data, cli):
    name = json.dumps("\"'><script>alert(1)</script><img src=x>")
    Path("m.qir").write_text(
        f"qir 1  graph {name}  x = input(range=[-1, 1]) : f32[2]"
        f"{name} = dense(x, [[1, 0.3], [0.7, 2]])  y = add({name}, x)  output y"
    )
    np.save("x.npy", np.random.default_rng(0).uniform(-1, 1, (9, 2)))
    assert cli("compile", "m.qir", "-p", "fixpoint(q=4)", *data, "--report", "r.html").code == 0
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page := Path("r.html").read_text())
    assert not {"script", "img", "link"} & {tag for tag, _ in tags}
    assert all(attributes.get("href", "#")[0] == "#" for _, attributes in tags)
    assert "&lt;script&gt;" in page and "fixpoint(q=4)" in page
    assert ("own dB" in page) == (">SQNR, dB</text>" in page) == bool(data)
    assert ">RAM in use, B</text>" in page


def test_long_names_stay_apart_and_still_pick_their_layers():
    start, end = "model/functional/" * 4, "/BiasAdd;model/ReadVariableOp" * 3
    names = [f"{start}block_{i}/conv_{j}{end}" for i in (1, 2, 11) for j in "ab"] + [start, "x"]
    short = short_names(names, 44)
    assert all(
        len(short[name]) <= 45 and fnmatch.filter(names, short[name]) == [name] for name in names
    )
