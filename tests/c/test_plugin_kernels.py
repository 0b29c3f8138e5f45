"""The three ways in which an op brings its C, and a target of a plugin's."""

from dataclasses import dataclass

import numpy as np
import pytest

import qir
from qir.errors import UnsupportedError
from qir.ir import I32
from qir_backends.c import CTarget, ScalarKernel, arithmetic_type, demand, first_fit
from qir_backends.c.host import Host
from qir_backends.c.program import Program
from qir_backends.c.target import Portable
from tests.c.harness import check_files, check_native
from tests.c.networks import Network


@dataclass(frozen=True, eq=False)
class Cumulative(qir.Op):
    name = "cumulative"
    form = qir.Form.EXACT

    def compute(self, x):
        return x.cumsum(-1)

    def mixed_axes(self, node):
        return (len(node.shape) - 1,)

    def bounds(self, node):
        x, count = node.inputs[0].bounds, node.shape[-1]
        return qir.Bounds.spanning(0, count * x.least, count * x.greatest)


@qir.lowers(Cumulative, to="c")
def loops(node, out, x):
    with out.each(-1) as row:
        total = out.code.variable(arithmetic_type(node.bounds), "0")
        with out.code.loop("i", node.shape[-1]):
            out.code.line(f"{total} += {x.load(*row, 'i')};")
            out.store(total, *row, "i")


class Fused(Cumulative):
    pass


@qir.lowers(Fused, to="c")
class Running(ScalarKernel):
    order = "yx"

    def __init__(self, layer):
        super().__init__(layer)
        demand(layer.head and isinstance(layer.head.op, Cumulative))

    def compute(self, code, tile):
        head = self.layer.head
        total = code.variable(arithmetic_type(head.bounds), "0")
        with code.loop("c", self.extent.c):
            code.line(f"{total} += {self.value(code, head.inputs[0], self.at)};")
            self.finish(code, self.at, total)


@dataclass(frozen=True, eq=False)
class Magnitude(qir.Op):
    name = "magnitude"
    form = qir.Form.EXACT
    traits = qir.Trait.ELEMENTWISE

    def compute(self, x):
        return np.abs(x)

    def bounds(self, node):
        return qir.Bounds.spanning(0, node.inputs[0].bounds.magnitude)


qir.lowers(Magnitude, to="c")(lambda node, out, x: f"{x} < 0 ? -{x} : {x}")


@dataclass(frozen=True)
class Tuned(CTarget):
    name = "tuned"

    def kernel(self, layer):
        return first_fit(layer, Running)


def network(op):
    net = Network(1)
    x = net.rescale(net.conv(net.input((12, 5, 3), zero=7), 13))
    x = net.graph.add(Magnitude(), net.graph.add(op, x, dtype=I32), dtype=I32)
    return net.finish(net.rescale(net.conv(net.rescale(x), 2)))


@pytest.mark.parametrize(("op", "layers"), [(Cumulative(), 4), (Fused(), 3)])
def test_an_op_brings_its_c(tmp_path, op, layers):
    graph = network(op)
    assert len(Program.of(graph, Portable()).bodies) == layers
    check_files({"m": graph}, tmp_path)
    check_native(graph, Host().on_host(), threads=2)


def test_a_target_takes_the_layers_that_it_does_not_decline(tmp_path):
    graph = network(Cumulative())
    kernels = Program.of(graph, Tuned()).plan.kernels
    assert [isinstance(kernel, Running) for kernel in kernels] == [False, True, False, False]
    check_files({"m": graph}, tmp_path, Tuned())


@pytest.mark.parametrize(("names", "layers"), [((), 3), (("magnitude",), 4)])
def test_a_target_may_ask_for_a_node_to_be_stored(tmp_path, names, layers):
    class Storing(Portable):
        def prepare(self, graph):
            return {node for node in graph.nodes if node.op.name in names} or None

    graph = network(Fused())
    assert len(Program.of(graph, Storing()).bodies) == layers
    check_files({"m": graph}, tmp_path, Storing())


@dataclass(frozen=True, eq=False)
class Flipped(qir.ops.Move):
    name = "flipped"

    def result_shape(self, x):
        return x.shape

    def compute(self, x):
        return x[..., ::-1]


def test_a_new_kind_of_move_does_not_inherit_the_c_of_the_others():
    net = Network(0)
    with pytest.raises(UnsupportedError, match="flipped"):
        Program.of(net.finish(net.graph.add(Flipped(), net.input((4,)))), Portable())
