"""From the quantized stage to the integer one. `quantize` and `fixpoint` both end here."""

from dataclasses import dataclass, field

from qir import Context, Pass
from qir.integer_forms import Precision, Ranges
from qir.ir import Graph, Stage
from qir_passes.lowering import loops  # noqa: F401  (it registers its rule)
from qir_passes.lowering.limits import note_limits
from qir_passes.lowering.walk import lower_graph

# A quarter of a step at full scale is lost in the half step that the result is rounded by.
MULTIPLIER_TOLERANCE = 0.25


def lower(
    graph: Graph,
    accumulator: int | None = None,
    *,
    precise: bool = False,
    shuffles: bool = True,
    context: Context | None = None,
) -> Graph:
    """The integer program of a graph whose quantizers qir placed."""
    ranges = Ranges(graph, context.calib if context else None)
    tolerance = None if precise else MULTIPLIER_TOLERANCE
    precision = Precision(ranges, tolerance=tolerance, accumulator=accumulator, shuffles=shuffles)
    lowering = lower_graph(graph, precision)
    if context and not ranges.is_calibrated:  # else all its quantizers rest on samples alike
        note_limits(lowering, context.reporter)
    return lowering.graph


@dataclass(frozen=True)
class Lower(Pass):
    """Turn a graph with quantizers into an integer program.

    Everything from integers to the next quantizer (bias, scales, residual adds, averages, ReLU)
    becomes one rescale, with one rounding. Other functions become tables.
    """

    name = "lower"
    needs = (Stage.QUANTIZED, Stage.INTEGER)
    leaves = Stage.INTEGER

    accumulator: int | None = field(
        default=None,
        metadata={"help": "bits of the accumulator; products lose low bits until every sum fits"},
    )
    precise: bool = field(
        default=False,
        metadata={"help": "31-bit multipliers: slower, but nearer to what other runtimes compute"},
    )

    def run(self, graph: Graph, context: Context) -> Graph:
        return lower(
            graph,
            self.accumulator,
            precise=self.precise,
            shuffles=context.target.shuffles,
            context=context,
        )
