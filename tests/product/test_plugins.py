import os
import subprocess
import sys

import numpy as np
import pytest

import qir
from qir.errors import PluginError, PluginWarning
from qir.plugins import discovery
from qir.testing import assert_same_results, check_pass, graph_of
from tests.product.conftest import ROOT

EXAMPLE = ROOT / "examples" / "plugin"
GRAPH = "x = input() : f32[2]  y = relu(x)  output y"
PASS = """
import qir

class Mine(qir.Pass):
    name = {name!r}

    def run(self, graph, context):
        {body}

@qir.hookimpl
def qir_passes():
    return [Mine]
"""


def plugin_text(name, body="graph.name = __name__"):
    return PASS.format(name=name, body=body)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would. All of them use one name for their entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        (about := tmp_path / f"{name}-2.0.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: 2.0\n")
        (about / "entry_points.txt").write_text(f"[qir]\nplugin = {name}\n")
        names.append(name)

    discovery.installed.cache_clear()
    yield install
    discovery.installed.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


def test_the_example_works_once_installed(tmp_path):
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "install", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, *offline, "--target", site, EXAMPLE], check=True)

    def command(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        call = [sys.executable, "-m", "qir", *arguments]
        return subprocess.check_output(call, cwd=tmp_path, env=environment, text=True)

    assert "fuse_softsign  [qir-softsign 1.0.0]" in command("passes")
    model = EXAMPLE / "model.qir"
    command("compile", model, "-p", "fuse_softsign", "-o", "fused.qir", "-o", "fused.dot")
    assert "softsign: f32[3]" in (tmp_path / "fused.dot").read_text()
    command("compile", "fused.qir", "-p", "fixpoint", "-o", "integer.qir", "-o", "integer.c")
    assert_same_results(qir.load(model), qir.load(tmp_path / "integer.qir"), tolerance=0.01)


def test_the_examples_pass_as_text_in_and_text_out():
    fused = check_pass(
        "fuse_softsign",
        "x = input() : f32[3]  a = abs(x)  d = add(2, a)  y = div(x, d)  output y",
        "x = input() : f32[3]  y = softsign(x, softness=2)  output y",
        plugins=[EXAMPLE / "qir_softsign.py"],
    )
    np.testing.assert_allclose(qir.build(fused, "onnxruntime")([2, 0, -6]), [0.5, 0, -0.75])


def test_the_checks_notice_another_graph_and_other_results(tmp_path):
    path = tmp_path / "wrong.py"
    path.write_text(plugin_text("wrong", "graph.replace(graph['y'], graph['x'])"))
    with pytest.raises(AssertionError, match=r"-y = relu\(x\)"):
        check_pass("wrong", GRAPH, GRAPH, tolerance=None, plugins=[path])
    with pytest.raises(AssertionError, match="output 'y'"):
        check_pass("wrong", GRAPH, plugins=[path])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import not_there", "No module named 'not_there'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("x = 1", "no function marked"),
        (plugin_text("bad").replace("qir_passes", "qir_pases"), "did you mean 'qir_passes'"),
        (plugin_text("bad").replace("qir_passes()", "qir_passes(extra)"), "extra"),
        (plugin_text("bad").replace("[Mine]", "1 / 0"), "ZeroDivisionError"),
        (plugin_text("bad").replace("[Mine]", "[Mine()]"), "must return subclasses of Pass"),
    ],
)
def test_a_broken_plugin_is_named_and_the_others_work(text, reason, install):
    install("broken", text)
    install("sound", plugin_text("mine"))
    with pytest.warns(PluginWarning, match=f"(?s)plugin broken 2.0 is broken.*{reason}"):
        assert qir.compile(graph_of(GRAPH), "prune,mine").name == "sound"


@pytest.mark.filterwarnings("ignore::qir.errors.PluginWarning")
def test_a_clash_names_both_plugins_and_one_can_be_blocked(install, cli):
    install("first", plugin_text("mine"))
    install("second", plugin_text("mine"))
    install("third", plugin_text("prune"))
    model = EXAMPLE / "model.qir"
    result = cli("compile", model, "-p", "mine")
    assert result.code == 2 and "both first 2.0 and second 2.0" in result.err
    assert "graph second" in cli("compile", model, "-p", "mine", "--block-plugin", "first").out
    result = cli("compile", model, "-p", "prune")
    assert "graph softsign_demo" in result.out and "third 2.0; using qir's own" in result.err


def test_a_file_that_was_asked_for_must_load(tmp_path):
    (path := tmp_path / "mine.py").write_text("def broken(:")
    with pytest.raises(PluginError, match=r"mine\.py cannot be loaded: SyntaxError"):
        qir.compile(graph_of(GRAPH), "", plugins=[path])


def test_a_pass_that_crashes_is_named(tmp_path):
    (path := tmp_path / "mine.py").write_text(plugin_text("crash", "[][0]"))
    with pytest.raises(PluginError, match=r"pass crash of plugin .*mine\.py failed: IndexError"):
        qir.compile(graph_of(GRAPH), "crash", plugins=[path])
