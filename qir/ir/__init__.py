"""The graph IR: one SSA graph for every stage, from float to integer. See docs/ir.md."""

from qir.ir.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    Shape,
    aligned,
    broadcasts_to,
    collapsed,
    frozen,
    unbounded,
    with_axis,
)
from qir.ir.bounds import Bounds
from qir.ir.decompose import decompose
from qir.ir.evaluate import (
    Evaluator,
    Precision,
    constant_reals,
    constant_values,
    input_values,
    kernel_of,
)
from qir.ir.graph import Graph, Stage, ancestry
from qir.ir.node import Form, Kernel, Node, Op, default, lowers, require, working_type
from qir.ir.rounding import Rounding, ShiftRounding, round_real, rounding_term, shift_right
from qir.ir.traits import Role, Trait
from qir.ir.types import BIPOLAR, F32, I32, I64, MAX_ELEMENTS, MAX_RANK, DType, TensorType
from qir.ir.verify import verify
