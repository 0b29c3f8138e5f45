"""An example op that is not elementwise, from ONNX or PyTorch through `int8` to C and ONNX.

qir compile model.onnx --plugin cumulative_sum.py --calib data.npz -o model.c -o integer.onnx
"""

from dataclasses import dataclass

import numpy as np

import qir
from qir.errors import UnsupportedError


@dataclass(frozen=True, eq=False)
class Cumulative(qir.Op):
    """Running sums along `axis`."""

    name = "cumulative"
    form = qir.Form.EXACT  # the same sums serve for floats and for integers

    axis: int

    def compute(self, x):
        return x.cumsum(self.axis + 1)  # arrays have a batch axis, and shapes do not

    def bounds(self, node):
        x, count = node.inputs[0].bounds, node.shape[self.axis]
        return qir.Bounds.spanning(0, count * x.least, count * x.greatest)


@qir.lowers(Cumulative, to="integer")
def in_integers(node, out, x):
    stored = out.stored(x)  # with one step, so that its elements can be added
    return out.graph.add_exact(node.op, stored, step=stored.type.step)


@qir.lowers(Cumulative, to="c")
def in_c(node, out, x):
    axis = node.op.axis
    with out.each() as at:
        before = out.load(*at[:axis], f"{at[axis]} - 1", *at[axis + 1 :])
        out.store(f"({at[axis]} ? {before} : 0) + {x.load(*at)}", *at)


@qir.lowers(Cumulative, to="onnx")
def in_onnx(node, out, x):
    return out.emit("CumSum", x, np.int64(node.op.axis + 1))


@qir.lowers(Cumulative, to="torch")
def in_torch(node, out, x):
    return x.cumsum(node.op.axis + 1)


@dataclass(frozen=True)
class FromTorch(qir.SourceOp):
    name = "aten::cumsum"

    def translate(self, graph, x, dim, **options):
        axis = int(dim) % (len(x.shape) + 1) - 1  # the source counts the batch axis
        if axis < 0 or any(options.values()):
            raise UnsupportedError("only plain running sums within a sample are covered")
        return graph.add(Cumulative(axis), x)


@dataclass(frozen=True)
class FromOnnx(FromTorch):
    name = "ai.onnx::CumSum"


@qir.hookimpl
def qir_ops():
    return [Cumulative]


@qir.hookimpl
def qir_source_ops():
    return [FromTorch, FromOnnx]
