import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

import qir
from qir.errors import PipelineError
from qir.ir import DType
from qir.pipeline.config import format_config, read_config
from qir.pipeline.context import Override
from qir.pipeline.plan import plan, spell_component
from qir.plugins.registry import Registry
from qir.testing import graph_of

GRAPH = "x = input() : f32[2]  première = dense(x, [[1, 2]])  y = relu(première)  output y"
seen = []


@dataclass(frozen=True)
class Probe(qir.Pass):
    name = "probe"

    bits: int = 8
    rate: float | None = None
    mode: Literal["up", "down"] = "up"
    flag: bool = False
    text: str = ""
    sizes: tuple[int, ...] = ()
    file: Path | None = None

    def __post_init__(self):
        if self.bits > 16:
            raise PipelineError("bits is 16 at most")

    def run(self, graph, context):
        seen.append((self, {n.name: o for n, o in context.layer_options(graph).items()}))


@dataclass(frozen=True)
class Search(qir.Pass):
    name = "search"

    then: str = field(default="probe", metadata={"kind": "pipeline"})

    def run(self, graph, context):
        return context.run(graph, self.then)


@dataclass(frozen=True)
class Finish(qir.Pass):
    name = "finish"
    needs = (qir.Stage.FLOAT,)
    leaves = qir.Stage.INTEGER


@dataclass(frozen=True)
class Break(qir.Pass):
    name = "break"

    def run(self, graph, context):
        graph.update(graph["y"], dtype=DType.parse("i8"))


@qir.hookimpl
def qir_passes():
    return [Probe, Search, Finish, Break]


@qir.hookimpl
def qir_presets():
    return PRESETS


PRESETS = []
PLUGINS = [sys.modules[__name__]]


def run(pipeline, **settings):
    seen.clear()
    return qir.compile(graph_of(GRAPH), pipeline, plugins=PLUGINS, **settings)


def run_file(folder, text):
    (path := folder / "pipeline.toml").write_bytes(text.encode())
    return run(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" probe ( ) ,\n", Probe()),
        ("probe(bits=-4, rate=1e-3, flag=True,)", Probe(-4, 0.001, flag=True)),
        ("probe(rate=none,mode=down,text=none)", Probe(mode="down", text="none")),
        ("probe(text='[CF](B|S)*\\Q, x=1')", Probe(text="[CF](B|S)*\\Q, x=1")),
        (
            "probe(text=C.*Q, sizes=[1, 2], file=a/b.c)",
            Probe(text="C.*Q", sizes=(1, 2), file=Path("a/b.c")),
        ),
        ("probe(sizes=3, text=007)", Probe(sizes=(3,), text="007")),
    ],
)
def test_options_are_typed_by_their_fields(text, expected):
    run(text)
    assert seen == [(expected, {})]
    run(spell_component(expected))
    assert seen == [(expected, {})]


@pytest.mark.parametrize("inner", ["[{}]", "({})", "'{}'", "search(then=[{}])"])
def test_pipelines_nest(inner):
    run(f"search(then={inner.format('probe(bits=2),probe')})")
    assert [probe.bits for probe, _ in seen] == [2, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("probe,prboe", "line 1, column 7: unknown pass 'prboe'; did you mean 'probe'?"),
        ("probe,\n probe(bist=3)", "line 2, column 8: unknown option of probe: 'bist'; did you"),
        ("probe,probe(bits=1.5)", "column 18: bits must be a whole number, not '1.5'"),
        ("probe,probe(bits=true)", "bits must be a whole number"),
        ("probe,probe(rate=nan)", "rate must be a number or none"),
        ("probe,probe(mode=dwon)", "unknown mode 'dwon'; did you mean 'down'?"),
        ("probe,probe(bits=17)", "column 7: bits is 16 at most"),
        ("probe,probe(bits=1,bits=2)", "column 20: bits is given twice"),
        ("probe,probe(bits=1", "column 19: the text ends early"),
        ("probe,,probe", "column 7: expected"),
        ("probe,search(then=[probe,prboe])", "column 26: unknown pass 'prboe'"),
        ("probe,finish,finish", "column 14: finish needs a graph at the float stage, but finish"),
    ],
)
def test_mistakes_are_located_before_anything_runs(text, message):
    with pytest.raises(PipelineError, match=re.escape(message)):
        run(text)
    assert not seen


