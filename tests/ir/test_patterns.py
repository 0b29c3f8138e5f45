import pytest

from qir import ops
from qir.errors import PipelineError
from qir.ir import DType, Graph
from qir.patterns import letters, matches


def spelled(word):
    """A graph with these letters; a dot is a reshape."""
    graph = Graph()
    node, one = graph.input("x", (1, 1, 1)), graph.constant([1])
    for i, letter in enumerate(word):
        op, *operands = {
            "C": (ops.Conv(), graph.constant([[[[1]]]])),
            "B": (ops.BatchNorm(), one, one, one, one),
            "Q": (ops.Quantize(),),
            ".": (ops.Reshape((1, 1, 1)),),
        }[letter]
        dtype = DType.parse("u2") if letter == "Q" else None
        node = graph.add(op, node, *operands, name=f"{letter}{i}", dtype=dtype)
    graph.set_outputs({"y": node})
    return graph


def names(graph, pattern):
    return [[node.name for node in match] for match in matches(graph, pattern)]


def test_matches_never_nest():
    assert names(spelled("CCBQBQ"), "[CF][^CFQ]*Q") == [["C1", "B2", "Q3"]]


def test_a_change_of_layout_has_no_letter():
    graph = spelled(".C.Q.")
    assert letters(graph) == "CQ"
    assert names(graph, "CQ") == [["C1", ".2", "Q3"]]


def test_a_chain_ends_at_a_second_reader_or_an_output():
    graph = spelled("CBQCBQ")
    graph.add(ops.Relu(), graph["C0"])
    graph.set_outputs({**graph.outputs, "inner": graph["B4"]})
    assert letters(graph) == "C BQCB Q A"
    assert names(graph, "CBQ") == []


def test_a_malformed_pattern_is_named():
    with pytest.raises(PipelineError, match="malformed"):
        matches(spelled("CQ"), "C(")


def test_a_pathological_pattern_is_refused():
    with pytest.raises(PipelineError, match="takes over"):
        matches(spelled("B" * 80), r"(B|BB|B?B?)+\1[CQ]")
