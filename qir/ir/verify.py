"""The verifier, which runs on every loaded graph and after every pass."""

import numpy as np

from qir.errors import GraphError
from qir.ir.arrays import Array
from qir.ir.bounds import Bounds
from qir.ir.evaluate import constant_values, kernel_of
from qir.ir.graph import Graph, Stage
from qir.ir.node import Form, Node, Op, require
from qir.ir.sources import State
from qir.ir.types import BIPOLAR


def verify(graph: Graph) -> None:
    """Raise `GraphError` unless `graph` is well typed and no integer in it can overflow."""
    require(graph.data_inputs, "the graph has no input")
    require(graph.data_outputs, "the graph has no output")
    for name, node in graph.outputs.items():
        require(node in graph, f"output {name!r} is not in the graph")
    for node in graph.nodes:
        verify_node(node)
    verify_state(graph)


def verify_state(graph: Graph) -> None:
    states = [(x, x.op.next) for x in graph.inputs if isinstance(x.op, State)]
    is_integer = states and graph.stage is Stage.INTEGER
    for x, name in states:
        require(name in graph.outputs, f"{x}: there is no output {name!r} for its next value")
        y = graph.outputs[name]
        require(y.shape == x.shape, f"{x} is {x.type}, but its next value is {y.type}")
        require(not is_integer or y.type == x.type, f"{y} needs the type, step and zero of {x}")


def verify_node(node: Node) -> None:
    try:
        shape = node.op.infer(*(operand.type for operand in node.inputs)).shape
        require(shape == node.shape, f"its shape is {list(shape)}, not {list(node.shape)}")
        _check_form(node)
        node.op.check(node)
        if not node.is_float:
            _check_range(node)
            if not node.op.is_built_in() and node.op.form in (Form.EXACT, Form.INTEGER):
                _check_claim(node)
    except GraphError as error:
        named = str(error).startswith(f"{node}: ")
        raise GraphError(str(error) if named else f"{node}: {error}") from None


def _check_form(node: Node) -> None:
    form = node.op.form
    if node.is_float:
        require(form not in (Form.QUANTIZER, Form.INTEGER), "it needs an integer type")
        return
    require(form is not Form.REAL, "it has no integer form")
    if form in (Form.EXACT, Form.INTEGER):
        for operand in node.inputs:
            require(not operand.is_float, f"it is integer, but its operand {operand} is float")
    if node.type.dtype == BIPOLAR:
        require(node.op.can_be_bipolar or form in (Form.SOURCE, Form.SELECT), "it is never bipolar")
        require(not node.type.zero.any(), "a bipolar tensor has no zero point")


def _check_range(node: Node) -> None:
    # Bounds are per channel, so they say nothing of a zero point that varies on another axis.
    # Only an exact op could overflow there: all the others saturate or copy.
    if node.type.zero.ndim > 1 and node.op.form is not Form.EXACT:
        return
    stored = node.op.working_bounds(node).exact() + Bounds(node.type.zero, node.type.zero)
    require(
        node.type.dtype.holds(stored.least, stored.greatest),
        f"it can reach {stored.least} to {stored.greatest}, which does not fit {node.type.dtype}",
    )


def _check_claim(node: Node) -> None:
    """The proof rests on the `bounds` of a plugin's op: they must exist, and survive a trial."""
    require(
        type(node.op).bounds is not Op.bounds,
        "an op that computes on integers needs a `bounds` method, to prove that it cannot overflow",
    )
    random = np.random.default_rng(0)

    def extremes(x: Node) -> Array:
        if x.is_constant:
            return np.asarray(constant_values(x))[None]
        # Four samples: every element at its least, at its greatest, and two mixtures of those.
        chance = np.reshape([0, 1, 0.5, 0.5], (4, *(1,) * len(x.shape)))
        return np.where(random.random((4, *x.shape)) < chance, x.bounds.hi, x.bounds.lo)

    kernel_of(node)(*map(extremes, node.inputs))
