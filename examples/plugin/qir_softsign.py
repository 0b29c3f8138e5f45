"""An example plugin: the op `softsign`, a pass that finds it, and a backend that draws graphs."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

import qir
from qir.ir import Array, Node, constant_reals
from qir.ops import Abs, Add, Div, Pointwise


@dataclass(frozen=True, eq=False)
class Softsign(Pointwise):
    """`x / (softness + |x|)`."""

    name = "softsign"

    softness: float = 1.0

    def function(self, x: Array) -> Array:
        # This is all that a function of one number needs: its integer form is a table.
        return np.asarray(x / (self.softness + np.abs(x)))

    def decompose(self, graph: qir.Graph, node: Node) -> Node:
        # For the backends that run float graphs with other libraries.
        (x,) = node.inputs
        divisor = graph.add(Add(), graph.add(Abs(), x), graph.constant(self.softness))
        return graph.add(Div(), x, divisor)


@dataclass(frozen=True)
class FuseSoftsign(qir.Pass):
    """Turn `x / (c + |x|)`, three layers and a division, into one softsign."""

    name = "fuse_softsign"
    needs = (qir.Stage.FLOAT,)

    def run(self, graph: qir.Graph, context: qir.Context) -> None:
        qir.rewrite(graph, fuse)


@qir.rule(qir.Layer(Div, "x", qir.Layer(Add, "c", qir.Layer(Abs, "x"))))
def fuse(graph: qir.Graph, match: qir.Match) -> Node | None:
    c = match["c"]
    if not c.is_constant or c.shape or constant_reals(c) <= 0:
        return None
    return graph.add(Softsign(float(constant_reals(c))), match["x"])


@dataclass(frozen=True)
class Dot(qir.Backend):
    """Writes the layers as a Graphviz drawing."""

    name = "dot"
    suffixes = (".dot",)

    flow: Literal["TB", "LR"] = field(default="TB", metadata={"help": "down, or to the right"})

    def export(self, graph: qir.Graph, path: Path, target: qir.Target | None) -> dict[Path, bytes]:
        ids = {node: i for i, node in enumerate(graph.nodes) if not node.is_constant}
        lines = [f"rankdir={self.flow}"]
        for node, i in ids.items():
            label = json.dumps(f"{node.name}\n{node.op.name}: {node.type}", ensure_ascii=False)
            lines += [f"{i} [label={label}]", *(f"{ids[x]} -> {i}" for x in node.variables)]
        return {path: "\n  ".join(["digraph {", *lines]).encode() + b"\n}\n"}


@qir.hookimpl
def qir_ops() -> list[type[qir.Op]]:
    return [Softsign]


@qir.hookimpl
def qir_passes() -> list[type[qir.Pass]]:
    return [FuseSoftsign]


@qir.hookimpl
def qir_backends() -> list[type[qir.Backend]]:
    return [Dot]
