"""How real arithmetic is spelled in integer ops. Passes and frontends both build on these."""

from qir.integer_forms.affine import Affine
from qir.integer_forms.scaling import Grid, add_rescale
from qir.integer_forms.softmax import add_softmax
from qir.integer_forms.tables import add_table

__all__ = ["Affine", "Grid", "add_rescale", "add_softmax", "add_table"]
