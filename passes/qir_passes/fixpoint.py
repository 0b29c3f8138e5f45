"""The `fixpoint` pass."""

from dataclasses import dataclass, field, replace

from qir import Context, Pass
from qir.accuracy import Measurer
from qir.errors import PipelineError
from qir.integer_forms import Lowering, Precision, Ranges
from qir.ir import Graph, Stage
from qir.ops import IntThreshold
from qir_passes.folding.compact import compact
from qir_passes.integer_inputs import declare_integer_inputs
from qir_passes.lowering.limits import note_inputs, note_limits
from qir_passes.lowering.walk import lower_graph
from qir_passes.pruning import prune

_MAX_Q = 30
_MANY_THRESHOLDS = 15  # more than these take longer to compare with than to compute
_CHECKED_SAMPLES = 8
_ENOUGH_DECIBELS = 40


@dataclass(frozen=True)
class Fixpoint(Pass):
    """Turn whatever is still float into `round(v * 2**Q)`, and prune the integer program.

    Each filter and each value gets the largest Q that its range allows. Ranges come from
    calibration data, or from the input's declared range; with neither, inputs may reach 32768.
    """

    name = "fixpoint"
    leaves = Stage.INTEGER

    q: int | None = field(
        default=None,
        metadata={"help": "fraction bits for the whole model; a layer's own `q` overrides it"},
    )

    def run(self, graph: Graph, context: Context) -> Graph:
        options = context.layer_options(graph)
        layer_q = {node.name: given["q"] for node, given in options.items() if "q" in given}
        for q in (self.q or 0, *layer_q.values()):
            if type(q) is not int or abs(q) > _MAX_Q:
                raise PipelineError(f"q must be a whole number from -{_MAX_Q} to {_MAX_Q}, not {q}")

        declare_integer_inputs(graph, context)
        ranges = Ranges(graph, context.calib)
        precision = Precision(ranges, self.q, layer_q, narrow=ranges.is_calibrated)
        lowering = _lowered(graph, precision, context)
        note_inputs(lowering, context.reporter)
        note_limits(lowering, context.reporter)
        program = lowering.graph
        for node in program.nodes:
            if isinstance(node.op, IntThreshold) and node.op.at.shape[-1] > _MANY_THRESHOLDS:
                compact(program, node)
        return prune(program)


def _lowered(graph: Graph, precision: Precision, context: Context) -> Lowering:
    """The program with 16-bit values, unless samples show that it needs 32.

    One format for a whole tensor fails where its channels differ a thousandfold.
    """
    narrow = lower_graph(graph, precision)
    if context.calib is None or precision.q is not None:
        return narrow
    samples = context.calib.subset(range(min(len(context.calib), _CHECKED_SAMPLES)))
    measurer = Measurer(graph, samples, context, "numpy", labelled=False)

    def sqnr(lowering: Lowering) -> float:
        return measurer.measure(lowering.graph).worst_sqnr

    if (reached := sqnr(narrow)) >= _ENOUGH_DECIBELS:
        return narrow
    wide = lower_graph(graph, replace(precision, narrow=False))
    return wide if sqnr(wide) > reached + 6 else narrow