def test_the_verifier_names_the_pass_and_the_source_is_untouched():
    graph = graph_of(GRAPH)
    with pytest.raises(qir.QirError, match=r"pass break \(after probe\) broke the graph: relu 'y'"):
        qir.compile(graph, "probe,break", plugins=PLUGINS)
    assert qir.to_text(graph) == qir.to_text(graph_of(GRAPH))


FILE = """\
version = 1
# "probe(bits=3)" in a comment is not the pass
passes = ["probe(bits=3)", {name = "probe", file = "out.txt", sizes = [1, 2]}]
scale = "1/4"

[[layers]]
pattern = "FA"
bits = 4
rate = 1

[[layers]]
name = "premiè*"
bits = 6
"""


@pytest.mark.parametrize(
    "text", [FILE, "\ufeff" + FILE.replace("\n", " \r\n\r\n"), FILE.replace(" = ", "\t=\t")]
)
def test_a_file_gives_passes_overrides_and_settings(text, tmp_path):
    assert run_file(tmp_path, text).meta == {"scale": (0.25,)}
    layers = {"première": {"bits": 6, "rate": 1.0}, "y": {"bits": 4, "rate": 1.0}}
    assert seen == [(Probe(3), layers), (Probe(sizes=(1, 2), file=tmp_path / "out.txt"), layers)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["probe(', '["prboe(', "line 3, column 12: unknown pass 'prboe'"),
        ("bits = 6", "bist = 6", "line 13, column 1: unknown option of the passes: 'bist'; did"),
        ("bits = 6", "bits = 6.5", "line 13, column 1: bits must be a whole number"),
        ("scale", "scael", "line 4, column 1: unknown key 'scael'; did you mean 'scale'?"),
        ("premiè*", "premiere", "line 12, column 9: unknown layer 'premiere'; did you mean"),
        ('"FA"', '"CBQ"', "no layers match this pattern; probe sees SFA"),
        ('pattern = "FA"', "", "needs either a name or a pattern"),
        ("version = 1", "version = 2", "reads pipeline files of version 1"),
        ("bits = 6", "bits = ", "line 13, column 8"),
        ('scale = "1/4"', 'calib = "gone.npz"', "gone.npz: there is no such file"),
    ],
)
def test_mistakes_in_a_file_are_located(old, new, message, tmp_path):
    with pytest.raises(qir.QirError, match=re.escape(message)):
        run_file(tmp_path, FILE.replace(old, new))


def test_a_written_file_replays(tmp_path):
    overrides = [Override({"bits": 5, "mode": "down"}, name="première")]
    run_file(tmp_path, format_config("search(then=[probe(text='a,\"b')])", overrides, "a\nnote"))
    assert seen == [(Probe(text='a,"b'), {"première": {"bits": 5, "mode": "down"}})]


def test_a_preset_takes_options_and_yields_to_the_users_overrides(tmp_path, monkeypatch):
    (folder := tmp_path / "presets").mkdir()
    preset = 'passes = ["probe(flag=true)", "prune"]\n[[layers]]\nname = "y"\nbits = 2\nrate = 3'
    (folder / "tiny.toml").write_text(preset)
    monkeypatch.setitem(globals(), "PRESETS", [folder / "tiny.toml"])
    run_file(tmp_path, 'passes = "tiny(bits=5), probe"\n[[layers]]\nname = "y"\nbits = 7')
    assert seen == [
        (Probe(5, flag=True), {"y": {"bits": 7, "rate": 3.0}}),
        (Probe(), {"y": {"bits": 7}}),
    ]


def test_every_preset_is_described_and_ends_in_integers():
    presets = Registry().classes("preset")
    assert {"int8", "int8-fast", "int8-portable", "w4a8", "w4a4", "pow2"} <= presets.keys()
    for name, path in presets.items():
        assert read_config(path).description
        steps = plan(name, Registry(), qir.Stage.FLOAT)
        assert qir.Stage.INTEGER in [step.action.leaves for step in steps]
