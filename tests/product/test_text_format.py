import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import qir
from qir.ir import DType, Graph
from qir.ops import Add, Clip, Dense, Relu
from qir.text import format_outline
from tests.support.random_graphs import (
    random_float_graph,
    random_integer_graph,
    random_quantized_graph,
)

SMALL = """\
# A comment may come first.
qir 1
graph "café"

x = input(range=[-1, 1]) : f32[2]
w = const([[1, -2],   # and may stand within [an array]
           [3, +0],]) : i4 {step=0.5}
hidden = dense(x, w, [.5, 1.])
größe = mul(hidden, -2)
output = relu(größe)
output output
"""


def same_attribute(a, b):
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same_attribute, a, b))
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return a == b


def assert_same_graph(a, b):
    assert (a.name, a.meta) == (b.name, b.meta)
    assert {k: v.name for k, v in a.outputs.items()} == {k: v.name for k, v in b.outputs.items()}
    for p, q in zip(a.nodes, b.nodes, strict=True):
        assert (p.name, type(p.op), p.type) == (q.name, type(q.op), q.type)
        assert [x.name for x in p.inputs] == [x.name for x in q.inputs]
        for key, value in p.op.attributes().items():
            assert same_attribute(value, getattr(q.op, key)), (p, key)


def with_weights(seed=0):
    graph = Graph()
    weights = graph.constant(np.random.default_rng(seed).normal(size=(8, 8)), "w")
    graph.set_outputs({"y": graph.add(Dense(), graph.input("x", (8,)), weights)})
    return graph


@pytest.mark.parametrize("make", [random_float_graph, random_quantized_graph, random_integer_graph])
def test_printing_and_parsing_lose_nothing(make, tmp_path):
    path = tmp_path / "model.qir"
    for seed in range(25):
        graph = make(seed)
        assert_same_graph(graph, qir.parse(qir.to_text(graph)))
        first = [file.read_bytes() for file in qir.save(graph, path)]
        loaded = qir.load(path)
        assert_same_graph(graph, loaded)
        assert [file.read_bytes() for file in qir.save(loaded, path)] == first


def test_every_kind_of_float_survives():
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    twice_rounded = np.uint32([0x15AE43FD]).view(np.float32)  # 7.038531e-26 by way of float64
    special = np.float32([np.inf, -np.inf, -0.0, 1e-45, 3.4028235e38])
    values = np.concatenate([bits[~np.isnan(bits)], twice_rounded, special])
    graph = Graph()
    total = graph.add(Add(), graph.input("x", (1,)), graph.constant(values))
    graph.set_outputs({"y": graph.add(Clip(-0.0, 0.1 + 0.2), total)})
    assert_same_graph(graph, qir.parse(qir.to_text(graph)))


def test_odd_names_and_facts_survive(tmp_path):
    names = ["output", "inf", "1", "a b", 'q"\\', "#", "é\n\u2028", "__metadata__", "x:0", "-"]
    graph = Graph('a "name"')
    graph.meta = {"n": 3, "a b": (0.5, 2.0), "mixed": ("1", 1, (2, "none")), "empty": ()}
    node = graph.input("qir", (20,))
    for name in names:
        constant = graph.constant(np.arange(20), name, DType.parse("i8"))
        node = graph.add(Add(), node, constant, name=f"{name}+")
    graph.set_outputs({"graph": node, "x y": node})
    assert_same_graph(graph, qir.load(qir.save(graph, tmp_path / "é m.qir")[0]))


