"""How real arithmetic is spelled in integer ops. See docs/lowering.md."""

from qir.integer_forms.affine import Affine
from qir.integer_forms.exact import clamped, in_integers
from qir.integer_forms.intervals import MAX_FLOAT_INTEGER, Interval, interval
from qir.integer_forms.lowering import Lowering, Operand
from qir.integer_forms.masks import INFINITE_SELECTION, find_masks
from qir.integer_forms.octaves import Floating, add_exp, add_fraction, add_log, add_power
from qir.integer_forms.penalties import HIDDEN, inverts, is_truth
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
