"""The proof of no overflow holds for the ops of plugins too."""

from dataclasses import dataclass

import numpy as np
import pytest

import qir
from qir.errors import GraphError
from qir.ir import verify


@dataclass(frozen=True, eq=False)
class Cube(qir.Op):
    name = "cube"
    form = qir.Form.INTEGER

    def compute(self, x):
        return x * x * x >> 8  # the product is far wider than the operand or the result


class Proven(Cube):
    def bounds(self, node):
        x = node.inputs[0].bounds.exact()
        return qir.Bounds(x.lo**3 >> 8, x.hi**3 >> 8)


class Boastful(Cube):
    def bounds(self, node):
        return node.inputs[0].bounds


def using(op, dtype):
    graph = qir.Graph()
    x = graph.input("x", (3,), qir.DType.parse("i8"))
    graph.set_outputs({"y": graph.add(op, x, name="y", dtype=qir.DType.parse(dtype))})
    verify(graph)
    return graph


@pytest.mark.parametrize(
    ("op", "dtype", "message"),
    [
        (Cube(), "i8", "needs a `bounds` method"),
        (Boastful(), "i8", "outside the range"),
        (Proven(), "i8", "does not fit i8"),
    ],
)
def test_an_op_that_could_overflow_is_refused(op, dtype, message):
    with pytest.raises(GraphError, match=message):
        using(op, dtype)


def test_the_reference_does_not_wrap_a_plugins_partial_results():
    y = qir.build(using(Proven(), "i16"))(np.array([-128, 100, 127]))
    assert y.tolist() == [value**3 >> 8 for value in (-128, 100, 127)]
