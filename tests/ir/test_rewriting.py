import pytest

import qir
from qir import Layer, Role, Trait, ops
from qir.errors import GraphError
from qir.patterns import letters
from qir.testing import assert_same_results, graph_of

SOFTSIGN = Layer(ops.Div, "x", Layer(ops.Add, "c", Layer(ops.Abs, "x")))


def found(pattern, text):
    """The names in each match of `pattern`."""
    seen = []
    note = qir.rule(pattern)(lambda graph, match: seen.append(match))
    assert qir.rewrite(graph_of(f"x = input() : f32[3]  z = input() : f32[3]  {text}"), note) == 0
    return [{name: node.name for name, node in match.named.items()} for match in seen]


@pytest.mark.parametrize("operands", ["a, z", "z, a"])
def test_a_fork_is_found_whichever_way_a_sum_is_written(operands):
    text = f"a = abs(x)  d = add({operands})  y = div(x, d)  output y"
    assert found(SOFTSIGN, text) == [{"x": "x", "c": "z"}]


@pytest.mark.parametrize(
    "text",
    [
        "a = abs(z)  d = add(a, 1)  y = div(x, d)",  # two values where the pattern has one
        "a = abs(x)  d = add(a, 1)  y = div(d, x)",  # a division does not commute
        "a = abs(x)  d = add(a, 1)  y = div(x, d)  output a",
        "a = abs(x)  d = add(a, 1)  y = div(x, d)  w = relu(d)  output w",
    ],
)
def test_near_misses_and_layers_that_others_read_do_not_match(text):
    assert found(SOFTSIGN, f"{text}  output y") == []


def test_a_shared_layer_may_have_other_readers():
    pattern = Layer(ops.Relu, Layer(Trait.AFFINE, name="scale", shared=True))
    assert found(pattern, "s = mul(x, 2)  y = relu(s)  output y  output s") == [{"scale": "s"}]


@qir.rule("SS")
def merge_scales(graph, match):
    if all(isinstance(node.op, ops.Mul) for node in match.layers):
        first, second = (node.op.affine(node)[0] for node in match.layers)
        return graph.add(ops.Mul(), *match.layers[0].variables, graph.constant(first * second))
    return None


def test_rules_repeat_and_a_new_node_takes_the_name_and_origin_of_the_old():
    layers = "  ".join(f"v{i + 1} = mul(v{i}, 2)" for i in range(9))
    text = f"x = input() : f32[2]  v0 = add(x, 1)  {layers} : f32 {{origin=last}}  output v9"
    graph = graph_of(text)
    assert qir.rewrite(graph, merge_scales) == 8  # the declined `add, mul` hides no `mul, mul`
    assert letters(graph) == "SS"
    assert (graph["v9"].name, graph["v9"].origin) == ("v9", "last")
    assert_same_results(graph_of(text), graph)
    assert qir.rewrite(graph_of(text), merge_scales, repeat=False) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda graph, match: match.root,
        lambda graph, match: graph.add(ops.Relu(), graph.add(ops.Relu(), *match.root.inputs)),
    ],
)
def test_a_rule_that_never_stops_is_an_error(function):
    graph = graph_of("x = input() : f32[2]  y = relu(x)  output y")
    with pytest.raises(GraphError, match="still applies after"):
        qir.rewrite(graph, qir.rule(Layer(ops.Relu))(function))


def test_origin_and_role_survive_the_text_form_and_copies():
    graph = graph_of("x = input() : f32[2]  y = relu(x)  output y")
    with graph.parts_of(graph["y"]):
        part = graph.add(ops.Abs(), graph["y"], name="p")
    graph.mark(graph["y"], origin='a "b":0')
    graph.set_outputs({"p": part})
    again = qir.parse(qir.to_text(graph.copy()))
    assert [(node.origin, node.role) for node in again.nodes] == [
        ("x", Role.LAYER),
        ('a "b":0', Role.LAYER),
        ("y", Role.PART),
    ]
