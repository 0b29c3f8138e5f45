"""How real arithmetic is spelled in integer ops. See docs/lowering.md."""

from qir.integer_forms.affine import Affine
from qir.integer_forms.lowering import Lowering, Operand
from qir.integer_forms.octaves import Floating, add_exp, add_fraction, add_log, add_power
from qir.integer_forms.precision import (
    HEADROOM,
    I16,
    LEAST_HEADROOM,
    WIDE_BITS,
    Precision,
    fixed_point,
    fraction_bits,
)
from qir.integer_forms.ranges import UNDECLARED_MAGNITUDE, Ranges
from qir.integer_forms.scaling import Grid, add_rescale
from qir.integer_forms.softmax import add_softmax
from qir.integer_forms.spans import Span, spanning_octaves
from qir.integer_forms.tables import DIRECT_ENTRIES, add_table

__all__ = [
    "DIRECT_ENTRIES",
    "HEADROOM",
    "I16",
    "LEAST_HEADROOM",
    "UNDECLARED_MAGNITUDE",
    "WIDE_BITS",
    "Affine",
    "Floating",
    "Grid",
    "Lowering",
    "Operand",
    "Precision",
    "Ranges",
    "Span",
    "add_exp",
    "add_fraction",
    "add_log",
    "add_power",
    "add_rescale",
    "add_softmax",
    "add_table",
    "fixed_point",
    "fraction_bits",
    "spanning_octaves",
]
