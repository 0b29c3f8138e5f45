"""Presets from plugins, the hooks around passes, pluggy's ordering, and what a pass promises."""

import subprocess
import sys

import pytest

import qir
from qir.errors import GraphError, PipelineError, PluginWarning
from qir.testing import graph_of

GRAPH = "x = input(range=[-1, 1]) : f32[2]  y = relu(x)  output y"


def with_preset(path, text):
    path.write_text(text)

    class Plugin:
        @qir.hookimpl
        def qir_presets(self):
            return [path]

    return Plugin()


def test_a_plugin_adds_a_preset_that_takes_options(tmp_path):
    plugin = with_preset(tmp_path / "tidy-fix.toml", 'passes = ["prune", "fixpoint"]')
    result = qir.compile(graph_of(GRAPH), "tidy-fix(q=5)", plugins=[plugin])
    assert result.outputs["y"].type.step == 2.0**-5


@pytest.mark.parametrize(
    ("text", "message"),
    [('passes = ["mine"]', "names itself"), ('passes = []\ntarget = "avx2"', "sets target")],
)
def test_a_faulty_preset_is_refused(text, message, tmp_path):
    with pytest.raises(PipelineError, match=message):
        qir.compile(graph_of(GRAPH), "mine", plugins=[with_preset(tmp_path / "mine.toml", text)])


def test_a_plugins_preset_takes_no_name_from_qir(tmp_path):
    plugin = with_preset(tmp_path / "fixpoint.toml", "passes = []")
    assert qir.compile(graph_of(GRAPH), "fixpoint", plugins=[plugin]).stage == "integer"
    plugin = with_preset(tmp_path / "int8.toml", "passes = []")
    with pytest.warns(PluginWarning, match="using qir's own"):
        qir.compile(graph_of(GRAPH), "prune", plugins=[plugin])


def test_hooks_run_around_each_pass_in_pluggys_order():
    events = []

    class Early:
        @qir.hookimpl(tryfirst=True)
        def qir_before_pass(self, action, graph):
            events.append(f"early {action.name} {graph.stage}")

        @qir.hookimpl(wrapper=True)
        def qir_after_pass(self, action):
            events.append("enter")
            results = yield
            events.append("leave")
            return results

    class Late:
        @qir.hookimpl
        def qir_before_pass(self):
            events.append("late")

        @qir.hookimpl
        def qir_after_pass(self, graph, seconds):
            events.append(f"{graph.stage} {seconds > 0}")

    qir.compile(graph_of(GRAPH), "fixpoint", plugins=[Early(), Late()])
    assert events == ["early fixpoint float", "late", "enter", "integer True", "leave"]


def test_a_wrapper_can_hide_a_pass():
    class Hider:
        @qir.hookimpl(wrapper=True)
        def qir_passes(self):
            answers = yield
            return [[each for each in answer if each.name != "prune"] for answer in answers]

    with pytest.raises(PipelineError, match="unknown pass 'prune'"):
        qir.compile(graph_of(GRAPH), "prune", plugins=[Hider()])


@pytest.mark.parametrize(("tryfirst", "name"), [(False, "model"), (True, "theirs")])
def test_only_tryfirst_takes_a_suffix_from_a_built_in_frontend(tryfirst, name, tmp_path):
    class Reader(qir.Frontend):
        name = "reader"
        suffixes = (".qir",)

        def load(self, source, options):
            return graph_of(f"graph theirs {GRAPH}")

    class Plugin:
        @qir.hookimpl(tryfirst=tryfirst)
        def qir_frontends(self):
            return [Reader]

    qir.save(graph_of(GRAPH), tmp_path / "model.qir")
    assert qir.load(tmp_path / "model.qir", plugins=[Plugin()]).name == name


def test_a_pass_must_leave_the_stage_that_it_promises():
    class Idle(qir.Pass):
        name = "idle"
        leaves = qir.Stage.INTEGER

        def run(self, graph, context):
            pass

    with pytest.raises(GraphError, match=r"pass idle .* promises the integer stage"):
        qir.compile(graph_of(GRAPH), Idle())


def test_a_bare_import_reaches_everything_public_and_loads_nothing_heavy():
    script = """
import sys, qir
assert "numpy" not in sys.modules
assert qir.ops.Conv.name == "conv" and qir.patterns.matches and qir.ir.Ints
for name in dir(qir):
    getattr(qir, name)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
