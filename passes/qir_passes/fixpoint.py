"""The `fixpoint` pass."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from qir.errors import PipelineError
from qir.evaluation import evaluate
from qir.integer_forms import Affine
from qir.ir import Graph, Stage
from qir.ir.evaluate import Evaluator, input_values
from qir.ops import Input, IntThreshold
from qir.pipeline.context import Context
from qir.plugins.components import Pass
from qir_passes.folding.compact import compact
from qir_passes.integer_inputs import declare_integer_inputs
from qir_passes.lowering.precision import Precision
from qir_passes.lowering.rules import lower_graph
from qir_passes.pruning import prune

_MAX_Q = 30
_MANY_THRESHOLDS = 15  # more than these take longer to compare with than to compute
_BATCH_ELEMENTS = 1 << 20
_CHECKED_SAMPLES = 8
_ENOUGH_DECIBELS = 40


@dataclass(frozen=True)
class Fixpoint(Pass):
    """Turn whatever is still float into `round(v * 2**Q)`, and prune the integer program.

    Each filter and each value gets the largest Q that its range allows. Ranges come from the
    input's declared range or from calibration data; with neither, values are 32 bits wide.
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
        program = _lowered(graph, Precision(self.q, layer_q, _magnitudes(graph, context)), context)
        for node in program.nodes:
            if isinstance(node.op, IntThreshold) and node.op.at.shape[-1] > _MANY_THRESHOLDS:
                compact(program, node)
        for before, after in zip(graph.inputs, program.inputs, strict=True):
            if before.is_float:
                lo, hi = Affine.of(after).extremes()
                context.reporter.note(
                    f"input {after.name!r} is {after.type.dtype}: it takes {lo:g} to {hi:g}, "
                    "and saturates beyond"
                )
        return prune(program)


def _lowered(graph: Graph, precision: Precision, context: Context) -> Graph:
    """The program with 16-bit values, unless samples show that it needs 32.

    One format for a whole tensor fails where its channels differ a thousandfold.
    """
    narrow = lower_graph(graph, precision)
    if context.calib is None or not precision.magnitudes or precision.q is not None:
        return narrow
    samples, source = (
        context.calib.subset(range(min(len(context.calib), _CHECKED_SAMPLES))),
        context.build(graph),
    )

    def sqnr(program: Graph) -> float:
        return evaluate(context.build(program), samples, source).sqnr or 0.0

    if (reached := sqnr(narrow)) >= _ENOUGH_DECIBELS:
        return narrow
    wide = lower_graph(graph, replace(precision, wide=True))
    return wide if sqnr(wide) > reached + 6 else narrow


def _magnitudes(graph: Graph, context: Context) -> dict[str, float]:
    """The largest magnitude that each float value reaches on the calibration data, if any."""
    layers = [node for node in graph.live_nodes if not node.is_constant]
    if context.calib is None or not any(node.is_float for node in layers):
        return {}
    evaluator = Evaluator(layers)
    seen: dict[str, float] = {}
    size = max(1, _BATCH_ELEMENTS // max(node.type.size for node in layers))
    batches = context.calib.batches(size)
    for batch in context.reporter.progress(batches, "ranges", -(-len(context.calib) // size)):
        given = input_values(graph.inputs, batch.x)
        for node, values in itertools.chain(given.items(), evaluator.walk(given)):
            if node.is_float:
                largest = float(np.abs(values).max(where=np.isfinite(values), initial=0))
                seen[node.name] = max(seen.get(node.name, 0.0), largest)
    # A declared range is a promise about every input, which samples cannot narrow.
    for node in graph.inputs:
        if isinstance(node.op, Input) and node.op.range:
            seen.pop(node.name, None)
    return seen