def test_a_model_written_by_hand_runs():
    assert qir.build(qir.parse(SMALL))([-1, 1]).tolist() == [2, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.rstrip(),
    ],
)
def test_files_as_editors_save_them(change, tmp_path):
    (path := tmp_path / "MODEL.QIR").write_bytes(change(SMALL).encode())
    assert_same_graph(qir.parse(SMALL), qir.load(path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("relu(", "rleu(", "line 10, column 10: unknown op 'rleu'; did you mean 'relu'?"),
        ("(hidden,", "(hiden,", "line 9, column 13: unknown value 'hiden'; did you mean 'hidden'?"),
        ("range=", "rnage=", "line 5, column 11: unknown attribute of input: 'rnage'; did you"),
        ("step=", "stpe=", "line 7, column 29: unknown property 'stpe'; did you mean 'step'?"),
        ("output output", "outptu output", "line 11, column 1: unknown directive 'outptu'"),
        ("[3, +0]", "[3, 9]", "line 6, column 1: constant 'w' has elements that do not fit i4"),
        ("[3, +0]", "[3, 0.5]", "line 6, column 11: a constant of i4 must be an array of whole"),
        ("[3, +0]", "[3]", "line 6, column 11: the rows of this array differ"),
        ("[3, +0]", "[3 0]", "line 7, column 15: expected a comma"),
        ("f32[2]", "f32[3]", "line 8, column 1: dense 'hidden': its weights take 2 channels"),
        ("f32[2]", "f33[2]", "line 5, column 28: unknown type 'f33'"),
        ("-2)", "-2) : f32[3]", "line 9, column 27: mul 'größe' gives f32[2], not the type"),
        ("-2)", "-2", "line 10, column 1: expected ')' or ','"),
        ("größe = ", "hidden = ", "line 9, column 1: 'hidden' is already defined"),
        ("qir 1", "qir 2", "line 2, column 5: this is version '2'"),
        ("qir 1", "", "starts with the line `qir 1`"),
        ("output output", "", "no line such as `output NAME`"),
        ("relu(größe)", "reshape(größe)", "reshape needs shape="),
        ("[.5, 1.]", "[nan, 1]", "it holds NaN"),
    ],
)
def test_mistakes_are_located(old, new, message):
    with pytest.raises(qir.QirError, match=re.escape(message)):
        qir.parse(SMALL.replace(old, new))


def test_a_stale_missing_or_damaged_file_of_arrays_is_noticed(tmp_path):
    path, arrays = qir.save(with_weights(0), tmp_path / "a.qir")
    other = qir.save(with_weights(1), tmp_path / "b.qir")[1].read_bytes()
    for contents, message in ((other, "is not the file that was written"), (other[:-9], "cannot")):
        arrays.write_bytes(contents)
        with pytest.raises(qir.QirError, match=message):
            qir.load(path)
    arrays.unlink()
    with pytest.raises(qir.QirError, match=r"a\.qir\.safetensors is missing"):
        qir.load(path)


def test_arrays_of_ones_own_need_no_checksum(tmp_path):
    save_file({"w": np.eye(2)}, tmp_path / "mine.safetensors")
    text = 'qir 1 arrays "mine.safetensors" x = input() : f32[2] y = dense(x, @w) output y'
    (tmp_path / "m.qir").write_text(text)
    assert qir.build(qir.load(tmp_path / "m.qir"))([1, 2]).tolist() == [1, 2]


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_arrays_cannot_come_from_outside_the_folder(how, tmp_path):
    path, arrays = qir.save(with_weights(), tmp_path / "m.qir")
    (inner := tmp_path / "inner").mkdir()
    (inner / "link").symlink_to(arrays)
    name = {"parent": f"../{arrays.name}", "absolute": str(arrays), "link": "link"}[how]
    (inner / "m.qir").write_text(path.read_text().replace(arrays.name, name))
    with pytest.raises(qir.QirError, match="outside the model's folder"):
        qir.load(inner / "m.qir")


def test_an_outline_says_that_it_is_not_a_model():
    with pytest.raises(qir.QirError, match="printed without its arrays"):
        qir.parse(format_outline(with_weights()))


def test_a_deep_graph_needs_no_recursion():
    graph = Graph()
    node = graph.input("x", (1,))
    for _ in range(3000):
        node = graph.add(Relu(), node)
    graph.set_outputs({"y": node})
    assert len(qir.parse(qir.to_text(graph)).nodes) == 3001
