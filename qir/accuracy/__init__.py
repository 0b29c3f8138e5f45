"""How far a program is from its source, why, and what repairs it. See docs/repair.md."""

from qir.accuracy.attribution import Cause, attribute
from qir.accuracy.check import Accuracy, Check
from qir.accuracy.comparison import Kind
from qir.accuracy.layer_errors import LayerErrors, layer_errors
from qir.accuracy.measurer import Measurement, Measurer, are_comparable
from qir.accuracy.quantities import Quantities, sqnr
from qir.accuracy.repair import Attempt, Goal, default_goal, leeway_of, repair, repairable
from qir.accuracy.running import as_returned
from qir.accuracy.scores import Scores
from qir.accuracy.tasks import classes_of, task_of, title_of
from qir.summary import operations
