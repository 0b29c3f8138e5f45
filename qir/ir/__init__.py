"""The graph IR: one SSA graph for every stage, from float to integer."""

from qir.ir.arrays import Array, Bools, Floats, Ints, Shape
from qir.ir.bounds import Bounds
from qir.ir.graph import Graph, Stage
from qir.ir.node import Form, Kernel, Node, Op
from qir.ir.types import BIPOLAR, F32, I32, I64, DType, TensorType

__all__ = [
    "BIPOLAR",
    "F32",
    "I32",
    "I64",
    "Array",
    "Bools",
    "Bounds",
    "DType",
    "Floats",
    "Form",
    "Graph",
    "Ints",
    "Kernel",
    "Node",
    "Op",
    "Shape",
    "Stage",
    "TensorType",
]
